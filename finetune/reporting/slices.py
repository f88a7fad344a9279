"""Whether a run treats some rows otherwise than the rest: each slice's score, bias and standardised mean difference."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.errors import UserError
from finetune.reporting.bootstrap import FEWEST_UNITS, Bootstrap, estimate_of_mean
from finetune.reporting.rendering import Cell, Table, counted, figure, heading, number
from finetune.reporting.scored import Scored, fifths, rows_by_value
from finetune.tables.cells import as_text
from finetune.tables.rows import load_rows

MOST_SLICES, MOST_SHOWN = 1000, 60
EVERY_ROW, EMPTY = "(all rows)", "(empty)"
_MOST_CLASSES, _MOST_FINDINGS, _MOST_LEVELS = 20, 10, 12


def slices_of(name: str, cells: "pd.Series[Any]") -> dict[str, np.ndarray]:
    """The rows that have each value, whatever its case. Measurements, such as incomes, are cut into fifths."""
    codes, values = pd.factorize(cells, use_na_sentinel=False)
    names = pd.Series([as_text(each).strip() for each in values])
    numbers = _numbers(names)
    empty = (names == "").to_numpy() if numbers is None else np.isnan(numbers)
    if not len(known := np.flatnonzero(~empty[codes])):
        raise UserError(f'by: "{name}" is empty in every scored row. Fill it in, or name another column.')
    if numbers is not None and _are_measurements(numbers[~empty], len(known)):
        sizes = numbers[codes[known]]
        parts = rows_by_value(fifths(sizes)).values()
        found = {f"{sizes[rows].min():,.6g} to {sizes[rows].max():,.6g}": known[rows] for rows in parts}
    else:
        keys = names.str.casefold().str.replace(r"^([+-]?\d+)\.0*$", r"\1", regex=True)
        if (count := keys[~empty].nunique()) > MOST_SLICES:
            raise UserError(
                f'by: "{name}" has {count:,} different values, and the limit is {MOST_SLICES:,} slices. '
                "Merge the rare values into one."
            )
        slices = [known[rows] for rows in rows_by_value(pd.factorize(keys, sort=True)[0][codes[known]]).values()]
        if numbers is not None:
            slices.sort(key=lambda rows: numbers[codes[rows[0]]])
        found = {names[np.bincount(codes[rows]).argmax()]: rows for rows in slices}
    return found | ({EMPTY: np.flatnonzero(empty[codes])} if empty.any() else {})


def _numbers(names: "pd.Series[str]") -> np.ndarray | None:
    """The names as a column of labels would be read, if they are all numbers or missing."""
    try:
        numbers = load_rows(pd.DataFrame({"value": names}), Data(), labels="none", numeric=["value"])["value"]
    except UserError:
        return None
    return numbers.to_numpy() if numbers.notna().any() else None


def _are_measurements(values: np.ndarray, rows: int) -> bool:
    """Whole numbers that many rows share are codes or counts."""
    are_codes = (values % 1 == 0).all() and len(values) <= min(MOST_SLICES, rows / 3)
    return len(values) > _MOST_LEVELS and not are_codes


@dataclass(frozen=True)
class Slices:
    """A row of `frame` for each column, slice and target. Each column's first slice is all rows."""

    scored: Scored
    frame: pd.DataFrame
    # The columns whose slices span too few groups, so that rows were resampled.
    by_rows: list[str]

    @classmethod
    def of(cls, scored: Scored, columns: Mapping[str, Mapping[str, np.ndarray]]) -> "Slices":
        records, by_rows, outputs = [], [], _outputs(scored)
        terms = _terms(scored.truth[:, outputs], scored.given[:, outputs])
        for name, slices in columns.items():
            bootstrap = scored.bootstrap
            if scored.by_groups and np.median([bootstrap.count(rows) for rows in slices.values()]) < FEWEST_UNITS:
                bootstrap = scored.by_rows
                by_rows.append(name)
            totals = bootstrap.sums(terms)
            for value, rows in [(EVERY_ROW, np.arange(len(terms))), *slices.items()]:
                score = bootstrap.score(scored.metric, scored.truth, scored.decided, rows)
                opening = {"by": name, "slice": value, "rows": len(rows), **score.named("score")}
                biases = _biases(bootstrap, terms, totals, rows)
                records += [opening | {"target": scored.task.names[each]} | next(biases) for each in outputs]
        return cls(scored, pd.DataFrame(records), by_rows)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self.frame["by"]))

    def overview(self, name: str) -> Table:
        """A line for each slice: with several targets, their biases alone."""
        slices, note = self._shown(name)
        targets = [record["target"] for record in slices[0]]
        if len(targets) == 1:
            return self.in_full(name)
        rows = [
            [*self._opening(each[0]), *(Cell(self._bias(record).text, self._bias(record).style) for record in each)]
            for each in slices
        ]
        return Table(
            heading([name], ["rows", self.scored.metric.name, *(f"bias in {each}" for each in targets)]), rows, note
        )

    def in_full(self, name: str) -> Table:
        slices, note = self._shown(name)
        several = len(slices[0]) > 1
        rows = [
            [
                *([Cell(record["slice"]), Cell(record["target"])] if several else self._opening(record)),
                self._bias(record),
                figure(record, "smd", "+"),
                figure(record, "gap", "+", self._like(record), "marked" * record["differs"]),
            ]
            for each in slices
            for record in each
        ]
        figures = ["bias", "SMD", "gap to the other rows"]
        header = (
            heading([name, "target"], figures)
            if several
            else heading([name], ["rows", self.scored.metric.name, *figures])
        )
        return Table(header, rows, note)

    def findings(self) -> list[str]:
        """The clearest gaps in words, after how many there are."""
        slices = self.frame[self.frame["slice"] != EVERY_ROW]
        columns = slices.groupby(["by", "target"])["gap"]
        # A column of two slices is one comparison, seen from either side.
        mirrored = (columns.transform("size") == 2) & (columns.rank(method="first") == 2)
        tested = slices[slices["gap_low"].notna() & ~mirrored]
        if not len(tested):
            return [f"No slices can be compared: that takes two in a column, each of {FEWEST_UNITS} rows or more."]
        found = tested[tested["differs"]]
        lines = [
            f"The bias differs from the other rows' in {len(found):,} of {len(tested):,} "
            f"comparison{'s' * (len(tested) > 1)}. Chance alone marks one in twenty."
        ]
        strength = found["gap"].abs() / (found["gap_high"] - found["gap_low"])
        for record in found.loc[strength.sort_values(ascending=False).index[:_MOST_FINDINGS]].to_dict("records"):
            like = self._like(record)
            gap, size = figure(record, "gap", "+", like), number(abs(record["gap"]), like=like, fewer=1)
            lines.append(
                f"{record['by']} = {record['slice']}: against its labels, {record['target']} is predicted {size} "
                f"{'higher' if record['gap'] > 0 else 'lower'} than in the other rows ({gap.aside})."
            )
        return lines

    def _shown(self, name: str) -> tuple[list[list[dict[Any, Any]]], str]:
        records, count = self.frame[self.frame["by"] == name].to_dict("records"), len(_outputs(self.scored))
        slices = [records[start : start + count] for start in range(0, len(records), count)]
        largest = sorted(sorted(range(len(slices)), key=lambda place: -slices[place][0]["rows"])[: MOST_SHOWN + 1])
        notes = [f"The largest {MOST_SHOWN} of {len(slices) - 1:,} slices."] * (len(largest) < len(slices))
        if name in self.by_rows:
            notes.append(f'Its slices span too few groups of "{self.scored.group}", so rows were resampled.')
        return [slices[place] for place in largest], " ".join(notes)

    def _opening(self, record: Mapping[Any, Any]) -> list[Cell]:
        name = Cell(record["slice"], "quiet" * (record["slice"] == EVERY_ROW))
        return [name, counted(record["rows"]), figure(record, "score", like=self.scored.score.value)]

    def _bias(self, record: Mapping[Any, Any]) -> Cell:
        return figure(record, "bias", "+", self._like(record), "marked" * record["differs"])

    def _like(self, record: Mapping[Any, Any]) -> float:
        return float(self.scored.spreads[self.scored.task.names.index(record["target"])])


