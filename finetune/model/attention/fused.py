"""DeBERTa's disentangled attention on packed texts, as fused Triton kernels behind an opaque PyTorch operator.

It computes what `disentangled.plain_attention` does, in memory linear in the tokens. See docs/kernel.md.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

HEAD_SIZES = (16, 32, 64)


def supports(head_size: int, dtype: torch.dtype, device: torch.device | str) -> bool:
    """Whether the kernels run here: bf16 or fp16 on an NVIDIA GPU, Ampere or later, with Triton installed."""
    return (
        head_size in HEAD_SIZES
        and dtype in (torch.bfloat16, torch.float16)
        and torch.device(device).type == "cuda"
        and torch.cuda.is_available()
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and find_spec("triton") is not None
    )


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pos_key: Tensor,
    pos_query: Tensor,
    buckets: Tensor,
    bounds: Tensor,
    scale: float,
) -> Tensor:
    """query, key, value and the result: `[tokens, heads, size]`. pos_key, pos_query: `[rows, heads, size]`.

    buckets: from `distance_buckets`. bounds: `[sequences + 1]` int32 cumulative lengths, from 0 to `tokens`; a
    sequence may be empty. Only the device reads them, so they may change between a CUDA graph's replays.
    """
    if bounds.dtype != torch.int32 or buckets.dtype != torch.int32:
        raise TypeError(f"bounds and buckets must be int32, not {bounds.dtype} and {buckets.dtype}.")
    key, value, pos_key, pos_query = (each.to(query.dtype) for each in (key, value, pos_key, pos_query))
    output: Tensor = _forward(query, key, value, pos_key, pos_query, buckets.contiguous(), bounds.contiguous(), scale)[
        0
    ]
    return output


@torch.library.custom_op("finetune::disentangled_attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, pos_key: Tensor, pos_query: Tensor,
    buckets: Tensor, bounds: Tensor, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from finetune.model.attention.kernels import launch  # Not every platform has Triton.

    with torch.cuda.device_of(query):
        return launch.forward(query, key, value, pos_key, pos_query, buckets, bounds, scale)


@torch.library.custom_op("finetune::disentangled_attention_backward", mutates_args=())
def _backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, pos_key: Tensor, pos_query: Tensor,
    buckets: Tensor, bounds: Tensor, output: Tensor, log_sums: Tensor, scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    from finetune.model.attention.kernels import launch

    with torch.cuda.device_of(query):
        return launch.backward(grad, query, key, value, pos_key, pos_query, buckets, bounds, output, log_sums, scale)


@_forward.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in inputs[:5])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, ctx.scale), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
