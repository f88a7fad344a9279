"""Whether a run treats some rows otherwise than the rest: each slice's score, bias and standardised mean difference."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.errors import UserError
from finetune.reporting.bootstrap import FEWEST_UNITS, Bootstrap, estimate_of_mean
from finetune.reporting.rendering import Cell, Table, counted, figure, heading, number
from finetune.reporting.scored import Scored, fifths, rows_by_value
from finetune.tables.cells import WHOLE_WITH_POINT, as_text
from finetune.tables.rows import load_rows

MOST_SLICES, MOST_SHOWN = 1000, 60
EVERY_ROW, EMPTY = "(all rows)", "(empty)"
_MOST_CLASSES, _MOST_FINDINGS, _MOST_LEVELS = 20, 10, 12
_FIGURES = ["bias", "SMD", "gap to the other rows"]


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
        keys = names.str.casefold().str.replace(WHOLE_WITH_POINT, r"\1", regex=True)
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

    @classmethod
    def of(cls, scored: Scored, columns: Mapping[str, Mapping[str, np.ndarray]]) -> "Slices":
        records, outputs, every = [], _outputs(scored), np.arange(len(scored.truth))
        terms = _terms(scored.truth[:, outputs], scored.given[:, outputs])
        totals = cache(lambda bootstrap: bootstrap.sums(terms))
        for name, slices in columns.items():
            for value, rows in [(EVERY_ROW, every), *slices.items()]:
                # Only beside a large slice can the other rows be the fewer.
                rest = np.setdiff1d(every, rows, assume_unique=True) if 20 * len(rows) > len(every) else None
                sides = [rows] if rest is None or not len(rest) else [rows, rest]
                few_groups = bool(scored.by_groups and min(map(scored.by_groups.count, sides)) < FEWEST_UNITS)
                bootstrap = scored.by_rows if few_groups else scored.bootstrap
                score = bootstrap.score(scored.metric, scored.truth, scored.decided, rows)
                opening = {"by": name, "slice": value, "rows": len(rows), **score.named("score")}
                # Where the slices are the groups themselves, nobody expects one to stand for others.
                few_groups &= name != scored.group
                for output, figures in zip(outputs, _biases(bootstrap, terms, totals(bootstrap), sides), strict=True):
                    records.append(opening | {"target": scored.task.names[output], **figures, "few_groups": few_groups})
        return cls(scored, pd.DataFrame(records))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self.frame["by"]))

    def overview(self, name: str, most: int = MOST_SHOWN) -> Table:
        """A line for each slice: with several targets, their biases alone."""
        slices, note = self._shown(name, most)
        if len(slices[0]) == 1:
            figures, rows = _FIGURES, [[*self._opening(record), *self._figures(record)] for (record,) in slices]
        else:
            figures = [f"bias in {record['target']}" for record in slices[0]]
            rows = [[*self._opening(each[0]), *map(self._bias_alone, each)] for each in slices]
        return Table(heading([name], ["rows", self.scored.metric.name, *figures]), rows, note)

    def by_target(self, name: str) -> Table | None:
        """All that `overview` leaves out where there are several targets."""
        slices, _ = self._shown(name, MOST_SHOWN)
        rows = [[self._name(each), Cell(each["target"]), *self._figures(each)] for own in slices for each in own]
        return Table(heading([name, "target"], _FIGURES), rows) if len(rows) > len(slices) else None

    def findings(self) -> list[str]:
        """How many gaps stand out, and then the clearest in words."""
        slices = self.frame[self.frame["slice"] != EVERY_ROW]
        # A column of two slices is one comparison, which is told from the side that is further off.
        sizes = slices["bias"].abs().groupby([slices["by"], slices["target"]])
        mirrored = (sizes.transform("size") == 2) & (sizes.rank(method="first") == 1)
        tested = slices[slices["gap_low"].notna() & ~mirrored]
        if not len(tested):
            return [f"No slices can be compared: that takes two in a column, each of {FEWEST_UNITS} rows or more."]
        found = tested[tested["differs"]]
        if not len(found):
            return ["No slice's bias differs clearly from the other rows'."]
        summary = f"Gaps in bias that stand out: {len(found):,}"
        summary += f" of {len(tested):,}. By chance, one in twenty would." if len(tested) > 1 else "."
        strength = found["gap"].abs() / (found["gap_high"] - found["gap_low"])
        clearest = found.loc[strength.sort_values(ascending=False).index[:_MOST_FINDINGS]].to_dict("records")
        return [summary, *map(self._in_words, clearest)]

    def _in_words(self, record: Mapping[Any, Any]) -> str:
        def off(bias: float) -> str:
            return f"{number(abs(bias), like=self._like(record), fewer=1)} too {'high' if bias > 0 else 'low'}"

        caution = " It may not hold for other groups." if record["few_groups"] else ""
        return (
            f"{record['by']} = {record['slice']}: {record['target']} is predicted {off(record['bias'])}, and in the "
            f"other rows {off(record['bias'] - record['gap'])}.{caution}"
        )

    def _shown(self, name: str, most: int) -> tuple[list[list[dict[Any, Any]]], str]:
        """Each slice's records. A few slices keep their order, and many are the largest, worst first."""
        records, count = self.frame[self.frame["by"] == name].to_dict("records"), len(_outputs(self.scored))
        whole, *slices = (records[start : start + count] for start in range(0, len(records), count))
        notes = []
        if (total := len(slices)) > _MOST_LEVELS:
            largest = sorted(slices, key=lambda each: -each[0]["rows"])[:MOST_SHOWN]
            loss = self.scored.metric.as_loss
            slices = sorted(largest, key=lambda each: (each[0]["rows"] < FEWEST_UNITS, -loss(each[0]["score"])))[:most]
            among = f"the largest {len(largest)} of {total:,}" if len(largest) < total else f"the {total}"
            part = f"{len(slices)} of " if len(slices) < len(largest) else ""
            notes.append(f"These are {part}{among} slices, worst score first.")
        if any(each[0]["few_groups"] for each in slices):
            notes.append(
                f'† The slice, or the other rows, span fewer than {FEWEST_UNITS} groups of "{self.scored.group}". Its '
                "intervals resample rows, and hold for these groups only."
            )
        return [whole, *slices], " ".join(notes)

    def _name(self, record: Mapping[Any, Any]) -> Cell:
        if record["slice"] == EVERY_ROW:
            return Cell(EVERY_ROW, "quiet")
        return Cell(f"{record['slice']} †" if record["few_groups"] else record["slice"])

    def _opening(self, record: Mapping[Any, Any]) -> list[Cell]:
        return [self._name(record), counted(record["rows"]), figure(record, "score", like=self.scored.score.value)]

    def _figures(self, record: Mapping[Any, Any]) -> list[Cell]:
        like, mark = self._like(record), "marked" if record["differs"] else ""
        return [figure(record, "bias", "+", like), figure(record, "smd", "+"), figure(record, "gap", "+", like, mark)]

    def _bias_alone(self, record: Mapping[Any, Any]) -> Cell:
        bias, _, gap = self._figures(record)
        return Cell(bias.text, gap.style)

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


def _biases(
    bootstrap: Bootstrap, terms: np.ndarray, totals: np.ndarray, sides: list[np.ndarray]
) -> Iterator[dict[str, Any]]:
    """For each output. `sides` are the slice's rows and, if they could be fewer, the others.

    The SMD is the bias over the pooled spread of labels and predictions.
    """
    sums = bootstrap.sums(terms[sides[0]], sides[0])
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
        units = [bootstrap.count(rows[terms[rows, output, 0] > 0]) for rows in sides]
        found = estimate_of_mean(gap[:, output], min(units))
        own = {name: estimate_of_mean(each[:, output], units[0]) for name, each in (("bias", bias), ("smd", smd))}
        yield own["bias"].named("bias") | own["smd"].named("smd") | found.named("gap") | {"differs": found.clear}
