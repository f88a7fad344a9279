"""The runs to combine: checked against each other, lined up by id, and split for a score inside their own folds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.console import say
from finetune.errors import UserError, user_path
from finetune.metrics import Metric
from finetune.runs.files import ENDED_EARLY, FINAL
from finetune.runs.oof import aligned, looked_up, other_labels, places_of
from finetune.runs.run import UNROUNDED, Run, find_runs
from finetune.tables.copies import Prints, hash_cells
from finetune.tables.folds import unit_codes
from finetune.tasks import Task

Blocks = tuple[int, ...]

FEWEST_PARTS, MOST_PARTS = 3, 5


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
        return self.task.outputs

    @property
    def data(self) -> Data:
        return self.reference.data

    @property
    def task(self) -> Task:
        return self.reference.task

    def score(self, predictions: np.ndarray) -> float:
        scored = (self.folds >= 0) & ~np.isnan(predictions).any(1)
        truth = self.truth[scored]
        return self.metric.score_decided(truth, self.metric.decide(truth, predictions[scored], self.folds[scored]))


def gather_members(patterns: list[str], out: str | None, metric: str | None) -> Members:
    runs = _find_members(patterns, out)
    for run in runs:
        run.require_oof()
        run.require_complete()
    # A blend with any run of grades gives grades, whatever their order.
    reference = max(runs, key=lambda run: (not run.foreign, not run.foreign and run.task.gives_grades))
    oofs = _without_unshared_rows(runs)
    task, targets = reference.task, reference.task.outputs
    first = oofs[runs.index(reference)]
    ids = pd.Index(first[reference.data.id_column])
    truth, folds = task.labels(first), first["fold"].to_numpy()
    predictions = np.empty((len(runs), *truth.shape))
    for place, run in enumerate(runs):
        if not run.foreign and run.task.gives_chances != task.gives_chances:
            raise UserError(f"{run} is task={run.task.name}, and {reference} is task={task.name}. Leave one out.")
        if set(run.task.outputs) != set(targets):
            raise UserError(
                f"{run} predicts {', '.join(run.task.outputs)}, but {reference} predicts {', '.join(targets)}. "
                "Leave it out, or make it again with the same data.targets."
            )
        oof = aligned(oofs[place], run.data.id_column, ids, f"{run}", f"{reference}")
        _check_labels(run, reference, task.labels(oof), truth, ids)
        _check_folds(run, reference, oof["fold"].to_numpy(), folds, ids)
        predictions[place] = task.predictions(oof)
    if len(np.unique(folds[folds >= 0])) < 2:
        raise UserError(
            f"{reference} has a single validation fold, which leaves no rows to fit weights on apart from those that "
            "are scored. Make the runs with two folds or more."
        )
    metric = metric or _shared_metric(runs)
    task.check(truth, metric)
    return Members(runs, reference, task.metric(metric), ids, truth, folds, predictions)


def _without_unshared_rows(runs: list[Run]) -> list[pd.DataFrame]:
    """Each run's oof.csv. Rows of fold -1 are never scored, so they go unless every run has the same ones."""
    oofs = [run.require_oof() for run in runs]
    unscored = (
        oof.loc[oof["fold"] < 0, [run.data.id_column, *sorted(run.task.targets)]]
        for run, oof in zip(runs, oofs, strict=True)
    )
    if len({frozenset(map(tuple, each.astype(str).fillna("").to_numpy())) for each in unscored}) == 1:
        return oofs
    return [oof[oof["fold"] >= 0].reset_index(drop=True) for oof in oofs]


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
        elif not (run.combined and (path == target or run.config["runs"] == patterns)):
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
            f'{run} has other labels than {reference}: "{reference.task.outputs[column]}" of id "{ids[row]}" is '
            f"{theirs[row, column]:g}, not {truth[row, column]:g}. Leave it out, or make it again from the same file."
        )


