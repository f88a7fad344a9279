"""What a refit takes over from a finished run: its rows, and the scores that the refit cannot measure itself."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.console import say
from finetune.errors import UserError
from finetune.runs.files import atomic_file, reading
from finetune.runs.oof import places_of, read_oof
from finetune.runs.run import Run
from finetune.tables.cells import first, quoted
from finetune.tables.copies import Prints, hash_cells
from finetune.tables.rows import MOST_ROWS, load_rows

INHERITED_OOF = "inherited-oof.csv"
"""Not called oof.csv, so that nothing blends or ranks a refit by another model's predictions."""

CV_SCORES = ("cv", "folds", "targets", "baseline", "others", "thresholds", "selected_on_validation")


class Predecessor:
    """Stands for `data.train` in the settings of a run that carries on from `run`.

    added: a table of further rows. taught: whether the new run is another model, which `run` only teaches.
    """

    def __init__(self, run: Run, added: Any = None, *, taught: bool = False) -> None:
        self.run, self.added, self.taught = run, added, taught

    def __fspath__(self) -> str:
        return str(self.run.path / "rows.parquet")

    @property
    def inputs(self) -> dict[str, str]:
        return {"refit of": self.run.fingerprint}

    def rows(self, data: Data, extra: Sequence[str], numeric: Sequence[str]) -> pd.DataFrame:
        """The run's rows are not read again as a table, which would undo an id's escapes a second time."""
        names = [data.id_column, *data.text_columns, *data.features, *data.targets, data.weight, *numeric, *extra]
        old, columns = self.run.rows, [name for name in dict.fromkeys(names) if name]
        if lacking := [name for name in columns if name not in old]:
            raise UserError(f'{self.run} did not keep a column "{lacking[0]}". Use `finetune train` with its table.')
        if self.added is None:
            return old[columns]
        new = load_rows(self.added, data, labels="required", extra=extra, numeric=numeric)[columns]
        self._check_grades(old, new)
        rows = self._merged_by_id(old[columns], new, data) if data.id else _merged_by_content(old[columns], new, data)
        if len(rows) > MOST_ROWS:
            raise UserError(f"data.train takes {self.run} past the limit of {MOST_ROWS:,} rows. Add fewer.")
        added = len(rows) - len(old)
        say(f"data.train adds {added:,} rows to the {len(old):,} of {self.run}, and repeats {len(new) - added:,}.")
        return rows

    def _merged_by_id(self, old: pd.DataFrame, new: pd.DataFrame, data: Data) -> pd.DataFrame:
        """A row that comes again takes the old one's place, with any label that has been corrected since."""
        places = places_of(new[data.id_column], old, data.id_column, f"{self.run}")
        again = np.flatnonzero(places >= 0)
        before, now = Prints.of(old.take(places[again]), data.text_columns).copies_with(
            Prints.of(new.take(again), data.text_columns)
        )
        if (row := first(before != now)) is not None:
            raise UserError(
                f"data.train: the id {quoted(new[data.id_column].iloc[again[row]])} has another text in {self.run}. "
                "Give new rows ids of their own."
            )
        order = np.concatenate([np.arange(len(old)), len(old) + np.flatnonzero(places < 0)])
        order[places[again]] = len(old) + again
        return pd.concat([old, new], ignore_index=True).take(order).reset_index(drop=True)

    def _check_grades(self, old: pd.DataFrame, new: pd.DataFrame) -> None:
        if "thresholds" not in self.run.metrics:
            return
        for name in self.run.task.targets:
            if (row := first(new[name].notna() & ~new[name].isin(old[name]))) is not None:
                raise UserError(
                    f'data.train: "{name}" has the grade {new[name].iloc[row]:g}, which {self.run} has no threshold '
                    "for. Correct it, or run `finetune train` on all the rows and refit that."
                )

    def hand_down(self, folder: Path, rows: pd.DataFrame) -> dict[str, Any]:
        """Leave the out-of-fold errors in `folder`. Returns what the new run's metrics.json starts with."""
        record, name = self.run.metrics, self.run.path.name
        added = {"added_rows": len(rows) - len(self.run.rows) + record.get("added_rows", 0)}
        if self.taught or "teacher" in record:
            # A student learns its teacher's scale, and so its cuts, but makes errors of its own.
            scores = {key: record.get(key) for key in ("cv", "test")}
            teacher = {"run": name, **scores} if self.taught else record["teacher"]
            return {key: record[key] for key in ("thresholds",) if key in record} | {"teacher": teacher}
        if record["cv"] is None:
            return {}
        source = self.run.path / (INHERITED_OOF if record.get("inherited") else "oof.csv")
        with reading(source), atomic_file(folder / INHERITED_OOF) as temporary:
            shutil.copyfile(source, temporary)
        origin = {"inherited": True, "inherited_from": record.get("inherited_from", name)}
        origin |= {"inherited_group": self.run.group} if self.run.group else {}
        return {key: record[key] for key in CV_SCORES if key in record} | origin | added


def predecessor_of(config: Any) -> Predecessor | None:
    table = getattr(getattr(config, "data", None), "train", None)
    return table if isinstance(table, Predecessor) else None


def held_out_predictions(run: Run) -> pd.DataFrame | None:
    """A table like oof.csv that shows how far off the run is on unseen rows: its own, or the one that it inherited."""
    if (path := run.path / INHERITED_OOF).exists():
        return read_oof(path, run.data, run.task)
    return run.require_oof() if run.has_folds else None


def whose_scores(record: Mapping[str, Any]) -> str | None:
    """A sentence for wherever the scores in `record`, a metrics.json, are shown, unless all are the run's own."""
    if record.get("inherited"):
        added = f", before {count:,} rows were added" if (count := record.get("added_rows")) else ""
        return (
            f"The CV score is inherited: it was measured on the folds of {record['inherited_from']}{added}. This "
            "model has trained on those rows."
        )
    if teacher := record.get("teacher"):
        names = {"cv": "in CV", "test": "on its test rows"}
        scores = " and ".join(f"{teacher[key]:,.4f} {name}" for key, name in names.items() if teacher[key] is not None)
        remark = "A distilled model has no CV score."
        if scores:
            remark += f" Its teacher, {teacher['run']}, scored {scores}, which says little about the student."
        if record["test"] is None:
            remark += " To score it, refit with labelled rows in data.test."
        return remark
    return None


def _merged_by_content(old: pd.DataFrame, new: pd.DataFrame, data: Data) -> pd.DataFrame:
    """Without ids, a row comes again if all its cells do. Each old row stands for one such."""

    def numbered(rows: pd.DataFrame) -> pd.MultiIndex:
        keys = pd.Series(hash_cells(*(rows[name] for name in rows.columns if name != data.id_column)))
        return pd.MultiIndex.from_arrays([keys, keys.groupby(keys).cumcount()])

    rows = pd.concat([old, new[~numbered(new).isin(numbered(old))]], ignore_index=True)
    return rows.assign(**{data.id_column: pd.Series(range(len(rows))).astype(old[data.id_column].dtype)})
