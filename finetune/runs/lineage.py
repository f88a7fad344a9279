"""Other runs that a model learns from, such as teachers and starting points, and the guard against their leaks."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from finetune.config.data import listed
from finetune.console import say
from finetune.errors import UserError
from finetune.runs.files import fold_of, is_run, read_json, write_json
from finetune.runs.oof import places_of
from finetune.runs.run import Run
from finetune.runs.splits import Tables, items_of
from finetune.tables.copies import Prints, text_keys

SAMPLE = "fitted-sample.json"
"""In an exported backbone's folder: hashes of a few of the texts that it was fitted on."""

# A table that shares a twentieth of those texts is noticed 998 times in 1,000.
_MOST_SAMPLED, _FEWEST_SAMPLED = 128, 8


class Ancestor:
    """`setting` names it in messages, and `tables` are the student's.

    With `model`, that one model of the run stands behind all of the student's.
    """

    def __init__(self, run: Run, setting: str, tables: Tables, model: str | None = None) -> None:
        if model is None:
            run.require_weights()
        self.run, self._setting, self._tables, self._model = run, setting, tables, model
        # Each has a name for the student's rows, and perhaps a table's own names and text keys. Equal names are copies.
        self._views: list[tuple[np.ndarray, np.ndarray | None, np.ndarray | None]] = [(tables.keys, None, None)]
        self._views += [(tables.prints.keys, None, None)] if tables.prints else []
        for each in lineage(run):
            self._compare_with(each)

    def _compare_with(self, run: Run) -> None:
        rows, data, prints, theirs, their_rows = (
            self._tables.rows,
            self._tables.data,
            self._tables.prints,
            run.data,
            run.rows,
        )
        their_keys, ours = text_keys(their_rows, theirs), [self._tables.items]
        if theirs.text_columns != data.text_columns and set(theirs.text_columns) <= set(rows):
            self._views.append((text_keys(rows, theirs), None, None))
            ours.append(prints and Prints.of(rows, theirs.text_columns))
        elif theirs.text_columns != data.text_columns:
            # It read other columns, so a row is theirs if it has the same id and one of the same texts.
            where = places_of(rows[data.id_column], their_rows, theirs.id_column, f"{run}")
            mine, matched = Prints.of(rows, data.text_columns), Prints.of(their_rows.take(where), theirs.text_columns)
            same = (where >= 0) & (mine.cells[:, :, None] == matched.cells[:, None, :]).any((1, 2))
            self._views.append((np.where(same, their_keys[where], self._tables.keys), None, None))
        if prints:
            their_items = items_of(their_rows, theirs, run.task.compares)
            for our_names, others in (each.copies_with(their_items) for each in ours if each):
                keys = np.resize(their_keys, len(others))
                self._views += [(names, others, keys) for names in our_names.reshape(-1, len(rows))]

    def models_for(self, name: str) -> list[str]:
        """Fold k learns from fold k alone. A run without that fold, or a full fit, uses whatever predicts."""
        if self._model:
            return [self._model]
        return [name] if name in self.run.model_names else self.run.predicting_models

    def fitted_keys(self, name: str) -> np.ndarray:
        """What the student's model `name` inherits. Refuses if that includes rows that it is to be scored on."""
        fitted = np.concatenate([self.run.fitted_keys(each) for each in self.models_for(name)])
        seen = [
            (ours, np.isin(ours, fitted if theirs is None or keys is None else theirs[np.isin(keys, fitted)]))
            for ours, theirs, keys in self._views
        ]
        fix = f"Use its folds (cv.from_run={self.run}), and a run that kept its last checkpoints."
        if self._model:
            fix = (
                "Use that run's own backbone. In `finetune train`, "
                f"model.init_from={self.run} then starts each fold from its own."
            )
        what = f"{self._setting}: the model of {self.run} for {name} was fitted on, or chosen by,"
        _refuse_leaks(seen, self._tables, name, what, fix)
        if self._tables.compares:  # A pair's key would stand for its other text too, which nothing has seen.
            return fitted
        return np.concatenate([fitted, self._tables.keys[np.any([flags for _, flags in seen], axis=0)]])


class ExportedAncestor:
    """A fine-tuned backbone that has left its run, and knows only a sample of what it was fitted on."""

    def __init__(self, folder: Path, tables: Tables) -> None:
        self._folder, self._tables, items = folder, tables, tables.items
        pairs = [items.copies_with(Prints.restore(each)) for each in read_json(folder / SAMPLE) if items]
        self._seen = [
            (names, np.isin(names, theirs)) for ours, theirs in pairs for names in ours.reshape(-1, len(tables.rows))
        ]

    def fitted_keys(self, name: str) -> np.ndarray:
        fix = "Use a backbone that has not seen these texts, or model.init_from with the run that it was exported from."
        _refuse_leaks(self._seen, self._tables, name, f"model.backbone: {self._folder} was fitted on at least", fix)
        return np.empty(0, np.uint64)


