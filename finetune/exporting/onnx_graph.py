"""Writing a model as an ONNX file, and running that file."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from finetune.errors import UserError
from finetune.exporting.original import Inputs

FILE = "model.onnx"
# The first with LayerNormalization, so that old runtimes can read the file.
_OPSET = 17


def require_onnx(*names: str) -> None:
    if not all(map(find_spec, names)):
        raise UserError(f"format=onnx needs {' and '.join(names)}. Run: pip install {' '.join(names)}")


class _ByPosition(nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model.scores(**dict(zip(self.names, inputs, strict=True)))


def write_graph(model: Any, example: Inputs, folder: Path) -> None:
    """Weights past 2 GB go in files beside the graph."""
    axes = {name: {0: "texts"} if name == "features" else {0: "texts", 1: "tokens"} for name in example}
    output = "probabilities" if model.head.chooses else "logits"
    with warnings.catch_warnings(), torch.no_grad():
        # They are about what a trace may have frozen, which the comparison at other shapes then settles.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _ByPosition(model, list(example)).eval(),
            tuple(torch.from_numpy(each) for each in example.values()),
            str(folder / FILE),
            input_names=list(example),
            output_names=[output],
            dynamic_axes=axes | {output: {0: "texts"}},
            opset_version=_OPSET,
            dynamo=False,
        )


def open_graph(folder: Path) -> Callable[[Inputs], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(folder / FILE, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]
