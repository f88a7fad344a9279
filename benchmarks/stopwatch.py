"""Clocks and memory gauges."""

import gc
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.workers import ask_for_quiet
from finetune.runs import results


def now() -> float:
    """The time once the device has finished what it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch:
    """Times `repeats` laps of `tokens` each, or only one if that is slower than `floor` tokens a second."""

    def __init__(self, repeats: int, floor: float = 0.0) -> None:
        self.repeats, self.floor = repeats, floor
        self.tokens = 0
        self.seconds: list[float] = []

    def start(self, tokens: int) -> None:
        self.tokens = tokens
        if self.repeats:
            ask_for_quiet()
        gc.collect()
        self._mark = now()

    def lap(self) -> None:
        mark, self._mark = self._mark, now()
        self.seconds.append(self._mark - mark)

    @property
    def done(self) -> bool:
        return len(self.seconds) >= self.repeats or bool(self.seconds and self.tokens / self.seconds[0] < self.floor)

    def time(self, work: Callable[[], object], tokens: int) -> None:
        self.start(tokens)
        while not self.done:
            work()
            self.lap()


def release_memory() -> None:
    """Give back what the last contender left, and start the peaks afresh."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        with suppress(OSError):  # Only Linux can reset a process's peak.
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> tuple[int, int | None]:
    """Bytes: on a GPU, the most allocated and the most reserved; on a CPU, the most resident."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return results.peak_memory(), None
