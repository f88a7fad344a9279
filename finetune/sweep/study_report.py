"""What a search has shown: its history as a plot, and how much each setting mattered."""

import warnings
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import optuna

from finetune.console import say, show_table
from finetune.metrics import higher_is_better
from finetune.runs.files import atomic_file, write_json
from finetune.runs.places import shown
from finetune.sweep.records import Record

FEWEST_FOR_IMPORTANCES = 3


def report_study(study: optuna.Study, records: Sequence[Record], folder: Path) -> None:
    """`records` are in the order of the trials."""
    if not any(record.ranked for record in records):
        return
    _plot_history(records, folder / "history.png")
    say(f"\nThe search's history is in {shown(folder / 'history.png')}.")
    if importances := _importances(study):
        write_json(folder / "importances.json", importances)
        show_table(["setting", "fANOVA importance"], importances.items())
    else:
        say(f"Importances need {FEWEST_FOR_IMPORTANCES} finished trials with different settings and scores.")


def _importances(study: optuna.Study) -> dict[str, float]:
    finished = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    if len({trial.value for trial in finished}) < FEWEST_FOR_IMPORTANCES:
        return {}
    evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
    with warnings.catch_warnings(action="ignore"):
        found = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {key: float(share) for key, share in found.items()}


def _plot_history(records: Sequence[Record], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def scored(status: str) -> tuple[list[int], list[float]]:
        found = {n: each.score for n, each in enumerate(records, 1) if each.status == status and each.score is not None}
        return list(found), list(found.values())

    metric = next(record.metric for record in records if record.ranked)
    numbers, scores = scored("done")
    best = list(accumulate(scores, max if higher_is_better(metric) else min))
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.step([*numbers, len(records)], [*best, best[-1]], where="post", color="tab:orange", label="best so far")
    axes.scatter(numbers, scores, color="tab:blue", label="finished", zorder=3)
    if (pruned := scored("pruned"))[0]:
        axes.scatter(*pruned, facecolors="none", edgecolors="gray", label="pruned (first folds only)")
    if failed := [number for number, record in enumerate(records, 1) if record.status == "failed"]:
        along_the_foot = axes.get_xaxis_transform()
        axes.plot(failed, [0.02] * len(failed), "x", color="tab:red", label="failed", transform=along_the_foot)
    axes.set(xlabel="trial", ylabel=f"CV {metric}", title="Search history")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    with atomic_file(path) as temporary:
        figure.savefig(temporary, dpi=120)