def _check_folds(run: Run, reference: Run, theirs: np.ndarray, folds: np.ndarray, ids: pd.Index) -> None:
    if (theirs == folds).all():
        return
    if run.foreign and ((theirs < 0) == (folds < 0)).all():
        # It has no fold models to pair with ours, so it may number the same folds in its own way.
        pairs = len(np.unique(np.column_stack([theirs, folds]), axis=0))
        if pairs == len(np.unique(theirs)) == len(np.unique(folds)):
            return
    row = (theirs != folds).argmax()
    # Only our own runs can be made again on imported folds.
    redo, source = (reference, run) if run.foreign and not reference.foreign else (run, reference)
    raise UserError(
        f'{run} has other folds than {reference}: id "{ids[row]}" is in fold {theirs[row]}, not {folds[row]}. '
        f"Leave it out, or make {redo} again with cv.from_run={source}."
    )


def _shared_metric(runs: Sequence[Run]) -> str:
    ours = [run for run in runs if not run.foreign] or runs
    for run in ours:
        if run.metric != ours[0].metric:
            raise UserError(
                f"{ours[0]} is scored by {ours[0].metric} and {run} by {run.metric}. "
                f"Choose one, such as metric={ours[0].metric}."
            )
    return ours[0].metric


def shared_inputs(members: Members, runs: Sequence[Run], own: Data | None = None) -> Data:
    """The columns that `runs` read, after the ensemble's `own`."""
    each = [own or Data(), *(run.data for run in runs)]
    texts = _union(data.text_columns for data in each) or members.data.text_columns
    joined = next((data for data in [*each, members.data] if data.join_on and data.join), Data())
    # Where members joined different tables, none stands for all, and prediction asks for one.
    join = joined.join if all(data.join in (None, joined.join) for data in each) else None
    inputs = Data(text=texts, features=_union(data.features for data in each), join=join, join_on=joined.join_on)
    ours = members.data
    categories = {name: names for data in each for name, names in data.categories.items()}
    if members.task.compares:
        if any(run.data.text != ours.text for run in runs if not run.foreign):
            raise UserError(
                f"The runs compare other columns than {members.reference} does, {ours.text}. Leave those out."
            )
        inputs = replace(inputs, text=ours.text, context=next(filter(None, (data.context for data in each)), None))
    return replace(
        inputs,
        id=ours.id,
        targets=ours.targets,
        classes=ours.classes,
        categories=categories,
        encoding=joined.encoding,
        quoting=joined.quoting,
        normalize=all(data.normalize for data in each),
    )


def training_rows(members: Members, names: Iterable[str], runs: Sequence[Run] = ()) -> pd.DataFrame:
    """Ids, labels, folds and those of the columns `names` that a member has. `runs` are asked first."""
    reference = members.reference
    rows = looked_up(reference.require_oof(), reference.data.id_column, members.ids, f"{reference}")
    rows = rows[[reference.data.id_column, *members.task.targets, "fold"]]
    for run in (*runs, reference, *members.runs):
        if not run.foreign and (wanted := [name for name in names if name not in rows]):
            theirs = looked_up(run.rows, run.data.id_column, members.ids, f"{run}")
            rows = rows.assign(**{name: theirs[name] for name in wanted if name in theirs})
    return rows


