"""`finetune evaluate`: a finished run or an export, scored on labelled rows that it was not trained on."""

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import listed
from finetune.config.outputs import EvaluateConfig
from finetune.console import say
from finetune.errors import user_path
from finetune.inference.output_file import OutputFile
from finetune.inference.shards import find_inputs
from finetune.inference.stages import Stages
from finetune.launcher import is_main_process
from finetune.metrics import Metric, Thresholds, graded
from finetune.reporting.audit import Audit
from finetune.reporting.bootstrap import estimate
from finetune.reporting.coverage import USUAL_LEVEL, Coverage
from finetune.reporting.holdout import Holdout
from finetune.reporting.mistakes import confusion
from finetune.reporting.rendering import Cell, Table, counted, figure, file_names, heading, number, write_page
from finetune.reporting.scored import Scored
from finetune.runs.files import write_json
from finetune.runs.run import Run
from finetune.tasks import Task
from finetune.trust.evidence import Evidence, NoEvidence

NOVEL = 0.95
_MOST_IDS_LISTED = 200


@dataclass(frozen=True, repr=False)
class Evaluation:
    metric: str
    # With its 95% interval. `cv` is the run's own cross-validated score, and `baseline` what needs no text.
    score: float
    low: float
    high: float
    cv: float | None
    baseline: float
    rows: int
    # The ids of the rows that were left out, because the run was trained on them or on copies.
    trained_on: list[str]
    # The share of rows whose novelty is 0.95 or more.
    novel: float | None
    # The run's metric, then the same for each target, then the related metrics.
    scores: pd.DataFrame
    slices: pd.DataFrame | None
    raters: pd.DataFrame | None
    coverage: pd.DataFrame | None
    confusion: dict[str, pd.DataFrame]
    # The scored rows: the id, the labels, and unrounded `pred_` columns as in oof.csv.
    predictions: pd.DataFrame

    def __repr__(self) -> str:
        score, low, high, cv = (number(each, like=self.score) for each in (self.score, self.low, self.high, self.cv))
        return f"<{self.metric} {score} ({low} to {high}) on {self.rows:,} rows; CV {cv}>"

    def figures(self) -> dict[str, Any]:
        """All but the predictions, as plain values."""
        found = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "predictions"}
        tables = {name: each.to_dict("records") for name, each in found.items() if isinstance(each, pd.DataFrame)}
        return found | tables | {"confusion": {name: each.to_dict("index") for name, each in self.confusion.items()}}


def evaluate(config: EvaluateConfig) -> Evaluation:
    assert config.run is not None
    run, sources = Run(config.run), [each.source for each in find_inputs(config.input)]
    run.require_weights()
    metric = run.task.metric(config.metric or run.metric)
    file = OutputFile(user_path(config.output)) if config.output and not config.is_page else None
    if file:
        file.check([*sources, *listed(config.data)])
    # A level that was asked for, and that the run cannot give, is refused here.
    stages = Stages(run, config.predicting(interval=config.interval))
    holdout = Holdout(config, stages.scoring, sources)
    holdout.leave_out_seen(stages.evidence)
    run.task.check(holdout.truth, metric.name)
    columns, cuts = holdout.checked_columns(), _thresholds(run, metric, stages.evidence)

    scored = _scored(run.task, metric, holdout, stages.predictions(holdout.chunk), cuts)
    audit = Audit.of(scored, _coverage(scored, stages.evidence, config.interval), config, columns)
    result = _result(run, audit, holdout.trained_on, _novel_share(scored, stages.evidence))
    scores, notes = _scores_table(result), [scored.resampling, *holdout.notes, *_remarks(run, result)]
    scores.show()
    baseline = number(result.baseline, like=result.score, fewer=1)
    say("\n".join([f"{run.task.baseline_name.capitalize()} scores {baseline}.", *notes]))
    audit.show()
    if file and is_main_process():
        with file.replacing({}) as temporary:
            write_json(temporary, result.figures())
    elif config.is_page:
        parts = {"run": run, "table": file_names(sources), "result": result, "scores": scores, "notes": notes}
        parts |= {"trained_on": result.trained_on[:_MOST_IDS_LISTED], **audit.page_parts(config.worst)}
        write_page(str(config.output), "evaluation.html", parts)
    if config.output:
        say(f"The evaluation is in {config.output}")
    return result


def _thresholds(run: Run, metric: Metric, evidence: Evidence) -> list[Thresholds] | None:
    """Where any grades are cut: as the run's own rows say, and never as the new labels would suggest."""
    if not (run.task.gives_grades or metric.scores == "grades"):
        return None
    if not (run.task.gives_grades or run.exported or "thresholds" in run.metrics):
        with suppress(NoEvidence):
            held_out = evidence.held_out()
            metric.check_labels(held_out.truth, run.task.targets)
            return metric.fit(held_out.truth, held_out.predictions)
    return run.thresholds()


