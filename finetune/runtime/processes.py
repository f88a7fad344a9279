"""The processes of one launch. Alone, nothing here imports torch or communicates.

Every collective begins with a meeting on the CPU, which a process that has failed attends too. So one process's
error is raised in all of them, and none is left waiting in a GPU collective.
"""

import atexit
import gc
import heapq
import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import psutil

from finetune.errors import UserError
from finetune.launcher import process_count, rank

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class PeerFailure(UserError):
    """Another process failed or died."""


@cache
def _host_group() -> Any:
    import torch.distributed as dist
    from accelerate import PartialState

    from finetune.runtime.device import default_device

    store, _, _ = next(dist.rendezvous("env://"))
    choose_interface(store)
    PartialState(cpu=default_device().type == "cpu")
    atexit.register(_leave)
    # A process that takes whole folds may wait days for the others.
    return dist.new_group(backend="gloo", timeout=timedelta(days=30))


def choose_interface(store: Any) -> None:
    """Have Gloo listen where the other processes can reach it. `store` is one that they all share.

    Left alone, it listens at the address of its own host name, which on many machines is 127.0.1.1.
    """
    several_machines = int(os.environ.get("LOCAL_WORLD_SIZE", "0")) != process_count()
    port = int(os.environ["MASTER_PORT"])
    first = os.environ["MASTER_ADDR"] if several_machines else "127.0.0.1"
    # The first machine may know its own name only as a loopback address, so the last one says what that name means.
    if rank() == process_count() - 1:
        store.set("finetune/first-machine", _route(first, port)[1])
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    ours, _ = _route(first, port)
    if several_machines and ipaddress.ip_address(ours).is_loopback:
        ours, _ = _route(store.get("finetune/first-machine").decode(), port)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == ours for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def _route(host: str, port: int) -> tuple[str, str]:
    """The addresses at our end and at the far end of the way to `host`. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM), key=lambda each: each[0])
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0], probe.getpeername()[0]


def _leave() -> None:
    """Join the groups' threads. One that lets go of a tensor while Python shuts down would abort the process."""
    import torch.distributed as dist

    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


class Processes:
    def __init__(self, alone: bool = False) -> None:
        self.count = 1 if alone else process_count()
        self.rank = rank() if self.count > 1 else 0
        self.is_main = self.rank == 0
        if self.count > 1:
            _host_group()

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in this block is raised in every process."""
        try:
            yield
        except PeerFailure:
            raise
        except Exception as error:
            message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            self.any(failure=f"Process {self.rank} failed: {message}")
            raise
        self.wait()

    def any(self, first: bool = False, second: bool = False, failure: str | None = None) -> tuple[bool, bool]:
        """Whether any process set each flag. It does not wait for the GPU.

        A process that has failed passes its message as `failure`, which the others then raise.
        """
        if self.count == 1:
            return first, second
        import torch
        import torch.distributed as dist

        flags = torch.tensor([first, second, failure is not None], dtype=torch.int32)
        try:
            dist.all_reduce(flags, group=_host_group())
        except RuntimeError as error:
            raise PeerFailure(failure or "Another process has died. Run the same command to resume.") from error
        if flags[2]:
            message = next(each for each in self._gather(failure) if each)
            if failure is None:
                raise PeerFailure(message)
        return bool(flags[0]), bool(flags[1])

    def wait(self) -> None:
        self.any()

    def gather(self, value: T) -> list[T]:
        self.wait()
        return self._gather(value)

    def broadcast(self, value: T) -> T:
        """The first process's value."""
        return self.gather(value if self.is_main else None)[0]  # type: ignore[return-value]

    def _gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            import torch.distributed as dist

            dist.all_gather_object(values, value, group=_host_group())
        return values

    def add_up(self, tensor: "Tensor") -> None:
        """In place: accelerate's own `reduce` would copy a gradient as large as the model."""
        if self.count > 1:
            import torch.distributed as dist

            self.wait()
            dist.all_reduce(tensor)

    def copy_from_main(self, tensor: "Tensor") -> None:
        if self.count > 1:
            import torch.distributed as dist

            self.wait()
            dist.broadcast(tensor, 0, group=_host_group() if tensor.is_cpu else None)

    def share(self, rows: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """This process's rows, which may be none."""
        return rows if self.count == 1 else rows[owners(costs[rows], self.count) == self.rank]


def on_main(function: Callable[[], T]) -> T:
    """Call `function` in a launch's first process only. Every process gets its result, or its error."""
    processes = Processes()
    with processes.together():
        result = function() if processes.is_main else None
    return processes.broadcast(result)  # type: ignore[return-value]


def free_memory() -> None:
    """Between two models. Modules and graphs refer to each other, so only a collection frees them."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def owners(costs: np.ndarray, workers: int) -> np.ndarray:
    """Each row's worker. The dearest row left goes to the worker with the least so far."""
    loads = [(0, worker) for worker in range(workers)]
    result = np.empty(len(costs), dtype=np.int64)
    for row in np.argsort(-costs, kind="stable"):
        load, worker = loads[0]
        result[row] = worker
        heapq.heapreplace(loads, (load + int(costs[row]), worker))
    return result