def _outputs(scored: Scored) -> list[int]:
    """Every target. Of classes, the commonest; and of two, one, since the other's bias is its opposite."""
    count = scored.truth.shape[1]
    if not scored.task.gives_chances:
        return list(range(count))
    commonest = np.argsort(-np.nansum(scored.truth, 0), kind="stable")[:_MOST_CLASSES]
    return [1] if count == 2 else sorted(commonest.tolist())


def _terms(truth: np.ndarray, given: np.ndarray) -> np.ndarray:
    """[rows, outputs, 5]: a count, then label and prediction, and their squares. Both are centred, to stay exact."""
    known = ~np.isnan(truth)
    centre = np.nansum(truth, 0) / known.sum(0).clip(1)
    labels, predictions = (np.where(known, each - centre, 0) for each in (truth, given))
    return np.stack([known, labels, predictions, labels**2, predictions**2], axis=-1)


def _biases(bootstrap: Bootstrap, terms: np.ndarray, totals: np.ndarray, rows: np.ndarray) -> Iterator[dict[str, Any]]:
    """For each output. The SMD is the bias over the pooled spread of labels and predictions."""
    sums = bootstrap.sums(terms[rows], rows)
    with np.errstate(invalid="ignore", divide="ignore"):
        _, label, prediction, label_square, prediction_square = np.moveaxis(sums / sums[..., :1], -1, 0)
        others, bias = totals - sums, prediction - label
        spread = np.sqrt((label_square + prediction_square - label**2 - prediction**2) / 2)
        # What rounding leaves of an exact match is no spread, and no gap.
        size = np.sqrt(label_square + prediction_square)
        smd = np.where(spread > 1e-6 * size, bias / spread, np.nan)
        gap = np.where(others[..., 0] > 0, bias - (others[..., 2] - others[..., 1]) / others[..., 0], np.nan)
        gap[abs(gap) < 1e-9 * size] = 0
    for output in range(terms.shape[1]):
        units = bootstrap.count(rows[terms[rows, output, 0] > 0])
        # Only beside a large slice can the other rows be the fewer.
        rest = (
            np.setdiff1d(np.flatnonzero(terms[:, output, 0]), rows, assume_unique=True)
            if 20 * len(rows) > len(terms)
            else None
        )
        found = estimate_of_mean(gap[:, output], units if rest is None else min(units, bootstrap.count(rest)))
        own = {name: estimate_of_mean(each[:, output], units) for name, each in (("bias", bias), ("smd", smd))}
        yield own["bias"].named("bias") | own["smd"].named("smd") | found.named("gap") | {"differs": found.clear}