def _scored(
    task: Task, metric: Metric, holdout: Holdout, predictions: np.ndarray, cuts: list[Thresholds] | None
) -> Scored:
    truth = holdout.truth
    decided = metric.seen(truth, predictions, cuts)
    scored = Scored(task, metric, holdout.data, holdout.chunk.rows, holdout.group, truth, predictions, decided)
    if cuts:
        scored.grades = graded(predictions, cuts)
        scored.thresholds = cuts if task.gives_grades else None
    return scored


def _coverage(scored: Scored, evidence: Evidence, level: float | None) -> Coverage | None:
    with suppress(NoEvidence):
        if level or evidence.intervals.supports(USUAL_LEVEL):
            return Coverage.on_new_rows(scored, evidence.intervals, level or USUAL_LEVEL)
    return None


def _novel_share(scored: Scored, evidence: Evidence) -> float | None:
    with suppress(NoEvidence):
        return float((evidence.novelty.percentiles(scored.rows) >= NOVEL).mean())
    return None


def _result(run: Run, audit: Audit, trained_on: list[str], novel: float | None) -> Evaluation:
    scored, task = audit.scored, run.task
    # The mean of these rows' own labels, since an export does not know those of training.
    guess = task.baseline(scored.metric, np.tile(scored.truth, (2, 1)), np.arange(2).repeat(len(scored.truth)))
    columns = {f"pred_{name}": values for name, values in task.columns(scored.predictions).items()}
    return Evaluation(
        metric=scored.metric.name,
        score=scored.score.value,
        low=scored.score.low,
        high=scored.score.high,
        cv=_cv(run, scored.metric, scored.truth),
        baseline=scored.metric.score_decided(scored.truth, guess[: len(scored.truth)]),
        rows=len(scored.truth),
        trained_on=trained_on,
        novel=novel,
        scores=pd.DataFrame(_scores(run, scored)),
        slices=audit.slices.frame if audit.slices else None,
        raters=audit.raters,
        coverage=audit.coverage.frame if audit.coverage else None,
        confusion=confusion(scored),
        predictions=scored.rows[[scored.data.id_column, *task.targets]].assign(**columns),
    )


def _cv(run: Run, metric: Metric, truth: np.ndarray) -> float | None:
    """Over the targets that `truth` has labels for."""
    record, labelled = run.metrics, np.array(run.task.outputs)[~np.isnan(truth).all(0)]
    if len(labelled) == truth.shape[1]:
        return record["cv"] if metric.name == run.metric else record.get("others", {}).get(metric.name)
    scores = [record["targets"].get(name) for name in labelled]
    is_their_mean = metric.name == run.metric and not (metric.pooled or metric.one_choice or None in scores)
    return float(np.mean(scores)) if is_their_mean else None


def _scores(run: Run, scored: Scored) -> list[dict[str, Any]]:
    task, metric, bootstrap, truth = run.task, scored.metric, scored.bootstrap, scored.truth
    whole = {"target": "", "rows": len(truth)}
    records = [{"metric": metric.name, **whole, **scored.score.named("score"), "cv": _cv(run, metric, truth)}]
    if len(task.outputs) > 1 and not task.gives_chances:
        each_alone = replace(metric, one_choice=False)
        scores = each_alone.by_column(bootstrap.sums(each_alone.row_terms(truth, scored.decided)))
        theirs = run.metrics.get("targets", {}) if metric.name == run.metric else {}
        for name, values, known in zip(task.outputs, scores.T, ~np.isnan(truth.T), strict=True):
            found = estimate(values, bootstrap.count(known)).named("score")
            records.append(
                {"metric": metric.name, "target": name, "rows": int(known.sum()), **found, "cv": theirs.get(name)}
            )
    for other in task.related_metrics(metric.name):
        # With one target, mcrmse is rmse.
        if len(task.outputs) == 1 and other.name == ("rmse" if metric.name == "mcrmse" else "mcrmse"):
            continue
        found = bootstrap.score(other, truth, scored.predictions).named("score")
        records.append({"metric": other.name, **whole, **found, "cv": _cv(run, other, truth)})
    return records


def _scores_table(result: Evaluation) -> Table:
    rows = []
    for place, record in enumerate(result.scores.to_dict("records")):
        name = f"{record['metric']} of {record['target']}" if record["target"] else record["metric"]
        score = figure(record, "score", like=record["score"], style="" if place else "best")
        cv = Cell(number(record["cv"], like=record["score"], fewer=1), "number")
        rows.append([Cell(name), counted(record["rows"]), score, cv])
    return Table(heading([""], ["rows", "score (95% interval)", "CV"]), rows)


def _remarks(run: Run, result: Evaluation) -> list[str]:
    lines = []
    if result.cv is None:
        lines.append("The run has no CV score to compare this one with.")
    elif run.metrics.get("inherited"):
        lines.append(f"The CV score is inherited from the folds of {run.metrics['inherited_from']}.")
    if result.novel is not None:
        lines.append(
            f"{result.novel:.1%} of the rows are unlike the training texts (novelty of {NOVEL} or more). For texts "
            f"from the same source, about {1 - NOVEL:.0%} are."
        )
    return lines
