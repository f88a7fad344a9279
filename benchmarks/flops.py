"""The arithmetic that real tokens need, and the most that the device can do."""

import platform
import statistics
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from benchmarks.stopwatch import now
from benchmarks.workers import ask_for_quiet
from finetune.runtime.device import Compute

COUNTED_TYPES = frozenset({"deberta", "deberta-v2", "bert", "roberta", "xlm-roberta", "electra"})


def forward_flops(config: Any, lengths: np.ndarray) -> float | None:
    """Matrix products in the layers for texts of these lengths, at two operations a multiply-add.

    Padding, recomputation, the projection of DeBERTa's position table, the head and the optimizer count for nothing.
    """
    if config.model_type not in COUNTED_TYPES:
        return None
    width, length = config.hidden_size, lengths.astype(float)
    linear = length * width * (4 * width + 2 * config.intermediate_size)
    attention = 2 * length**2 * width
    if getattr(config, "relative_attention", False):
        spans = getattr(config, "position_buckets", -1), config.max_relative_positions, config.max_position_embeddings
        table_rows = 2 * next(span for span in spans if span > 0)
        attention += len(config.pos_att_type or ()) * length * np.minimum(length, table_rows) * width
    return float(2 * config.num_hidden_layers * (linear + attention).sum())


def machine(precision: str) -> dict[str, Any]:
    compute = Compute(precision)
    cpu = f"{torch.get_num_threads()} threads of an {platform.machine()} CPU"
    return {
        "device": torch.cuda.get_device_name() if compute.on_gpu else cpu,
        "precision": compute.precision,
        "peak_flops": matmul_peak(compute.device, compute.dtype),
        "versions": {name: version(name) for name in ("torch", "transformers")},
    }


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in a large product of random matrices: the median of five runs of three products."""
    size = 8192 if device.type == "cuda" else 1024
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    ask_for_quiet()
    marks = []
    for _ in range(6):
        for _ in range(3):
            left @ right
        marks.append(now())
    return 3 * 2 * size**3 / statistics.median(np.diff(marks).tolist())
