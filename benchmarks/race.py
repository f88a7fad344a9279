"""Runs contenders on cases: start-up side by side, then each alone on the device."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks import tasks
from benchmarks.case import Case, Result
from benchmarks.contenders import Contender
from benchmarks.results import Results
from benchmarks.workers import TaskFailed, Worker, WorkerLost

# A variant whose first repeat has less than this share of its family's best speed is not repeated.
HOPELESS = 0.7


@dataclass(frozen=True)
class Heat:
    case: Case
    contenders: Sequence[Contender]
    alone: bool = False  # The model fills the card, so it cannot be rehearsed beside the others.


class Race:
    """Owns the workers. A peer has `limit` seconds for its rehearsal, and again for each case; ours, twice that."""

    def __init__(self, results: Results, gpu: bool, limit: float, profiled: bool = False) -> None:
        self.results, self.gpu, self.limit, self.profiled = results, gpu, limit, profiled
        self._workers: dict[object, Worker] = {}
        self._lost: dict[object, str] = {}

    def __enter__(self) -> "Race":
        return self

    def __exit__(self, *error: object) -> None:
        for key in list(self._workers):
            self.dismiss(key)

    def worker(self, key: object, preload: str | None = "benchmarks.trial") -> Worker:
        if key not in self._workers or not self._workers[key].alive:
            self._workers[key] = Worker(self.results.log, preload)
        return self._workers[key]

    def wait(self, key: object, limit: float | None = None) -> Any:
        """The result of the worker's task. While that is timed, every other worker is paused."""
        return self._workers[key].result(limit, self._workers.values())

    def dismiss(self, key: object) -> None:
        if key in self._workers:
            self._workers.pop(key).close()

    def run(self, heats: Sequence[Heat], rehearse: bool) -> Iterator[dict[str, Result]]:
        """Each heat's results by contender, which are also recorded as they come."""
        if heats and not self.gpu:
            # A C++ compiler that is ended at its time limit leaves a broken library in the cache.
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(heats[0].case.scratch / "inductor"))
        if heats:  # Unsloth would write into the working folder, and report its use over the network.
            os.environ.update(UNSLOTH_COMPILE_LOCATION=str(heats[0].case.scratch / "unsloth"))
            os.environ.update(UNSLOTH_DISABLE_STATISTICS="1")
        queues: dict[object, list[tuple[Contender, Case]]] = {}
        for heat in heats:
            for contender in heat.contenders:
                if not contender.obstacle(self.gpu):
                    key = self._key(contender, heat.case)
                    queues.setdefault(key, []).append((contender, heat.case))
                    self._worker_for(contender, key)
        large = [heat.case for heat in heats if heat.alone]
        together = {key: queue for key, queue in queues.items() if queue[0][1] not in large}
        if rehearse and len(together) > 1:
            self._rehearse(together)
        for heat in heats:
            self.results.begin(heat.case)
            found: dict[Contender, Result] = {}
            for contender in heat.contenders:
                key = self._key(contender, heat.case)
                if reason := contender.obstacle(self.gpu) or self._lost.get(key):
                    found[contender] = Result(note=f"skipped: {reason}")
                else:
                    rivals = [result.speed for other, result in found.items() if other.family == contender.family]
                    queues[key].pop(0)
                    floor = HOPELESS * max(rivals, default=0)
                    found[contender] = self._time(contender, heat.case, key, floor, last=not queues[key])
                self.results.add(contender, found[contender])
            self.results.conclude()
            yield {contender.name: result for contender, result in found.items()}

    def _key(self, contender: Contender, case: Case) -> object:
        """A GPU's host has the cores to compile for each kind of model and job at once."""
        kind = (case.config.model.backbone, case.config.adapter.kind, case.config.fast, case.card, case.job)
        return (contender.process, *kind) if self.gpu else contender.process

    def _limit(self, contender: Contender) -> float:
        return self.limit * (2 if contender.is_ours else 1)

    def _worker_for(self, contender: Contender, key: object) -> Worker:
        return self.worker(key, contender.preload)

    def _rehearse(self, queues: dict[object, list[tuple[Contender, Case]]]) -> None:
        """All finish before any is timed, so that none runs out of memory on another's account."""
        start = time.monotonic()
        for key, queue in queues.items():
            # A worker's first case compiles what its later ones need, and those may be large.
            self._workers[key].submit(tasks.rehearse, [entry for entry in queue if entry[1] is queue[0][1]])
        # Ours goes first: a peer may as well use the time that it takes.
        for key, queue in sorted(queues.items(), key=lambda item: item[1][0][0].family != "ours"):
            contender, case = queue[0]
            try:
                self.wait(key, start + self._limit(contender) - time.monotonic())
            except WorkerLost as error:
                self._lost[key] = f"its rehearsal {error}"
            except TaskFailed as error:  # If that was for want of memory, it may do better alone.
                self.results.say(f"The rehearsal of {contender.name} on {case.title} failed: {error}")
                self._release(key)
        self.results.say(f"Start-up and compilation took {time.monotonic() - start:.0f} s.")

    def _time(self, contender: Contender, case: Case, key: object, floor: float, last: bool) -> Result:
        worker, start = self._worker_for(contender, key), time.monotonic()
        try:
            if not self.results.machine:
                worker.submit(tasks.machine, case.config.train.precision)
                self.results.describe(self.wait(key))
            worker.submit(tasks.time_contender, contender, case, floor, self.profiled)
            result: Result = self.wait(key, self._limit(contender))
        except TaskFailed as error:
            result = Result(note=f"failed: {error}")
            # After a CUDA error, a process is of no more use.
            last = last or "CUDA" in str(error)
        if last:
            self.dismiss(key)
        else:
            self._release(key)
        result.wall = time.monotonic() - start
        return result

    def _release(self, key: object) -> None:
        self._workers[key].submit(tasks.release_memory)
        try:
            self.wait(key)
        except TaskFailed:
            self.dismiss(key)
