"""Allocate and launch. Every grid and buffer follows from tensor shapes alone, so a CUDA graph can replay them."""

import torch
import triton
from torch import Tensor

from finetune.model.attention.kernels.backward import attend_backward
from finetune.model.attention.kernels.forward import attend
from finetune.model.attention.kernels.prepare import prepare
from finetune.model.attention.kernels.skew import TILE
from finetune.model.attention.kernels.tables import GROUP, fold_tables

# The skew is written for four warps. The loops over near tiles set their own number of stages.
OPTIONS = {"num_warps": 4, "num_stages": 3}


def forward(
    query: Tensor, key: Tensor, value: Tensor, pos_key: Tensor, pos_query: Tensor,
    buckets: Tensor, bounds: Tensor, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and each query's log-sum-exp in base 2: `[heads, tokens]`."""
    tokens, heads, size = query.shape
    output = query.new_empty(query.shape)
    log_sums = query.new_empty((heads, tokens), dtype=torch.float32)
    tables, plan = _workspace(query, buckets, bounds)
    shape = (heads, size, _near(buckets))
    prepare[(len(bounds) - 1 + tables.shape[:3].numel(),)](
        *_strided(pos_key, pos_query), buckets, bounds, tables, plan, len(bounds) - 1, len(plan), tokens,
        *[None] * 6, len(buckets) // 2, *shape,
    )  # fmt: skip
    attend[(len(plan) * heads,)](
        *_strided(query, key, value), tables, plan, output, log_sums, tokens, scale, *shape, **OPTIONS
    )
    return output, log_sums


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, pos_key: Tensor, pos_query: Tensor,
    buckets: Tensor, bounds: Tensor, output: Tensor, log_sums: Tensor, scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The contiguous gradients of query, key, value, pos_key and pos_query."""
    tokens, heads, size = query.shape
    query_grad, key_grad, value_grad, pos_key_grad, pos_query_grad = (
        each.new_empty(each.shape) for each in (query, key, value, pos_key, pos_query)
    )
    tables, plan = _workspace(query, buckets, bounds)
    table_grads = torch.empty_like(tables, dtype=torch.float32)
    centres = torch.empty_like(log_sums)
    shape = (heads, size, _near(buckets))
    prepare[(len(bounds) - 1 + tables.shape[:3].numel() + triton.cdiv(tokens * heads, TILE.value),)](
        *_strided(pos_key, pos_query), buckets, bounds, tables, plan, len(bounds) - 1, len(plan), tokens,
        *_strided(grad), output, centres, table_grads, len(buckets) // 2, *shape,
    )  # fmt: skip
    attend_backward[(2 * len(plan) * heads,)](
        *_strided(query, key, value, grad), tables, plan, log_sums, centres,
        query_grad, key_grad, value_grad, table_grads, tokens, scale, *shape, _is_hopper(query), **OPTIONS,
    )  # fmt: skip
    fold_tables[(triton.cdiv(len(pos_key), GROUP.value), heads, 2)](
        table_grads, buckets, pos_key_grad, pos_query_grad, scale, len(pos_key), len(buckets) // 2, *shape,
        triton.next_power_of_2(tables.shape[2]),
    )  # fmt: skip
    return query_grad, key_grad, value_grad, pos_key_grad, pos_query_grad


def _is_hopper(query: Tensor) -> bool:
    return query.is_cuda and torch.cuda.get_device_capability(query.device)[0] == 9


def _near(buckets: Tensor) -> int:
    """The reach in tiles, rounded up."""
    return -(-(len(buckets) // 2) // TILE.value)


def _workspace(query: Tensor, buckets: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Room for both tables by distance, and for the plan: each text adds at most one partly filled tile."""
    tokens, heads, size = query.shape
    tables = query.new_empty((2, heads, 2 * _near(buckets) + 2, TILE.value, size))
    return tables, bounds.new_empty((tokens // TILE.value + len(bounds) - 1, 3))


def _strided(*tensors: Tensor) -> list[Tensor | int]:
    """Each tensor, followed by its token and head strides."""
    dense = (each if each.stride(2) == 1 else each.contiguous() for each in tensors)
    return [argument for each in dense for argument in (each, each.stride(0), each.stride(1))]
