"""Frozen linear layers held in 8-bit floating point, with one scale for each output.

The layer here restores its weight for each product, so it runs anywhere. `fast/products.py` multiplies in 8 bits.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max


def quantise_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`[rows, columns]` to 8-bit values, and the float32 scales `[rows, 1]` that they are to be multiplied by."""
    scales = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / _LARGEST
    return (matrix / scales).to(FP8), scales


def restore_rows(bits: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    values = bits.view(FP8).to(dtype)
    # In place, the product is taken in float32 and rounded once, with no float32 copy of the matrix.
    return values.mul_(scales)


class Fp8Linear(nn.Linear):
    """`weight` holds the bits as integers, which peft and transformers know not to cast."""

    scales: Tensor

    def __init__(self, weight: Tensor, bias: nn.Parameter | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        values, scales = quantise_rows(weight.contiguous())
        self.weight = nn.Parameter(values.view(torch.int8), requires_grad=False)
        self.register_parameter("bias", bias)
        self.register_buffer("scales", scales)

    def restored(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return restore_rows(self.weight, self.scales, dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.requires_grad:
            return self._product(inputs)
        # Autograd would keep every restored weight until the backward pass.
        return checkpoint(self._product, inputs, use_reentrant=False, preserve_rng_state=False)

    def _product(self, inputs: Tensor) -> Tensor:
        device = inputs.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return functional.linear(inputs, self.restored(dtype), bias)


def hold_in_fp8(layers: Iterable[nn.Module], device: torch.device) -> None:
    """Replace the linear layers inside `layers`. Each goes to `device` alone, so only one is ever there unquantised."""
    for parent in [each for layer in layers for each in layer.modules() if any(each.children())]:
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D):
                weight = child.get_parameter("weight").detach().to(device)
                bias = dict(child.named_parameters()).get("bias")
                setattr(parent, name, Fp8Linear(weight.T if isinstance(child, Conv1D) else weight, bias))
