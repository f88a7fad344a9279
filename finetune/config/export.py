"""Settings for `finetune export`."""

from dataclasses import dataclass

from finetune.errors import UserError


@dataclass
class ExportConfig:
    run: str | None = None
    out: str | None = None
    # Store backbones in float16, at half the size.
    half: bool = False

    def check(self, given: set[str]) -> None:
        for key, example in (("run", "runs/blend"), ("out", "bundle")):
            if getattr(self, key) is None:
                raise UserError(f"export needs {key}, such as {key}={example}.")