def _refuse_leaks(seen: list[tuple[np.ndarray, np.ndarray]], tables: Tables, model: str, what: str, fix: str) -> None:
    """seen: names for the rows, and which of the rows an ancestor has seen by those names."""
    scored = tables.folds == fold_of(model)
    if fold_of(model) < 0 or not seen:
        return
    # A text that groups or imported folds put on both sides is trained on anyway, and is reported as such.
    trained = np.any([np.isin(names, names[~scored]) for names, _ in seen], axis=0) & (not tables.compares)
    if (leaks := scored & ~trained & np.any([flags for _, flags in seen], axis=0)).any():
        raise UserError(
            f"{what} {leaks.sum():,} of the rows that {model} is scored on, or copies of them, such as id "
            f'"{tables.rows[tables.data.id_column].to_numpy()[leaks][0]}". The CV score would be too good. {fix}'
        )


def backbone_ancestors(backbone: str, tables: Tables) -> list[Ancestor | ExportedAncestor]:
    """What is known of a backbone's own fine-tuning, if it is a folder such as runs/base/fold-0/backbone."""
    folder, found = Path(backbone).resolve(), list[Ancestor | ExportedAncestor]()
    if is_run(folder):
        raise UserError(f"model.backbone: {backbone} is a run. To train on from its weights, use model.init_from.")
    if (home := _home_of(folder)) and not home.exported:
        found.append(Ancestor(home, "model.backbone", tables, folder.parent.name))
    elif home and not (folder / SAMPLE).exists():
        say(f"{home} has no record of its training texts, so a leak into these folds cannot be seen. Export it again.")
    return found + [ExportedAncestor(each, tables) for each in _sampled(folder)]


def lineage(run: Run) -> list[Run]:
    """`run`, and those that it learned from which are still there: one for each table of texts."""
    # A blend's members mostly hold one table.
    tables = {(each.manifest["made_from"]["training rows"], *each.data.text_columns): each for each in _ancestry(run)}
    return [each for each in tables.values() if each.data.text_columns]


def _ancestry(run: Run) -> list[Run]:
    found, waiting = dict[Path, Run](), [run]
    while waiting:
        if (each := waiting.pop()).path.resolve() in found or each.foreign or each.exported:
            continue
        found[each.path.resolve()] = each
        waiting += filter(None, map(_home_of, _backbones(each)))
        for role, records in each.manifest["sources"].items():
            for index in range(len(records)):
                with suppress(UserError):
                    waiting.append(each.source(role, index))
    return list(found.values())


def exported_backbones(run: Run) -> list[Path]:
    """The fine-tuned ones that `run`, or a run that it learned from, was started on."""
    places = (place for each in _ancestry(run) for backbone in _backbones(each) for place in _sampled(backbone))
    return list(dict.fromkeys(places))


def write_sample(backbone: str | Path, folder: Path) -> None:
    """Leave in `folder`, a copy of `backbone`, a sample of what that was fine-tuned on, if anything."""
    source = Path(backbone).resolve()
    samples = [each for place in _sampled(source) for each in read_json(place / SAMPLE)]
    if (home := _home_of(source)) and not home.exported:
        fitted = home.fitted_keys(source.parent.name)
        for run in lineage(home):
            keys, rows = np.unique(text_keys(run.rows, run.data), return_index=True)
            rows = rows[np.isin(keys, fitted)]
            some = run.rows.take(rows[: np.clip(len(rows) // 8, _FEWEST_SAMPLED, _MOST_SAMPLED)])
            samples.append(items_of(some, run.data, run.task.compares).stored())
    if samples:
        write_json(folder / SAMPLE, samples)


def _home_of(backbone: Path) -> Run | None:
    """The run or export that a model's `backbone` or `adapter` folder is part of."""
    if backbone.name in ("backbone", "adapter") and is_run(backbone.parent.parent):
        run = Run(backbone.parent.parent)
        return run if backbone.parent.name in run.model_names else None
    return None


def _backbones(run: Run) -> list[Path]:
    return [Path(name) for name in listed(run.config.get("model", {}).get("backbone"))]


def _sampled(backbone: Path) -> Iterator[Path]:
    """The exported backbones that this one is, or descends from."""
    home = _home_of(backbone)
    behind = [each for run in (lineage(home) if home else ()) for each in _backbones(run)]
    return (each for each in dict.fromkeys([backbone, *behind]) if (each / SAMPLE).exists())
