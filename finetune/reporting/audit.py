"""What `evaluate` and `report` both check, and reading the columns that `by` and `raters` name for it."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from finetune.config.data import Data, listed
from finetune.config.outputs import Checks
from finetune.console import say
from finetune.errors import UserError
from finetune.reporting.charts import density_chart
from finetune.reporting.coverage import Coverage
from finetune.reporting.mistakes import confusion, confusion_table, worst_rows
from finetune.reporting.raters import agreement, agreement_table
from finetune.reporting.scored import Scored, main_text
from finetune.reporting.slices import Slices, slices_of
from finetune.runs.oof import first_other_text, places_of
from finetune.tables.header import MissingColumn, Wanted
from finetune.tables.rows import load_rows
from finetune.tables.sources import read_pieces, source_name
from finetune.tasks import Classes, Task

_MOST_SLICES_PRINTED = 8


@dataclass(frozen=True)
class Audit:
    scored: Scored
    coverage: Coverage | None
    slices: Slices | None
    raters: pd.DataFrame | None

    @classmethod
    def of(cls, scored: Scored, coverage: Coverage | None, config: Checks, columns: pd.DataFrame) -> "Audit":
        """`columns` has those of `by` and `raters`, for the scored rows."""
        slices = Slices.of(scored, {name: slices_of(name, columns[name]) for name in config.by}) if config.by else None
        return cls(scored, coverage, slices, agreement(scored, columns[config.raters]) if config.raters else None)

    def page_parts(self, worst: int) -> dict[str, Any]:
        scored, slices = self.scored, self.slices
        outputs = zip(scored.task.outputs, scored.truth.T, scored.predictions.T, strict=True)
        # Labels of 0 and 1 make no picture.
        scatters = [] if scored.task.gives_chances else [chart for each in outputs if (chart := density_chart(*each))]
        return {
            "scored": scored,
            "direction": "higher" if scored.metric.higher_is_better else "lower",
            "main_text": main_text(scored.rows, scored.data),
            "slices": slices,
            "raters": None if self.raters is None else agreement_table(self.raters),
            "coverage": self.coverage,
            "confusion": {name: confusion_table(counts) for name, counts in confusion(scored).items()},
            "scatters": scatters,
            "misses": worst_rows(scored, worst),
        }

    def show(self) -> None:
        if self.coverage:
            say(str(self.coverage))
        if self.slices:
            for name in self.slices.columns:
                self.slices.overview(name, _MOST_SLICES_PRINTED).show()
            summary, *findings = self.slices.findings()
            say("\n".join([f"{summary} They are marked *." if findings else summary, *findings]))
        if self.raters is not None:
            agreement_table(self.raters).show()


def with_raters(data: Data, task: Task, raters: list[str]) -> tuple[Data, list[str]]:
    """Settings that read the raters' columns as labels are read, and those of them that are numbers."""
    if isinstance(task, Classes):
        return replace(data, categories=data.categories | {name: [] for name in raters}), []
    return data, raters


def columns_in_data(config: Checks, id_column: str | None) -> list[str]:
    """Those of `by` and `raters` that the table `config.data` has. The others must be among the rows' own."""
    if config.data is None:
        return []
    names, source = [*config.by, *config.raters], listed(config.data)[0]
    wanted = Wanted((), [*filter(None, [id_column]), *names], encoding=config.encoding, quoting=config.quoting)
    if (piece := next(read_pieces(source, wanted, 1), None)) is None:
        raise UserError(f"{source_name(source)} has no rows of data.")
    if not (found := [name for name in names if name in piece.columns]):
        raise MissingColumn(piece.table, names[0], piece.header)
    return found


def with_matched_columns(config: Checks, names: list[str], rows: pd.DataFrame, data: Data, task: Task) -> pd.DataFrame:
    """`rows` with the columns `names` of the table `config.data`. A row that it lacks gets empty cells."""
    name, raters = source_name(config.data), [each for each in config.raters if each in names]
    # Row numbers match even between different files, so without ids the texts have to show that rows are the same.
    texts = [] if data.id else [each for each in [main_text(rows, data)] if each]
    as_saved = Data(id=config.id or data.id, encoding=config.encoding, quoting=config.quoting)
    settings, numeric = with_raters(as_saved, task, raters)
    try:
        table = load_rows(config.data, settings, labels="none", extra=[*names, *texts], numeric=numeric)
    except MissingColumn as error:
        raise UserError(f"{error} The rows are matched by that column, so give it that name there.") from None
    theirs = table[[settings.id_column]].apply(lambda ids: ids.str.strip())
    places = places_of(rows[data.id_column].str.strip(), theirs, settings.id_column, name)
    if texts and ((places < 0).any() or first_other_text(rows, table.take(places), texts) is not None):
        raise UserError(
            f"The rows have no ids, so {name} is matched to them by row number, and its texts are not the same. Use "
            "the table that those rows came from, in the same order."
        )
    if (places < 0).all():
        raise UserError(
            f'{name} has none of the rows\' ids, such as "{rows[data.id_column].iloc[0]}". Check data and id.'
        )
    if lacking := int((places < 0).sum()):
        say(f"{name} lacks {lacking:,} of the {len(rows):,} rows' ids, so their cells count as empty.")
    found = table.reindex(places).fillna({each: "" for each in names if each not in numeric})
    return rows.assign(**{each: found[each].array for each in names})
