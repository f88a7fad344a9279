"""A frozen linear layer and its adapter as one operation, whether the weight has 16, 8 or 4 bits.

Under the compiler the products are opaque operations. Otherwise it would see that both passes restore the same weight,
and keep that weight between them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.model.fp8 import FP8, quantise_rows, restore_rows

NF4_BLOCK = 64  # The one that transformers quantises with.


class Frozen(NamedTuple):
    """`weight`: `[outputs, inputs]` in floating point or as fp8's bits (int8), or packed nf4 (uint8)."""

    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    outputs: int
    # Multiply an fp8 weight in 8 bits. The backward pass reads it by columns, from `transposed` if that is kept.
    eight_bit: bool = False
    transposed: Tensor | None = None


def _frozen_product(
    rows: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    low: Tensor | None,
    up: Tensor | None,
    width: int,
    backward: bool,
) -> Tensor:
    """`rows @ weight.T + low @ up + bias`: `[tokens, width]`. With `backward`, the weight is not transposed."""
    if scales is not None and weight.dtype == torch.int8:
        weight = restore_rows(weight, scales, rows.dtype)
    elif scales is not None:
        shape = (rows.shape[1], width) if backward else (width, rows.shape[1])
        weight = torch.ops.bitsandbytes.dequantize_4bit.default(weight, scales, NF4_BLOCK, "nf4", shape, rows.dtype)
    weight = weight if backward else weight.T
    if low is None or up is None:
        return rows @ weight if bias is None else torch.addmm(bias, rows, weight)
    # The large product adds itself to the small one as it writes, which saves a pass over the result.
    return (low @ up if bias is None else torch.addmm(bias, low, up)).addmm_(rows, weight)


def _fp8_product(rows: Tensor, weight: Tensor, transpose: bool, rough_sums: bool) -> Tensor:
    """`rows @ weight.T`, or `rows @ weight` with `transpose`, unscaled. The result is bf16, since fp16 overflows."""
    weight = (weight.T.contiguous() if transpose else weight).view(FP8)
    one = torch.ones((), device=rows.device)
    return torch._scaled_mm(rows.contiguous(), weight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=rough_sums)


_opaque_frozen_product = torch.library.custom_op("finetune::frozen_product", _frozen_product, mutates_args=())
_opaque_fp8_product = torch.library.custom_op("finetune::fp8_product", _fp8_product, mutates_args=())


@_opaque_frozen_product.register_fake
def _(rows: Tensor, weight: Tensor, scales: Any, bias: Any, low: Any, up: Any, width: int, backward: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], width)


@_opaque_fp8_product.register_fake
def _(rows: Tensor, weight: Tensor, transpose: bool, rough_sums: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[int(transpose)], dtype=torch.bfloat16)


def _product(rows: Tensor, frozen: Frozen, low: Tensor | None, up: Tensor | None, width: int, backward: bool) -> Tensor:
    # Outside the compiler, an opaque operation would only add the dispatcher's time to each call.
    opaque, bias = torch.compiler.is_compiling(), None if backward else frozen.bias
    if not frozen.eight_bit or frozen.scales is None:
        whole: Any = _opaque_frozen_product if opaque else _frozen_product
        return whole(rows, frozen.weight, frozen.scales, bias, low, up, width, backward)

    # Scales are applied out here, where the compiler fuses them into their neighbours.
    multiply: Any = _opaque_fp8_product if opaque else _fp8_product
    by_output = frozen.scales.T
    values, by_token = quantise_rows(rows * by_output if backward else rows)
    if not backward:
        total = multiply(values, frozen.weight, False, True) * by_token * by_output
    elif frozen.transposed is None:
        total = multiply(values, frozen.weight, True, False) * by_token
    else:
        total = multiply(values, frozen.transposed, False, False) * by_token
    if low is not None and up is not None:
        total = total + low @ up
    return (total if bias is None else total + bias).to(rows.dtype)


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, frozen: Frozen, low: Tensor | None, up: Tensor | None, down: Tensor | None
    ) -> Tensor:
        context.frozen, context.inputs = frozen, rows.shape[1]
        context.save_for_backward(low, up, down)
        return _product(rows, frozen, low, None if up is None else up.T, frozen.outputs, False)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        low, up, down = context.saved_tensors
        to_rows = to_low = to_up = None
        if up is not None:
            to_low, to_up = upstream @ up, upstream.T @ low
        if context.needs_input_grad[0]:
            to_rows = _product(upstream, context.frozen, None if down is None else to_low, down, context.inputs, True)
        return to_rows, None, to_low, to_up, None


def adapted_product(
    rows: Tensor, frozen: Frozen, down: Tensor | None = None, up: Tensor | None = None, dropped: Tensor | None = None
) -> Tensor:
    """`rows @ weight.T + bias + dropped @ down.T @ up.T`, where `dropped` is `rows` unless it is given.

    rows: `[tokens, inputs]`. down: `[rank, inputs]`. up: `[outputs, rank]`. Without `down` there is no adapter.
    """
    if down is None:
        return _Adapted.apply(rows, frozen, None, None, None)
    if dropped is not None:
        return _Adapted.apply(rows, frozen, dropped @ down.T, up, None)
    # The adapter's share of the rows' gradient is then added within the frozen product, and not in a pass of its own.
    return _Adapted.apply(rows, frozen, rows.detach() @ down.T, up, down.detach())
