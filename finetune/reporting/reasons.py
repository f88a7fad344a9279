"""`finetune explain`: each sentence's effect on the score, as a table or as a page with the texts shaded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from finetune.config.data import listed
from finetune.config.outputs import ExplainConfig
from finetune.console import Progress, say
from finetune.errors import UserError, user_path
from finetune.inference.output_file import OutputFile
from finetune.inference.overlap import overlap
from finetune.inference.predictor import input_settings
from finetune.inference.sentences import Effects, Explainer
from finetune.inference.shards import find_inputs
from finetune.inference.stages import Stages
from finetune.launcher import is_main_process
from finetune.metrics import graded
from finetune.reporting.rendering import file_names, number, write_page
from finetune.runs.run import Run
from finetune.tables.writers import writer_for

MOST_ROWS_ON_A_PAGE = 1000
_MOST_OUTPUTS_ON_A_PAGE = 12
_LONE = "A text of one {} is only compared with an empty text. To see what counts in it, add unit=word."


@dataclass(frozen=True)
class Sentence:
    # The white space before it.
    gap: str
    text: str
    # For each output on the page: its effect as text, and its shade from -1 to 1.
    effects: list[str]
    shades: list[float]


@dataclass(frozen=True)
class Explained:
    id: str
    facts: str
    scores: list[str]
    columns: dict[str, list[Sentence]]


def explain(config: ExplainConfig) -> Path:
    assert config.run is not None and config.output is not None
    run, output = Run(config.run), user_path(config.output)
    run.require_weights()
    if not is_main_process():
        return output
    sources = [each.source for each in find_inputs(config.input, output)]
    if not config.is_page:
        OutputFile(output).check([*sources, *listed(input_settings(run, join=config.join).join)])
    stages = Stages(run, config.predicting(keep=config.keep))
    explainer = Explainer(stages.scoring, config.only, config.unit)
    rows, sentences = _count(explainer, stages, sources, config)
    lone = _LONE.format(config.unit) if config.unit != "word" and sentences < 1.5 * rows else ""
    done = Progress("Explaining", rows + sentences)

    def score(pending: Callable[[], Effects]) -> Effects:
        done.advance(len((effects := pending()).chunk) + len(effects.values))
        return effects

    def write(parts: Iterator[Effects]) -> None:
        if config.is_page:
            content = _page_parts(run, list(parts)) | {"table": file_names(sources), "lone": lone}
            return write_page(output, "reasons.html", content)
        with OutputFile(output).replacing({}) as temporary:
            writer_for(temporary)((each.frame() for each in parts), temporary)

    parts = (part for chunk in stages.read(sources, whole=True) for part in explainer.split(chunk, stages.characters))
    with done:
        overlap(parts, explainer.prepare, score, write)
    say(f"Wrote the effects of {sentences:,} {config.unit}s in {rows:,} rows to {output}.")
    if lone:
        say(lone)
    return output


def _count(explainer: Explainer, stages: Stages, sources: list[Any], config: ExplainConfig) -> tuple[int, int]:
    """The rows and their sentences. This pass finds input that is past a limit before the models have worked."""
    rows = sentences = 0
    for chunk in stages.read(sources, whole=True):
        if config.is_page and rows + len(chunk) > MOST_ROWS_ON_A_PAGE:
            raise UserError(
                f"A page shows up to {MOST_ROWS_ON_A_PAGE:,} rows, and the input has more. Pick the rows to look at, "
                "or write a table of any length: output=reasons.csv."
            )
        rows, sentences = rows + len(chunk), sentences + int(explainer.counts(chunk).sum())
    return rows, sentences


def _page_parts(run: Run, parts: list[Effects]) -> dict[str, Any]:
    scores, values = (np.concatenate([getattr(each, name) for each in parts]) for name in ("scores", "values"))
    names = parts[0].outputs if parts[0].outputs != run.task.outputs else run.task.names
    # Of many classes, those that are predicted most.
    order = np.argsort(-scores.sum(0), kind="stable") if run.task.gives_chances else np.arange(len(names))
    shown = np.sort(order[:_MOST_OUTPUTS_ON_A_PAGE])
    # One scale serves the whole page, so that texts compare. A few great effects do not pale all the rest.
    sizes = np.nan_to_num(abs(values[:, shown]))
    darkest = np.quantile(sizes, 0.98, axis=0, method="higher") if len(sizes) else np.zeros(len(shown))
    darkest = np.where(darkest > 0, darkest, np.where(sizes.any(0), sizes.max(0, initial=0), 1))
    return {
        "run": run,
        "unit": parts[0].unit,
        "outputs": [names[each] for each in shown],
        "hidden": len(names) - len(shown),
        "darkest": [number(each, like=each, fewer=1) for each in darkest],
        "of_chances": run.task.gives_chances and parts[0].outputs == run.task.outputs,
        "rows": [row for each in parts for row in _explained(run, each, shown, darkest)],
    }


def _explained(run: Run, effects: Effects, shown: np.ndarray, darkest: np.ndarray) -> Iterator[Explained]:
    chunk, values = effects.chunk, effects.values[:, shown]
    grades = graded(effects.scores, run.thresholds())[:, shown] if run.task.gives_grades else None
    edges = effects.sentences[:, 0].searchsorted(np.arange(len(chunk) + 1))
    for row in range(len(chunk)):
        texts, last = [chunk.rows[name].iloc[row] for name in effects.columns], [-1] * len(effects.columns)
        columns: list[list[Sentence]] = [[] for _ in texts]
        for place in range(edges[row], edges[row + 1]):
            _, column, start, end = effects.sentences[place].tolist()
            gap, last[column] = texts[column][last[column] : start] if last[column] >= 0 else "", end
            shown_values = [
                number(value, "+", like, fewer=1) for value, like in zip(values[place], darkest, strict=True)
            ]
            shades = np.nan_to_num(values[place] / darkest).clip(-1, 1).round(2).tolist()
            columns[column].append(Sentence(gap, texts[column][start:end], shown_values, shades))
        scores = [
            number(value, like=like, fewer=1) for value, like in zip(effects.scores[row, shown], darkest, strict=True)
        ]
        if grades is not None:
            scores = [f"{score}, grade {grade:g}" for score, grade in zip(scores, grades[row], strict=True)]
        own_id, *kept = ((name, cells[row]) for name, cells in chunk.copied.items())
        facts = " · ".join(f"{name}: {cell}" for name, cell in kept)
        yield Explained(str(own_id[1]), facts, scores, dict(zip(effects.columns.values(), columns, strict=True)))
