"""One contender on one case, inside a worker."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import ours
from benchmarks.case import Case, Result
from benchmarks.contenders import Contender
from benchmarks.flops import forward_flops
from benchmarks.profiling import profile
from benchmarks.stopwatch import Stopwatch, peak_memory, release_memory
from benchmarks.workers import ask_for_quiet
from benchmarks.workload import Workload
from finetune.console import say

_T4_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def time_contender(contender: Contender, case: Case, floor: float, profiled: bool) -> Result:
    """It stops after one repeat if that is slower than `floor` tokens a second."""
    say(f"--- {contender.name}: {case.job} {case.title}")
    work, stopwatch = _workload(contender, case), Stopwatch(case.repeats, floor)
    release_memory()
    if contender.family == "stock":
        ask_for_quiet()  # It may fill the card, and tests that run beside it would then fail.
    left_over = torch.cuda.memory_allocated() / 2**30 if work.compute.on_gpu else 0
    try:
        with sdpa_kernel(_T4_KERNELS) if case.card == "t4" else nullcontext():
            result = _run(contender, work, stopwatch, profiled)
    except RuntimeError as error:
        # Stock DeBERTa's TorchScript functions raise it as a plain RuntimeError.
        if "out of memory" not in str(error):
            raise
        result = Result(memory=peak_memory()[0], out_of_memory=True, note="out of memory")
    if left_over > 0.25:
        result.note += f" ({left_over:.1f} GiB of the memory was left by an earlier case)"
    release_memory()
    return result


def rehearse(contender: Contender, case: Case) -> None:
    """Run only the warm-up, so that the compilers' caches are full when this contender's turn comes."""
    say(f"--- rehearsing {contender.name}: {case.job} {case.title}")
    _run(contender, _workload(contender, case), Stopwatch(repeats=0), profiled=False)


def _workload(contender: Contender, case: Case) -> Workload:
    return Workload(replace(case, config=replace(case.config, fast="off")) if contender.family == "plain" else case)


def _run(contender: Contender, work: Workload, stopwatch: Stopwatch, profiled: bool) -> Result:
    training, rehearsing = work.case.job == "train", not stopwatch.repeats
    batches = work.sample.grouped if contender.grouped and training else work.sample.shuffled
    kernels = work.compute.on_gpu and contender.process != "trainer"
    warm_up = work.warm_up(batches, kernels or contender.compiled or rehearsing)
    result = Result(tokens=work.tokens(batches), flops=_flops(work, batches))
    if contender.is_ours:
        run, paths = ours.training(work) if training else ours.prediction(work)
        run(warm_up)
        stopwatch.time(partial(run, batches), result.tokens)
        result.note = ", ".join(paths)
    else:
        from benchmarks.trainer import Peer

        peer = Peer(contender, work, shallow=rehearsing)
        (peer.train if training else peer.predict)(warm_up, batches, stopwatch)
        result.note = peer.note
    result.seconds = stopwatch.seconds
    result.memory, result.reserved = peak_memory()
    if profiled and contender.family == "ours":
        result.profile = profile(partial(run, batches), len(batches), result.tokens / result.speed)
    return result


def _flops(work: Workload, batches: np.ndarray) -> float | None:
    """A backward pass counts as two forward ones, which holds when all weights train and no text needs windows."""
    config, forward = work.config, forward_flops(work.source.config, work.lengths[batches].ravel())
    if forward is None or work.batcher.costs[batches].sum() > work.tokens(batches):
        return None
    if work.case.job == "predict":
        return forward
    return 3 * forward if config.adapter.kind == "none" and not config.model.freeze_layers else None