def submitted_rows(members: Members, runs: Sequence[Run], names: Sequence[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """The test rows that `runs` share, with their predictions: [runs, rows, targets].

    Labels, and the columns `names`, come from any member that has the same test rows.
    """
    first = next((run for run in runs if not run.foreign), runs[0])
    ids = pd.Index(_test_rows(first)[first.data.id_column])
    predictions = np.empty((len(runs), len(ids), len(members.targets)))
    for place, run in enumerate(runs):
        if (submission := run.unrounded_submission) is None:
            raise UserError(f"{run} has lost {UNROUNDED}. Run its command again to restore it.")
        name, other = f"The submission.csv of {run}", f"that of {first}"
        predictions[place] = aligned(submission, run.data.id_column, ids, name, other)[members.targets]
        _check_test_texts(run, first, members.ids, ids)
    if (empty := np.isnan(predictions).any(2)).any():
        place, row = np.argwhere(empty)[0]
        raise UserError(f'The submission.csv of {runs[place]} has no prediction for id "{ids[row]}". Fill it in.')
    rows = pd.DataFrame({members.data.id_column: ids})
    for run in (*runs, *members.runs):
        wanted = [name for name in (*names, *members.task.targets) if name not in rows]
        if not run.foreign and (theirs := run.test_rows) is not None and len(theirs) == len(ids):
            places = places_of(ids, theirs, run.data.id_column, f"{run}")
            if (places >= 0).all() and (run in runs or run.data.id):
                rows = rows.assign(**{name: theirs[name].array.take(places) for name in wanted if name in theirs})
    return rows, predictions


def _test_rows(run: Run) -> pd.DataFrame:
    if (rows := run.test_rows) is None:
        raise UserError(f"{run} has a submission.csv but no test.parquet. Run its command again to restore it.")
    return rows


def _check_test_texts(run: Run, first: Run, ids: pd.Index, test_ids: pd.Index) -> None:
    """Columns in which two runs have the same training texts, whatever their names, must have the same test texts."""
    if run is first or run.foreign:
        return

    def prints(each: Run, rows: pd.DataFrame, wanted: pd.Index) -> np.ndarray:
        return Prints.of(looked_up(rows, each.data.id_column, wanted, f"{each}"), each.data.text_columns).cells.T

    columns = [
        zip(prints(each, each.rows, ids[:200]), prints(each, _test_rows(each), test_ids), strict=True)
        for each in (run, first)
    ]
    for (trained, tested), (their_trained, their_tested) in product(*columns):
        if (trained == their_trained).all() and (differs := tested != their_tested).any():
            raise UserError(
                f'{run} has other test texts than {first}, such as that of id "{test_ids[differs.argmax()]}". '
                "Make it again with the same data.test."
            )


def _union(lists: Iterable[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))


class Splits:
    """Scored rows fall into blocks: a fold each or, with fewer than four folds, a piece of one."""

    def __init__(self, folds: np.ndarray, units: np.ndarray | None = None) -> None:
        """units: [rows], equal for rows that must stay together. By default, each row is its own."""
        self.folds = folds
        self.numbers = np.unique(folds[folds >= 0]).tolist()
        pieces = -(-FEWEST_PARTS // (len(self.numbers) - 1))
        units = np.arange(len(folds)) if units is None else units
        self.blocks = np.full(len(folds), -1)
        self.fold_of: list[int] = []
        for fold in self.numbers:
            dealt = np.unique(units[folds == fold], return_inverse=True)[1] % pieces
            self.blocks[folds == fold] = len(self.fold_of) + dealt
            self.fold_of += [fold] * (dealt.max() + 1)

    @classmethod
    def of(cls, members: Members) -> "Splits":
        run = members.reference
        if len(np.unique(members.folds[members.folds >= 0])) > FEWEST_PARTS:
            return cls(members.folds)
        if run.foreign:
            return cls(members.folds, hash_cells(members.ids.to_series()))
        group = run.config["cv"].get("group")
        rows = looked_up(run.rows, run.data.id_column, members.ids, f"{run}")
        has_units = group or run.data.text_columns
        return cls(members.folds, unit_codes(rows, run.data, group) if has_units else hash_cells(rows.iloc[:, 0]))

    def models(self) -> Iterator[tuple[str, Blocks]]:
        """Each model's name, and the blocks that it is fitted on."""
        for fold in self.numbers:
            yield f"fold-{fold}", tuple(block for block, owner in enumerate(self.fold_of) if owner != fold)
        yield FINAL, tuple(range(len(self.fold_of)))

    def inner(self, blocks: Blocks) -> list[tuple[Blocks, Blocks]]:
        """(fitted on, scored on) pairs within `blocks`. There are none within a single block."""
        count = min(len(blocks), MOST_PARTS)
        parts = [blocks[start::count] for start in range(count)] if count > 1 else []
        return [(tuple(block for block in blocks if block not in part), part) for part in parts]

    def rows(self, blocks: Blocks) -> np.ndarray:
        return np.flatnonzero(np.isin(self.blocks, blocks))
