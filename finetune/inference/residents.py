"""The models that stay in memory between calls: all of a run's, or as many as fit."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, TypeVar

import psutil

from finetune.console import say
from finetune.errors import GpuFull, UserError

if TYPE_CHECKING:
    import torch

    from finetune.model.backbones.source import BackboneSource
    from finetune.runtime.device import Compute

T = TypeVar("T")

# Left free for a pass and for the rows in flight.
_WORKING_BYTES = 2 << 30
_GROUPS = Path("/sys/fs/cgroup")


class LoadError(UserError):
    """A model cannot be loaded, whichever rows it is wanted for."""


@contextmanager
def loading() -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except UserError as error:
        raise LoadError(str(error)) from error


class Residents:
    """One is shared by all the members of a blend. With `several` off, a device holds one model at a time."""

    def __init__(self, several: bool = True) -> None:
        self.several = several
        # Whether a model has had to make way, so that each call loads some again.
        self.crowded = not several
        self._held: dict[Hashable, tuple[torch.device, Callable[[], object]]] = {}
        self._lock = RLock()

    def use(self, work: Callable[[], T]) -> T:
        """Run `work`, which admits models and applies them. Threads take turns, since folds may share their tensors."""
        with self._lock:
            try:
                return work()
            except UserError as error:
                cause = error.__cause__ if isinstance(error, LoadError) else error
                if not (self.several and len(self._held) > 1 and isinstance(cause, GpuFull)):
                    raise
            self.several = False
            for key in list(self._held):
                self._evict(key)
            return work()

    def admit(
        self,
        key: Hashable,
        source: "BackboneSource",
        compute: "Compute",
        unload: Callable[[], object],
        adapter: str = "none",
    ) -> None:
        """Make room for a model that is about to be used. `unload` is called if it has to make way in its turn."""
        if self._held.pop(key, None) is None:
            others = [each for each, (device, _) in self._held.items() if device == compute.device]
            # Models are used in a cycle, so the one that was used last is the one that is needed latest.
            while others and not (self.several and _fits(source, compute, adapter)):
                self._evict(others.pop())
        self._held[key] = compute.device, unload

    def _evict(self, key: Hashable) -> None:
        device, unload = self._held.pop(key)
        unload()
        if not self.crowded:
            say("The models do not all fit in memory, so they take turns, which is slower.", every_process=True)
        self.crowded = True
        if self.several or device.type == "cuda":  # The room is about to be measured, or is scarce.
            gc.collect()


def _fits(source: "BackboneSource", compute: "Compute", adapter: str) -> bool:
    from finetune.model.weight_sizes import weight_bytes

    weights = weight_bytes(source, compute.dtype, adapter, frozen=True)
    # Some of a file's weights are held twice while they are converted.
    return free_bytes(compute.device) >= 1.5 * weights + _WORKING_BYTES


def free_bytes(device: "torch.device") -> int:
    if device.type == "cuda":
        from torch import cuda

        return cuda.mem_get_info(device)[0] + cuda.memory_reserved(device) - cuda.memory_allocated(device)
    free = psutil.virtual_memory().available
    # A container or a Slurm job is killed at its control group's limit, of which psutil knows nothing.
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition(":")[2].strip().lstrip("/"))
        for group in (_GROUPS / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # No limit is written "max".
                used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                free = min(free, int((group / "memory.max").read_text()) - int(used.get("anon", 0)))
    return int(free)
