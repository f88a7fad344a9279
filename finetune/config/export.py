"""Settings for `finetune export`."""

from dataclasses import dataclass

from finetune.config.rules import Conflicts, missing


@dataclass
class ExportConfig:
    run: str | None = None
    out: str | None = None
    # Store backbones in float16, at half the size.
    half: bool = False

    def conflicts(self) -> Conflicts:
        return missing(self, "export", run="runs/blend", out="bundle")
