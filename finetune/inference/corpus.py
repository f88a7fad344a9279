"""Scoring many files into a folder, one output each. Any number of processes may share the work.

A process claims a shard by locking a file, which the system releases if the process dies. A shard is finished when
its output's note names this run, these settings and the input as it is now.
"""

import errno
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby, takewhile
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from finetune.config.data import listed
from finetune.config.outputs import PredictConfig
from finetune.config.parse import to_dict
from finetune.console import say
from finetune.errors import NoRows, UserError, is_path
from finetune.inference.output_file import OutputFile
from finetune.inference.overlap import overlap
from finetune.inference.pace import Pace, size_of
from finetune.inference.predictor import input_settings
from finetune.inference.residents import LoadError
from finetune.inference.shards import Input, output_paths
from finetune.inference.stages import Stages
from finetune.runs.files import digest, file_fingerprint, writing
from finetune.runs.run import Run
from finetune.tables.copies import fingerprint
from finetune.tables.writers import writer_for

_WAIT_SECONDS = 0.2
_MOST_LISTED = 20

Item = tuple["Shard", Any]
"""A shard with some of its rows, at any stage. None in place of the rows ends the shard."""


class Shard:
    def __init__(self, source: Path, output: Path, job: str) -> None:
        self.source, self.output, self.size, self._job = source, OutputFile(output), size_of(source), job
        self.error: str | None = None
        self.rows: int | None = None  # Once this process has finished it.
        self._lock: FileLock | None = None
        self._origin: dict[str, Any] = {}

    @property
    def finished(self) -> bool:
        with suppress(UserError, OSError):  # Claiming the shard will meet the same fault, and report it.
            if (origin := self.output.origin()) and origin.get("job") == self._job:
                return origin["status"] == self._status() or origin["input"] == file_fingerprint(self.source)
        return False

    @property
    def has_output(self) -> bool:
        return is_path(str(self.output.note)) and self.output.path.is_file()

    def _status(self) -> list[int]:
        """While this stays the same, the input need not be read. No program can set the change time back."""
        status = self.source.stat()
        return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]

    def claim(self) -> bool:
        note = self.output.note
        with writing(note.parent):
            note.parent.mkdir(parents=True, exist_ok=True)
            # The thread that reads takes the lock, and the one that writes gives it back.
            self._lock = FileLock(note.with_suffix(".lock"), blocking=False, thread_local=False)
            try:
                self._lock.acquire()
            except Timeout:
                return False
        return True

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def begin(self) -> None:
        self.output.check([self.source])
        # Noted before the rows are read, so that a file which changes meanwhile is scored again.
        self._origin = {"job": self._job, "status": self._status(), "input": file_fingerprint(self.source)}

    def fail(self, error: Exception) -> None:
        """Note this shard's fault. One that every other shard would meet too is raised."""
        full = getattr(error.__cause__ or error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if full or isinstance(error, LoadError):
            raise error
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        self.error = self.error or (message if str(self.source) in message else f"{self.source}: {message}")

    def write(self, frames: Iterator[pd.DataFrame]) -> None:
        sizes: list[int] = []

        def counted() -> Iterator[pd.DataFrame]:
            for frame in frames:
                sizes.append(len(frame))
                yield frame
            if self.error or not sizes:
                raise _NoOutput

        try:
            with writing(self.output.path):
                with suppress(_NoOutput), self.output.replacing(self._origin) as temporary:
                    writer_for(temporary)(counted(), temporary)
                if not (self.error or sizes) and self.output.origin() is not None:
                    self.output.path.unlink()  # Predictions of rows that are no longer there.
        except Exception as error:  # A kept column can make a format's library fail in any way.
            self.fail(error)
        if not self.error:
            self.rows = sum(sizes)


class _NoOutput(Exception):
    """A shard has failed, or has no rows."""


def score_corpus(run: Run, config: PredictConfig, inputs: list[Input], folder: Path) -> None:
    job, paths = _job_key(run, config), output_paths(inputs, folder)
    shards = [Shard(each.source, path, job) for each, path in zip(inputs, paths, strict=True)]
    if left := [shard for shard in shards if not shard.finished]:
        if len(left) < len(shards):
            say(f"Skipping {len(shards) - len(left):,} of {len(shards):,} shards, which are finished.")
        _Worker(Stages(run, config), left).work()
    _report(shards, folder)


def _job_key(run: Run, config: PredictConfig) -> str:
    """Everything but the input that decides what an output holds."""
    usual, apart = to_dict(PredictConfig()), ("run", "input", "output", "join", "fast", "trust_code")
    settings = {key: value for key, value in to_dict(config).items() if key not in apart and value != usual[key]}
    joined = [_table_key(each) for each in listed(input_settings(run, join=config.join).join)]
    return digest([run.fingerprint, run.manifest.get("exported"), run.predicting_models, settings, joined])


def _table_key(table: Any) -> str:
    if isinstance(table, str | PathLike):
        file = str(table) if is_path(str(table)) else str(table).rpartition("#")[0]
        if is_path(file) and Path(file).is_file():
            return file_fingerprint(Path(file)) + str(table).removeprefix(file)
    # What cannot be told to be unchanged counts as changed.
    return fingerprint(table) if isinstance(table, pd.DataFrame) else uuid.uuid4().hex


class _Worker:
    def __init__(self, stages: Stages, shards: list[Shard]) -> None:
        self._stages, self._shards, self._pace = stages, shards, Pace([shard.source for shard in shards])

    def work(self) -> None:
        try:
            with self._pace.progress:
                overlap(self._read(), _guarded(self._stages.scoring.prepare), self._score, self._write)
        finally:
            for shard in self._shards:
                shard.release()

    def _read(self) -> Iterator[Item | None]:
        """Waits for shards that others hold, and so takes over from a process that dies."""
        waiting = self._shards
        while waiting:
            held = []
            for shard in waiting:
                try:
                    claimed = shard.claim()
                except UserError as error:
                    shard.fail(error)
                    claimed = False
                if claimed and not shard.finished:
                    yield from self._chunks(shard)
                    continue
                if waiting is self._shards:
                    self._pace.settle(shard.size, ours=False)
                if claimed:
                    shard.release()
                elif not shard.error:
                    held.append(shard)
            if waiting := held:
                time.sleep(_WAIT_SECONDS)
                yield None

    def _chunks(self, shard: Shard) -> Iterator[Item]:
        try:
            shard.begin()
            for chunk in takewhile(lambda _: not shard.error, self._stages.read(shard.source)):
                yield shard, chunk
        except NoRows:
            pass
        except Exception as error:  # A damaged file can make its library fail in any way.
            shard.fail(error)
        yield shard, None

    def _score(self, item: Item) -> Item:
        shard, frame = _guarded(lambda pending: pending())(item)
        if frame is not None:
            self._pace.advance(len(frame))
        return shard, frame

    def _write(self, items: Iterator[Item]) -> None:
        for shard, own in groupby(items, itemgetter(0)):
            shard.write(takewhile(lambda frame: frame is not None, map(itemgetter(1), own)))
            shard.release()
            self._pace.settle(shard.size, ours=True)


def _guarded(step: Callable[[Any], Any]) -> Callable[[Item], Item]:
    def apply(item: Item) -> Item:
        shard, rows = item
        try:
            return shard, None if rows is None or shard.error else step(rows)
        except UserError as error:
            shard.fail(error)
            return shard, None

    return apply


def _report(shards: list[Shard], folder: Path) -> None:
    rows = [shard.rows for shard in shards if shard.rows is not None]
    failed = [shard for shard in shards if shard.error]
    facts = [f"Wrote {sum(rows):,} rows to {folder}, from {len(rows):,} of {len(shards):,} shards."]
    if empty := rows.count(0):
        facts.append(f"{empty:,} of those had no rows, and got no file.")
    if others := len(shards) - len(rows) - len(failed):
        facts.append(f"{others:,} had been scored before, or by another process.")
    say(" ".join(facts), every_process=True)
    if failed:
        stale = " Its output is from an earlier command."
        lines = [f"  {each.error}{stale * each.has_output}" for each in failed[:_MOST_LISTED]]
        lines += [f"  ... and {len(failed) - _MOST_LISTED:,} more."] * (len(failed) > _MOST_LISTED)
        raise UserError(
            f"{len(failed):,} of {len(shards):,} shards could not be scored. Fix them, and run the same command "
            "again: it skips the finished ones.\n" + "\n".join(lines)
        )
