"""From fitted combiners to a run folder. Blends and stacks share it."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import CrossValidation, Data
from finetune.config.ensemble import BlendConfig, StackConfig
from finetune.config.parse import to_dict
from finetune.console import say
from finetune.ensemble.combiner import Combiner
from finetune.ensemble.features import OwnInputs
from finetune.ensemble.members import Members, shared_inputs, submitted_rows, training_rows
from finetune.runs.dependents import note_needs
from finetune.runs.files import FINAL, atomic_folder, fold_of
from finetune.runs.identity import start_run
from finetune.runs.results import collect, show_results
from finetune.runs.run import Run


def nested_predictions(members: Members, models: Mapping[str, Combiner], own: OwnInputs | None = None) -> np.ndarray:
    """[rows, targets]: each fold as predicted by the model that was fitted on the other folds."""
    oof = np.full(members.truth.shape, np.nan)
    for name, combiner in models.items():
        if name != FINAL:
            rows = np.flatnonzero(members.folds == fold_of(name))
            oof[rows] = _apply(combiner, members, rows, own)
    return oof


def finish(
    config: BlendConfig | StackConfig,
    members: Members,
    models: Mapping[str, Combiner],
    own: OwnInputs | None = None,
    *,
    started: float,
    **facts: Any,
) -> Run:
    """Write the run, with `facts` in its metrics.json, and print its scores."""
    kind = "blend" if isinstance(config, BlendConfig) else "stack"
    final = models[FINAL]
    used = [members.runs[index] for index in final.members]
    data = shared_inputs(members, used, own.data if own else None)
    group = next(filter(None, (run.config["cv"].get("group") for run in (members.reference, *members.runs))), None)
    rows = training_rows(members, [*data.text_columns, *data.features, *filter(None, [group])], used)
    rows = rows.assign(**{name: own.rows[name] for name in own.rows.columns}) if own else rows
    test, submission = _predict_test(members, final, data, own)

    cv = CrossValidation(folds=len(models) - 1, group=group, full_fits=1, predict_with="full")
    inherited = {"data": to_dict(data), "cv": to_dict(cv), "metric": members.metric.name}
    run = start_run(
        kind, config, rows, test, name=kind, task=members.task, sources={"members": members.runs}, inherited=inherited
    )
    with run.lock("models", wait=True):
        for name, combiner in models.items():
            if not (run.path / name).exists():
                with atomic_folder(run.path / name) as folder:
                    combiner.save(folder)
    note_needs(run)

    fitted, scored = _apply(final, members, np.arange(len(members.truth)), own), members.folds >= 0
    in_sample = members.score(fitted)
    # New text meets the final weights, so its grades are cut where those weights' own predictions say.
    if cuts := members.task.thresholds(members.metric, members.truth[scored], fitted[scored]):
        facts["thresholds"] = cuts
    oof = nested_predictions(members, models, own)
    found = {name: {"validation": oof[members.folds == fold_of(name)]} for name in models if name != FINAL}
    found[FINAL] = {} if submission is None else {"test": submission}
    collect(run, found, in_sample=in_sample, seconds=perf_counter() - started, **facts)
    show_results(run)
    say(
        f"Nested CV: {members.score(oof):,.4f}, with each fold predicted from a fit on the other folds. "
        f"In-sample: {in_sample:,.4f}, scored on the rows that it was fitted on, and so too good."
    )
    if dropped := [each for each in used if each.weights_dropped]:
        say(f"This {kind} cannot predict new text: it needs {dropped[0]}, whose weights were dropped.")
    return run


def _apply(combiner: Combiner, members: Members, rows: np.ndarray, own: OwnInputs | None) -> np.ndarray:
    predictions = members.predictions[np.ix_(np.array(combiner.members, int), rows)]
    return combiner.apply(predictions, own.values[rows] if own else None, members.task)


def _predict_test(
    members: Members, final: Combiner, data: Data, own: OwnInputs | None
) -> tuple[pd.DataFrame | None, np.ndarray | None]:
    # A stack may give no member any weight. It still scores their test rows.
    runs = [members.runs[index] for index in final.members] or [members.reference]
    if lacking := [run for run in runs if run.submission is None]:
        if any((run.path / "submission.csv").exists() for run in members.runs):
            say(f"No submission.csv is written, because {lacking[0]} has none. Make that run with data.test.")
        return None, None
    rows, predictions = submitted_rows(members, runs, [*data.text_columns, *data.features])
    features = None
    if own:
        if (found := own.for_test(rows)) is None:
            return None, None
        rows, features = found
    return rows, final.apply(predictions[: len(final.members)], features, members.task)
