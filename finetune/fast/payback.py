"""Whether compiling a backbone's layers saves more time than it takes. docs/performance.md derives the figures."""

import hashlib
from contextlib import suppress
from pathlib import Path

import torch

from finetune.fast.lean import adapters_in
from finetune.launcher import later_trials
from finetune.model.backbones.packed import PackedBackbone, Rotary
from finetune.runtime.device import Compute

# Seconds that an H100 saves in training, for each token, layer and unit of width: (rotary family, adapter) -> saving.
# A slower card saves more, so it never compiles too soon.
_SAVING = {(False, False): 4.8e-11, (False, True): 9e-11, (True, False): 1.9e-10, (True, True): 2.5e-10}
# The first was measured on that card. With a warm cache, the layer is still traced and checked.
_COLD_SECONDS, _WARM_SECONDS = 12.0, 5.0
# Prediction has no backward pass to save on, or to compile.
_PREDICTION_SAVING, _PREDICTION_COST = 1 / 3, 1 / 2


def repays_compiling(backbone: PackedBackbone, compute: Compute, tokens: int, start: int = 0) -> bool:
    """`tokens` pass through the layers above `start`, and as many again in each later trial of a sweep."""
    work = tokens * (1 + later_trials.get()) * (backbone.source.depth - start) * backbone.source.width
    saved = work * _SAVING[isinstance(backbone, Rotary), bool(adapters_in(backbone))]
    if backbone.training:
        saved *= 1 + _PREDICTION_SAVING * backbone.checkpointing  # A checkpoint runs the forward pass again.
    else:
        saved *= _PREDICTION_SAVING / _PREDICTION_COST
    return saved >= _COLD_SECONDS or (saved >= _WARM_SECONDS and _receipt(backbone, compute).exists())


def note_compiled(backbone: PackedBackbone, compute: Compute) -> None:
    with suppress(OSError):  # The next run then only expects a cold cache.
        _receipt(backbone, compute).touch()


def _receipt(backbone: PackedBackbone, compute: Compute) -> Path:
    """An empty file that says this layer was compiled. It lies in the compiler's cache, and is cleared with it."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    top = backbone.layers[-1]
    weights = [(each.shape, each.dtype, each.requires_grad) for each in top.parameters()]
    card = torch.cuda.get_device_name(compute.device) if compute.on_gpu else ""
    facts = (torch.__version__, card, compute.precision, backbone.training, top, weights)
    return Path(cache_dir()) / f"finetune-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
