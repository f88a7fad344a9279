"""The device and precision that a job runs on."""

import os
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from finetune.errors import UserError
from finetune.launcher import local_rank

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Past these sizes a pass gains nothing: a CPU's activations have left its cache, and a GPU is full.
LARGEST_PASS = {"cpu": 2048, "cuda": 32768}


def default_device() -> torch.device:
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1") or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if (index := local_rank()) is None else index)


class Compute:
    def __init__(self, precision: str = "auto", fast: str = "auto", device: torch.device | None = None) -> None:
        self.device = device or default_device()
        self.fast = fast
        self.on_gpu = self.device.type == "cuda"
        self.ampere_or_later = self.on_gpu and torch.cuda.get_device_capability(self.device)[0] >= 8
        if precision == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in _DTYPES:
            precision = os.environ["ACCELERATE_MIXED_PRECISION"]
        if precision == "auto":
            precision = "bf16" if self.ampere_or_later else "fp16" if self.on_gpu else "fp32"
        if precision == "bf16" and self.on_gpu and not self.ampere_or_later:
            raise UserError(f"{torch.cuda.get_device_name(self.device)} has no bf16. Set train.precision=fp16.")
        self.precision = precision
        self.dtype = _DTYPES[precision]

    def autocast(self) -> AbstractContextManager[Any]:
        # No weight is used twice in a pass, and a CUDA graph must not capture a cached cast.
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half, cache_enabled=False)

    def inference_budget(self, width: int) -> int:
        """Tokens in a pass without gradients. `run_passes` lowers it if memory runs out."""
        return min(LARGEST_PASS[self.device.type], max(1024, 2**25 // width))

    def seed(self, *keys: int) -> None:
        """Make what torch draws next, on the CPU and on this device, depend on `keys` alone."""
        seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.on_gpu:
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
