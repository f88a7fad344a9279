"""`finetune report`: one HTML page, with no scripts and no other files, and the ranking in the terminal."""

from pathlib import Path

import numpy as np
import pandas as pd

from finetune.config.outputs import ReportConfig
from finetune.console import say, show_table
from finetune.errors import UserError
from finetune.reporting import details, scores
from finetune.reporting.audit import Audit, columns_in_data, with_matched_columns
from finetune.reporting.bootstrap import FEW_GROUPS, RESAMPLES
from finetune.reporting.charts import Axis
from finetune.reporting.comparison import Comparison, Entry, compare
from finetune.reporting.coverage import USUAL_LEVEL, Coverage
from finetune.reporting.mistakes import doubtful_labels, doubts_table
from finetune.reporting.raters import rater_columns
from finetune.reporting.rendering import number, write_page
from finetune.reporting.scores import Place
from finetune.runs.run import find_runs

# Of the best runs, so many are asked about each label.
_MOST_JUDGES = 5


def report(config: ReportConfig) -> Path:
    comparison = compare(find_runs(config.runs), config.metric, config.group)
    places, columns, best = scores.ranking(comparison), _columns(comparison, config), comparison.best
    coverage = Coverage.across_folds(best, config.interval or USUAL_LEVEL, required=bool(config.interval))
    audit, judges = Audit.of(best, coverage, config, columns), _judges(comparison)
    doubts = doubtful_labels(best, [entry.predictions[comparison.best_rows] for entry in judges])
    parts = {
        "comparison": comparison,
        "places": places,
        "baseline": comparison.score(comparison.baseline),
        "axis": _interval_axis(places),
        "resampling": _resampling(comparison),
        "settings": details.differing_settings(comparison),
        "by_fold": scores.by_fold(comparison),
        "by_target": scores.by_target(comparison),
        "by_group": scores.by_group(comparison),
        "by_length": scores.by_length(comparison),
        "curves": details.training_curves(comparison),
        "correlation": scores.error_correlation(comparison),
        "weights": details.blend_weights(comparison),
        "judges": [entry.name for entry in judges],
        "doubts": doubts_table(best, doubts, with_texts=config.worst > 0),
        "duration": _duration,
    }
    write_page(config.output, "report.html", audit.page_parts(config.worst) | parts)
    _show_ranking(comparison, places)
    audit.show()
    if len(doubts):
        say(f"Labels that may be wrong: {len(doubts):,}. The page lists them.")
    say(f"The report is in {config.output}")
    return Path(config.output)


def _columns(comparison: Comparison, config: ReportConfig) -> pd.DataFrame:
    """Those of `by` and `raters`, for the best run's rows."""
    best = comparison.best
    rater_columns(best.task, config.raters)
    elsewhere = columns_in_data(config, config.id or best.data.id)
    for name in [*(each for each in config.by if each not in best.rows), *config.raters]:
        if name not in elsewhere:
            raise UserError(
                f'{comparison.reference} did not keep a column "{name}" to read. Name a table that has it and the '
                "rows' ids, as in data=train.csv."
            )
    return with_matched_columns(config, elsewhere, best.rows, best.data, best.task) if elsewhere else best.rows


def _judges(comparison: Comparison) -> list[Entry]:
    """The best runs. One that diverged would veto at random, and a blend only repeats its members."""
    best, loss = comparison.entries[0], comparison.metric.as_loss
    halfway = (loss(best.score) + loss(comparison.score(comparison.baseline))) / 2
    good = [entry for entry in comparison.entries if entry.whole and loss(entry.score) <= halfway]
    return ([entry for entry in good if not entry.run.combined] or good or [best])[:_MOST_JUDGES]


def _interval_axis(places: list[Place]) -> Axis:
    """The scale of the ranking's interval bars. A few diverged runs go off its end, so that the rest stay legible."""
    ends = np.array([(each.difference.low, each.difference.high) for each in places if each.difference]).reshape(-1, 2)
    ends = ends[~np.isnan(ends).any(1)]
    reach = 3 * np.median(np.abs(ends).max(1)) if len(ends) else 0
    return Axis.around("", np.append(ends.clip(-reach, reach), 0), 0, 200)


def _resampling(comparison: Comparison) -> str:
    units = comparison.bootstrap.units
    if not comparison.group:
        return f"Intervals are from {RESAMPLES:,} paired resamples of the rows."
    caution = " With so few groups they are rough, and too narrow." if units < FEW_GROUPS else ""
    return (
        f'Intervals are from {RESAMPLES:,} paired resamples of the {units:,} groups in "{comparison.group}".{caution}'
    )


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"


def _show_ranking(comparison: Comparison, places: list[Place]) -> None:
    like = places[0].entry.score
    lines = []
    for place in places:
        entry, gap = place.entry, place.difference
        value, low, high = (number(each, "+", like) for each in (gap.value, gap.low, gap.high)) if gap else ("",) * 3
        interval = f"{low} to {high}" if gap and not np.isnan(gap.low) else ""
        lines.append(
            [place.rank, str(entry.run), number(entry.score, like=like), value, interval, "; ".join(entry.notes)]
        )
    baseline = number(comparison.score(comparison.baseline), like=like)
    lines.append(["", comparison.reference.task.baseline_name, baseline, "", "", ""])
    header = ["", "run", comparison.metric.name, "from best", "95% interval", "notes"]
    used = [column for column in range(len(header)) if any(line[column] for line in lines)]
    show_table([header[column] for column in used], ([line[column] for column in used] for line in lines))
    if len(places) > 1:
        say(_resampling(comparison))
    if not np.isnan((own := comparison.best.score).low):
        ends = " to ".join(number(each, like=like) for each in (own.low, own.high))
        say(f"The score of {places[0].entry.run} has a 95% interval from {ends}.")
    for _, reason in comparison.left_out:
        say(f"Left out: {reason}")
