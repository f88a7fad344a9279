"""The runs to combine, checked against each other and lined up by id."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from finetune import metrics
from finetune.config.data import Metric
from finetune.console import say
from finetune.errors import UserError
from finetune.paths import user_path
from finetune.runs.matching import aligned, other_labels
from finetune.runs.places import ENDED_EARLY
from finetune.runs.run import COMBINED, FOREIGN, Run, find_runs
from finetune.runs.tables import predictions_of


@dataclass
class Members:
    runs: list[Run]
    reference: Run  # Gives the row order, the column names and the fold numbers.
    metric: Metric
    ids: pd.Index
    truth: np.ndarray  # [rows, targets]
    folds: np.ndarray  # [rows]
    predictions: np.ndarray  # [members, rows, targets]

    @property
    def targets(self) -> list[str]:
        return self.reference.data.targets


def gather_members(patterns: list[str], out: str | None, metric: Metric | None) -> Members:
    runs = _find_members(patterns, out)
    for run in runs:
        run.require_oof()
        run.require_complete()
    reference = next((run for run in runs if run.kind != FOREIGN), runs[0])
    first, targets = reference.require_oof(), reference.data.targets
    ids = pd.Index(first[reference.data.id_column])
    truth, folds = first[targets].to_numpy(float), first["fold"].to_numpy()
    predictions = np.empty((len(runs), *truth.shape))
    for place, run in enumerate(runs):
        if set(run.data.targets) != set(targets):
            raise UserError(
                f"{run} predicts {', '.join(run.data.targets)}, but {reference} predicts {', '.join(targets)}. "
                "Leave it out, or make it again with the same data.targets."
            )
        oof = aligned(run.require_oof(), run.data.id_column, ids, f"{run}", f"{reference}")
        _check_labels(run, reference, oof[targets].to_numpy(float), truth, ids)
        _check_folds(run, reference, oof["fold"].to_numpy(), folds, ids)
        predictions[place] = predictions_of(oof, targets)
    if len(np.unique(folds[folds >= 0])) < 2:
        raise UserError(
            f"{reference} has a single validation fold, which leaves no rows to fit weights on apart from those that "
            "are scored. Make the runs with two folds or more."
        )
    metric = metric or _shared_metric(runs)
    metrics.check_labels(metric, truth, targets)
    return Members(runs, reference, metric, ids, truth, folds, predictions)


def _find_members(patterns: list[str], out: str | None) -> list[Run]:
    """Globs leave out what this command made the first time, and trials that their sweep ended early."""
    target = user_path(out).resolve() if out else None
    named = {user_path(pattern).resolve() for pattern in patterns}
    if target in named:
        raise UserError(f"out={out} is one of the runs to combine. Choose another `out`.")
    runs = []
    for run in find_runs(patterns):
        if (path := run.path.resolve()) in named:
            runs.append(run)
        elif (path / ENDED_EARLY).exists() and not run.complete:
            say(f"Leaving out {run}, a trial that was pruned or failed.")
        elif not (run.kind in COMBINED and (path == target or run.config["runs"] == patterns)):
            runs.append(run)
    if not runs:
        raise UserError(
            f"{', '.join(patterns)} matches only this command's own result or unfinished trials. "
            "Name the runs to combine."
        )
    return runs


def _check_labels(run: Run, reference: Run, theirs: np.ndarray, truth: np.ndarray, ids: pd.Index) -> None:
    if (differs := other_labels(theirs, truth)).any():
        row, column = np.argwhere(differs)[0]
        raise UserError(
            f'{run} has other labels than {reference}: "{reference.data.targets[column]}" of id "{ids[row]}" is '
            f"{theirs[row, column]:g}, not {truth[row, column]:g}. Leave it out, or make it again from the same file."
        )


def _check_folds(run: Run, reference: Run, theirs: np.ndarray, folds: np.ndarray, ids: pd.Index) -> None:
    if (theirs == folds).all():
        return
    if run.kind == FOREIGN and ((theirs < 0) == (folds < 0)).all():
        # It has no fold models to pair with ours, so it may number the same folds in its own way.
        pairs = len(np.unique(np.column_stack([theirs, folds]), axis=0))
        if pairs == len(np.unique(theirs)) == len(np.unique(folds)):
            return
    row = (theirs != folds).argmax()
    # Only our own runs can be made again on imported folds.
    redo, source = (reference, run) if run.kind == FOREIGN and reference.kind != FOREIGN else (run, reference)
    raise UserError(
        f'{run} has other folds than {reference}: id "{ids[row]}" is in fold {theirs[row]}, not {folds[row]}. '
        f"Leave it out, or make {redo} again with cv.from_run={source}."
    )


def _shared_metric(runs: Sequence[Run]) -> Metric:
    ours = [run for run in runs if run.kind != FOREIGN] or runs
    for run in ours:
        if run.metric != ours[0].metric:
            raise UserError(
                f"{ours[0]} is scored by {ours[0].metric} and {run} by {run.metric}. "
                f"Choose one, such as metric={ours[0].metric}."
            )
    return cast(Metric, ours[0].metric)
