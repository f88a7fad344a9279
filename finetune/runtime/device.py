"""The device and precision that a job runs on."""

import os
import re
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


def _require_kernels(device: torch.device) -> None:
    """torch calls a card available even if it was built without code for it, and then fails in the first kernel."""
    card = torch.cuda.get_device_capability(device)
    found = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", each) for each in torch.cuda.get_arch_list()]
    built = [(each[1], (int(each[2]), int(each[3]))) for each in found if each]
    # Machine code serves the later cards of its own generation, and PTX every later card.
    if built and not any(version <= card and (kind == "compute" or version[0] == card[0]) for kind, version in built):
        versions = ", ".join(dict.fromkeys(f"{major}.{minor}" for _, (major, minor) in built))
        raise UserError(
            f"torch {torch.__version__} cannot run on the {torch.cuda.get_device_name(device)}, whose compute "
            f"capability is {card[0]}.{card[1]}: it was built for {versions}. Choose another card, install a build of "
            'torch for this one, or set CUDA_VISIBLE_DEVICES="" to use the CPU.'
        )


class Compute:
    def __init__(self, precision: str = "auto", fast: str = "auto", device: torch.device | None = None) -> None:
        self.device = device or default_device()
        self.fast = fast
        self.on_gpu = self.device.type == "cuda"
        if self.on_gpu:
            _require_kernels(self.device)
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
