"""A search with Optuna, and its report. The study is one SQLite file, which only the first process opens."""

import statistics
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import optuna
from optuna.study import StudyDirection
from optuna.trial import TrialState

from finetune.config.parse import limits, parse
from finetune.config.training import TrainConfig
from finetune.console import say, show_table
from finetune.errors import UserError
from finetune.metrics import METRICS
from finetune.runs.files import Busy, atomic_file, digest, lock, shown, write_json, writing
from finetune.runs.identity import differences
from finetune.runtime.processes import on_main
from finetune.sweep.ledger import Record
from finetune.sweep.space import Choices, Point, Trial
from finetune.sweep.trials import Launch, Sweep

# So many failures in a row point at the machine, and must not use up the remaining trials.
FAILURES_IN_A_ROW = 5

FEWEST_FOR_IMPORTANCES = 3


@dataclass
class Sampler:
    kind: Literal["tpe", "cmaes", "random"] = "tpe"
    seed: int = field(default=0, metadata=limits(0))
    # Trials that are drawn at random before the sampler's model takes over.
    n_startup_trials: int = field(default=5, metadata=limits(0))
    multivariate: bool = False


@dataclass
class Search:
    sampler: Sampler = field(default_factory=Sampler)
    n_trials: int = field(default=20, metadata=limits(1))
    # Trials that are handed to the launcher at once.
    n_jobs: int = field(default=1, metadata=limits(1))
    prune: bool = True


def search(settings: Search, sweep: Sweep, launch: Launch, corners: Sequence[Trial] = ()) -> list[Record]:
    """Run trials until the study has `n_trials` that ended, starting with any that were interrupted.

    `corners` stand for the trials to come, whose values are not drawn yet.
    """
    with ExitStack() as held:
        opened: list[_Study] = []  # It stays empty in every process but the first.
        on_main(lambda: opened.append(_Study(settings, sweep, held)))
        on_main(lambda: sweep.expect(islice(cycle(corners), opened[0].remaining)))
        failures: list[Record] = []
        while batch := on_main(lambda: opened[0].ask()):
            results = launch(list(batch.values()))
            on_main(lambda: opened[0].tell(list(batch), results))  # noqa: B023 (called at once)
            failures = [*failures, *results] if all(each.status == "failed" for each in results) else []
            if len(failures) >= FAILURES_IN_A_ROW:
                raise UserError(
                    f"{len(failures)} trials in a row failed, so the search has stopped. The same command carries "
                    f"on. The last one said: {failures[-1].error}"
                )
        return on_main(lambda: opened[0].finish())


def read_search(given: Any, sweep: Sweep, trials: Sequence[Trial]) -> Search:
    """The sweeper's own settings, checked against the space. `trials` are its corners."""
    try:
        settings = parse(Search, given)
    except UserError as error:
        raise UserError(f"In hydra.sweeper: {error}") from None
    if not sweep.space:
        raise UserError("There is nothing to search. Give a range, such as 'train.lr=tag(log,interval(1e-5,1e-4))'.")
    configs = [trial.config for trial in trials if trial.config is not None]
    if "metric" in sweep.space or len({getattr(config, "metric", None) for config in configs}) > 1:
        raise UserError("A search follows one metric. Give `metric` one plain value, such as metric=mae.")
    if any(hasattr(config, "cv") and config.cv.folds == 0 for config in configs):
        raise UserError("A search follows the CV score, and cv.folds=0 gives none. Use folds.")
    if settings.sampler.kind == "cmaes" and all(isinstance(each, Choices) for each in sweep.space.values()):
        raise UserError("CMA-ES samples numbers only. Give an interval() or a range(), or use the tpe sampler.")
    # Trials with other folds are not comparable fold by fold.
    same_folds = not any(key.startswith("cv.") for key in sweep.space)
    sweep.prune = settings.prune and isinstance(configs[0], TrainConfig) and same_folds
    return settings


