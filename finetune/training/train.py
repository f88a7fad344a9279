"""`finetune train`: from settings to a finished run."""

import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.numpy import load_file

from finetune.config.training import TrainConfig
from finetune.console import say
from finetune.errors import UserError
from finetune.launcher import Stopped, deferred_stop
from finetune.runs.files import (
    CHECKPOINTS,
    PREDICTIONS,
    SUMMARY,
    fold_of,
    read_json,
    reading,
    write_text,
)
from finetune.runs.results import collect, show_results
from finetune.runs.run import Run
from finetune.runs.splits import Split
from finetune.runtime.processes import Processes, free_memory
from finetune.training.progress import check_available
from finetune.training.teachers import label_pool, read_tables

if TYPE_CHECKING:
    from finetune.training.job import Job

OnFold = Callable[[int, float], None]


def train(config: TrainConfig, on_fold: OnFold | None = None) -> Run | None:
    """Train whichever models the run still lacks. A dry run returns None.

    `on_fold(fold, score)` is called for each fold as it is found or finished, and may raise to end the run there.
    """
    processes = Processes()
    with processes.together():
        check_available(config.tracking)
        tables = read_tables(config)
        from finetune.training.job import Job  # torch loads only now, once the tables are known to be sound.

        job = Job(tables)
        job.describe()
        if config.dry_run:
            from finetune.training.estimate import dry_run

            dry_run(job, processes)
            return None
        run = tables.open_run(job.source.revision)
    try:
        with processes.together():
            _train_models(job, run, processes, on_fold)
    finally:
        free_memory()
    if processes.is_main:
        show_results(run)
    return run


def _train_models(job: "Job", run: Run, processes: Processes, on_fold: OnFold | None) -> None:
    chosen = job.tables.chosen
    by_folds = job.config.train.parallel == "folds" and processes.count > 1

    def finish(splits: list[Split]) -> None:
        """Bring the run's results up to date, and pass on the scores of `splits`."""
        if processes.is_main:
            for split in splits:
                run.checkpoint(split.name).unlink(missing_ok=True)
            _collect(run, selected_on_validation=job.tables.selects_on_validation)
        if on_fold:
            # From the run's results, as the scores that it will be compared with are.
            scores: dict[str, Any] = processes.broadcast(run.metrics["folds"] if processes.is_main else {})
            for fold in (fold_of(split.name) for split in splits if len(split.validation)):
                on_fold(fold, math.nan if scores[str(fold)] is None else scores[str(fold)])

    def missing(splits: list[Split]) -> list[Split]:
        names = processes.broadcast([split.name for split in splits if not (run.path / split.name).exists()])
        return [split for split in splits if split.name in names]

    with ExitStack() as locks:
        pending = missing(chosen)
        for split in pending if processes.is_main else ():
            locks.enter_context(run.lock(split.name))
        pending = missing(pending)  # Another process may have finished one before we held its lock.
        if done := [split for split in chosen if all(split is not each for each in pending)]:
            say(f"Already trained: {', '.join(split.name for split in done)}.")
            finish(done)
        if by_folds:
            with _stop_marker(run, processes) as marker:
                _train_in_turn(job, run, pending[processes.rank :: processes.count], Processes(alone=True), marker)
            finish(pending)
        else:
            _train_in_turn(job, run, pending, processes, None, finish)
    if processes.is_main and run.complete:
        shutil.rmtree(run.path / CHECKPOINTS, ignore_errors=True)


def _train_in_turn(
    job: "Job",
    run: Run,
    splits: list[Split],
    processes: Processes,
    marker: Path | None,
    finish: Callable[[list[Split]], None] | None = None,
) -> None:
    from finetune.training.loop import train_model

    pool_labels = {}
    if job.tables.teachers and splits:
        names = [split.name for split in splits]
        pool_labels = processes.broadcast(
            label_pool(job.tables.teachers, job.config, names, job.tables.task.outputs) if processes.is_main else {}
        )
    engine = None
    for index, split in enumerate(splits):
        if engine and job.tables.start:
            engine = None
            free_memory()
        if engine is None:
            engine = job.engine(splits[index:], processes)
            paths = f" Fast paths: {', '.join(engine.fast_paths)}." if engine.fast_paths else ""
            say(f"Token budget: {engine.gradients.budget:,}.{paths}")
        train_model(job, engine, run, split, pool_labels.get(split.name), marker)
        if finish:
            finish([split])


@contextmanager
def _stop_marker(run: Run, processes: Processes) -> Iterator[Path]:
    """Processes that take whole folds do not talk, so one that fails or stops tells the others through a file."""
    token = processes.broadcast(uuid.uuid4().hex)
    proof, marker = run.path / ".locks" / f"{token}.shared", run.path / ".locks" / f"{token}.stop"
    if processes.is_main:
        write_text(proof, "")
    processes.wait()
    os.listdir(proof.parent)  # noqa: PTH208 (a network disk's cache of the folder is refreshed by listing it)
    if not all(processes.gather(proof.exists())):
        raise UserError(f"train.parallel=folds needs {run} on a disk that all machines share. Move it, or use steps.")
    stopped = False
    try:
        yield marker
    except Stopped:
        stopped = True
        marker.touch()
    except Exception:
        marker.touch()
        raise
    # A process with no folds left must outlive a signal, or the launcher would kill the others before they save.
    with deferred_stop():
        if processes.any(stopped)[0]:  # Raises another process's error, if that is why this one stopped.
            raise Stopped


def _collect(run: Run, **extra: Any) -> None:
    """Write the run's results from the models that are in so far, whichever process trained them."""
    with run.lock("results", wait=True):
        predictions, models = {}, {}
        for name in (name for name in run.model_names if (run.path / name).exists()):
            with reading(run.path / name / PREDICTIONS):
                predictions[name] = load_file(run.path / name / PREDICTIONS)
            models[name] = read_json(run.path / name / SUMMARY)
        seconds = sum(each["seconds"] for each in models.values())
        memory = max((each["peak_memory"] for each in models.values()), default=0)
        collect(run, predictions, seconds=seconds, peak_memory=memory, models=models, **extra)
