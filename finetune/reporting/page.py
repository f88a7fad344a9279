"""`finetune report`: one HTML page, with no scripts and no other files, and the ranking in the terminal."""

from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from finetune.config.outputs import ReportConfig
from finetune.console import printable, say, show_table
from finetune.reporting import details, scores
from finetune.reporting.charts import Axis
from finetune.reporting.comparison import RESAMPLES, Comparison, compare
from finetune.reporting.scores import Place, number
from finetune.runs.files import write_text
from finetune.runs.run import find_runs

_FEW_GROUPS = 20


def report(config: ReportConfig) -> Path:
    comparison = compare(find_runs(config.runs), config.metric, config.group)
    places = scores.ranking(comparison)
    write_text(config.output, _render(comparison, places, config.worst))
    _show_ranking(comparison, places)
    say(f"The report is in {config.output}")
    return Path(config.output)


def _render(comparison: Comparison, places: list[Place], worst: int) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    parts: dict[str, Any] = {
        "comparison": comparison,
        "places": places,
        "baseline": comparison.score(comparison.baseline),
        "direction": "higher" if comparison.metric.higher_is_better else "lower",
        "axis": _interval_axis(places),
        "resampling": _resampling(comparison),
        "settings": details.differing_settings(comparison),
        "by_fold": scores.by_fold(comparison),
        "by_target": scores.by_target(comparison),
        "by_group": scores.by_group(comparison),
        "by_length": scores.by_length(comparison),
        "main_text": scores.main_text(comparison),
        "curves": details.training_curves(comparison),
        "scatters": details.predicted_against_true(comparison),
        "correlation": scores.error_correlation(comparison),
        "weights": details.blend_weights(comparison),
        "misses": details.worst_rows(comparison, worst),
    }
    return environment.get_template("page.html").render(parts, number=number, duration=_duration, clip=np.clip)


def _interval_axis(places: list[Place]) -> Axis:
    """The scale of the ranking's interval bars. A few diverged runs go off its end, so that the rest stay legible."""
    ends = np.array([(each.difference.low, each.difference.high) for each in places if each.difference]).reshape(-1, 2)
    ends = ends[~np.isnan(ends).any(1)]
    reach = 3 * np.median(np.abs(ends).max(1)) if len(ends) else 0
    return Axis.around("", np.append(ends.clip(-reach, reach), 0), 0, 200)


def _resampling(comparison: Comparison) -> str:
    units = int(comparison.units.max()) + 1
    if not comparison.group:
        return f"Intervals are from {RESAMPLES:,} paired resamples of the rows."
    caution = " With so few groups they are rough, and too narrow." if units < _FEW_GROUPS else ""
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
    lines.append(
        [
            "",
            comparison.reference.task.baseline_name,
            number(comparison.score(comparison.baseline), like=like),
            "",
            "",
            "",
        ]
    )
    header = ["", "run", comparison.metric.name, "from best", "95% interval", "notes"]
    used = [column for column in range(len(header)) if any(line[column] for line in lines)]
    show_table([header[column] for column in used], ([line[column] for column in used] for line in lines))
    if len(places) > 1:
        say(_resampling(comparison))
    for _, reason in comparison.left_out:
        say(f"Left out: {reason}")
