"""Runs of `finetune train` from start to finish."""

import copy
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import finetune
from benchmarks.case import Case
from benchmarks.stopwatch import now, peak_memory
from benchmarks.workers import ask_for_quiet
from benchmarks.workload import prepare
from finetune.model.adapters import WEIGHTS
from finetune.runs.run import Run
from finetune.training.train import train


def whole_run(case: Case, frozen: bool) -> dict[str, Any]:
    """Everything after the imports, with empty compiler caches. It must be its process's first task."""
    with tempfile.TemporaryDirectory(dir=case.scratch) as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor", TRITON_CACHE_DIR=f"{folder}/triton")
        config, source = copy.deepcopy(case.config), prepare(case)
        config.out = f"{folder}/run"
        if frozen:
            config.model.freeze_layers = source.depth * 2 // 3
        ask_for_quiet()
        start = now()
        train(config)
        return {
            "seconds": now() - start,
            "memory": peak_memory()[0],
            "rows": len(Run(config.out).rows),
            "frozen_layers": config.model.freeze_layers,
            "layers": source.depth,
        }


def smoke_test(case: Case) -> str:
    """Train an adapter, and check that it moved and that the saved run predicts what the live one did."""
    prepare(case)
    config = copy.deepcopy(case.config)
    config.out, config.data.test = str(case.scratch / config.adapter.kind), config.data.train
    train(config)
    run = finetune.load(config.out)
    tensors = load_file(Path(config.out, run.model_names[0], "adapter", WEIGHTS))
    if idle := [name for name, tensor in tensors.items() if "lora_B" in name and not tensor.any()]:
        raise AssertionError(f"{idle[0]} is still zero")
    targets = config.data.targets
    live = run.submission[targets].to_numpy(float)
    gap = np.sqrt(np.mean((run.predict(config.data.train)[targets].to_numpy(float) - live) ** 2))
    spread = np.sqrt(live.var(axis=0).mean())
    # Half precision rounds differently in training's passes and in prediction's. NaN fails this too.
    if not gap < 0.3 * spread:
        raise AssertionError(f"reloaded predictions differ by {gap:.2g}, and the texts' own by {spread:.2g}")
    return f"{len(tensors)} adapter tensors trained; reloaded predictions within {gap:.1g} (spread {spread:.1g})"
