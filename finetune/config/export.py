"""Settings for `finetune export`."""

from dataclasses import dataclass, field
from typing import Literal

from finetune.config.parse import limits
from finetune.config.rules import Conflicts, Idle, missing


@dataclass
class ExportConfig:
    run: str | None = None
    out: str | None = None
    format: Literal["bundle", "transformers", "onnx"] = "bundle"
    # Store backbones in float16, at half the size.
    half: bool = False
    # Quantise an ONNX model, calibrated on the run's rows.
    int8: bool = False
    # The one model to export, where the run has several.
    models: list[str] | None = None
    # Cut texts at this many tokens, in place of the run's own length.
    max_length: int | None = field(default=None, metadata=limits(4))
    # Whoever calls the exported model fills in the template and applies `data.replace`.
    filled: bool = False
    # Lets the run import a pooling class from outside finetune.
    trust_code: bool = False

    def conflicts(self) -> Conflicts:
        yield from missing(self, "export", run="runs/blend", out="bundle")
        yield self.int8 and self.format != "onnx", "int8=true quantises an ONNX model. Add format=onnx."
        yield self.half and self.format == "onnx", "half=true does nothing with format=onnx. Use int8=true."

    def idle(self) -> Idle:
        for key in ("models", "max_length", "filled", "trust_code"):
            yield (
                key,
                self.format == "bundle" and bool(getattr(self, key)),
                "in a bundle, which predicts just as the run does. Remove it, or add format=transformers or onnx.",
            )