class _Study:
    def __init__(self, settings: Search, sweep: Sweep, held: ExitStack) -> None:
        self.settings, self.sweep = settings, sweep
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        path = sweep.folder / "study.db"
        with writing(path):
            sweep.folder.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(lock(sweep.folder, "search", wait=False))
        except Busy:
            raise UserError(
                f"Another search is running in {shown(sweep.folder)}. Wait, or choose another `out`."
            ) from None
        self.storage = optuna.storages.RDBStorage(f"sqlite:///{quote(str(path))}")
        held.callback(self.storage.engine.dispose)
        direction = (
            StudyDirection.MAXIMIZE if METRICS[sweep.subject["metric"]].higher_is_better else StudyDirection.MINIMIZE
        )
        self.study = optuna.create_study(
            storage=self.storage, study_name="finetune", direction=direction, load_if_exists=True
        )
        self._refuse_another_subject()

    def _refuse_another_subject(self) -> None:
        """Scores from other data or other fixed settings would mislead the sampler."""
        now = self.sweep.subject
        before = self.study.user_attrs.get("subject", now)
        if lines := differences(before, now):
            raise UserError(
                f"{shown(self.sweep.folder)} holds another search:\n{lines}Nothing was changed. Choose another `out`."
            )
        self.study.set_user_attr("subject", now)

    @property
    def remaining(self) -> int:
        return max(0, self.settings.n_trials - sum(each.state.is_finished() for each in self.study.trials))

    def ask(self) -> dict[int, Point]:
        """The next trials, by number."""
        trials = self.study.get_trials(deepcopy=False)
        numbers = [each.number for each in trials if each.state == TrialState.RUNNING][: self.settings.n_jobs]
        batch = {number: self._suggest(number) for number in numbers}
        for _ in range(min(self.settings.n_jobs - len(batch), self.settings.n_trials - len(trials))):
            number = self.study.ask().number
            batch[number] = self._suggest(number)
        if batch:
            say(f"\nSearch: trial {', '.join(str(number + 1) for number in batch)} of {self.settings.n_trials}.")
        return batch

    def _trial(self, number: int) -> optuna.Trial:
        study_id = self.storage.get_study_id_from_name(self.study.study_name)
        return optuna.Trial(self.study, self.storage.get_trial_id_from_study_id_trial_number(study_id, number))

    def _suggest(self, number: int) -> Point:
        """A trial that already has values, because it was interrupted, gets the same ones again."""
        self.study.sampler = _sampler(self.settings.sampler, number)
        trial = self._trial(number)
        point = {}
        for key, each in self.sweep.space.items():
            if isinstance(each, Choices):
                point[key] = trial.suggest_categorical(key, sorted(each.values))
            elif each.whole:
                bounds = int(each.low), int(each.high)
                point[key] = each.typed(trial.suggest_int(key, *bounds, step=int(each.step or 1), log=each.log))
            else:
                point[key] = each.typed(trial.suggest_float(key, each.low, each.high, step=each.step, log=each.log))
        return point

    def tell(self, numbers: Sequence[int], results: Sequence[Record]) -> None:
        for number, record in zip(numbers, results, strict=True):
            trial = self._trial(number)
            trial.set_user_attr("record", asdict(record))
            scores = [score for score in record.folds if score is not None]
            if record.ranked:
                self.study.tell(trial, record.score)
            elif record.status == "pruned" and scores:
                if not self.study.trials[number].intermediate_values:
                    trial.report(statistics.fmean(scores), len(scores))
                self.study.tell(trial, state=TrialState.PRUNED)
            else:
                self.study.tell(trial, state=TrialState.FAIL)

    def finish(self) -> list[Record]:
        records = [Record(**each.user_attrs["record"]) for each in self.study.trials if each.state.is_finished()]
        report_study(self.study, records, self.sweep.folder)
        return records


def _sampler(settings: Sampler, number: int) -> optuna.samplers.BaseSampler:
    """Seeded by the trial, so that a resumed search goes on as it would have, not from its first points."""
    seed = int(digest([settings.seed, number]), 16) % 2**32
    startup: dict[str, Any] = {"seed": seed, "n_startup_trials": settings.n_startup_trials}
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        if settings.kind == "tpe":
            return optuna.samplers.TPESampler(multivariate=settings.multivariate, **startup)
        if settings.kind == "cmaes":
            return optuna.samplers.CmaEsSampler(consider_pruned_trials=True, warn_independent_sampling=False, **startup)
    return optuna.samplers.RandomSampler(seed)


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
    finished = study.get_trials(states=[TrialState.COMPLETE])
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
    best = list(accumulate(scores, max if METRICS[metric].higher_is_better else min))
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
