"""`finetune blend`: a weighted mean of runs, whose score counts the choice of weights and of method."""

from dataclasses import dataclass
from functools import cache, reduce
from time import perf_counter

import numpy as np

from finetune.config.ensemble import BlendConfig
from finetune.console import say, show_table
from finetune.ensemble.climb import (
    FROM_PRODUCTS,
    GramLosses,
    Losses,
    RowLosses,
    Step,
    climb,
    first_step,
    products,
    weights_of,
)
from finetune.ensemble.combiner import Combiner
from finetune.ensemble.finish import finish, nested_predictions
from finetune.ensemble.members import Blocks, Members, Splits, gather_members
from finetune.errors import UserError
from finetune.metrics import Metric, Thresholds
from finetune.runs.files import FINAL
from finetune.runs.run import Run

_STEPS_SHOWN = 15
_QUANTILES = 101


@dataclass(frozen=True)
class Method:
    name: str
    negative: bool = False
    per_target: bool = False

    def __str__(self) -> str:
        flags = {"negative=true": self.negative, "per_target=true": self.per_target}
        return " ".join([self.name, *(flag for flag, used in flags.items() if used)])


# Simplest first. Negative weights are never chosen by score, since a nested score cannot expose their leak: a
# member's prediction falls as its held-out fold's mean rises, in every fold alike, and a negative weight reads that.
LADDER = (Method("best"), Method("mean"), Method("equal"), Method("climb"), Method("climb", per_target=True))


@dataclass
class Fit:
    method: Method
    weights: np.ndarray  # [members, targets]
    climbs: list[list[Step]]  # One for all targets, or one for each.


class Blender:
    """Fits any method on any blocks of rows, once each."""

    def __init__(
        self, metric: Metric, predictions: np.ndarray, truth: np.ndarray, splits: Splits, by_target: bool = True
    ) -> None:
        """predictions: [members, rows, targets]. truth: [rows, targets]."""
        self.metric, self.climbed = metric, metric.smooth
        self.predictions, self.truth, self.splits = predictions, truth, splits
        self.ladder = [method for method in LADDER if (by_target and truth.shape[1] > 1) or not method.per_target]
        self.fit, self._held_out_loss = cache(self._fit), cache(self._score)
        if self.climbed.terms in FROM_PRODUCTS:
            centre = np.ma.masked_invalid(truth).mean(0).filled(0)
            blocks = [splits.rows((block,)) for block in range(len(splits.fold_of))]
            self.sums = np.stack([products(predictions[:, rows], truth[rows], centre) for rows in blocks])

    def choose(self, blocks: Blocks) -> Method:
        """The simplest method whose cross-validated loss within `blocks` is within a standard error of the best's.

        The error is that of the paired differences between folds, so it grows where folds disagree.
        """
        splits = self.splits.inner(blocks)
        losses = np.array([[self._held_out_loss(method, *split) for split in splits] for method in self.ladder])
        losses = losses[:, np.isfinite(losses).all(0)]
        if losses.shape[1] < 2:
            return self.ladder[0]
        behind = losses - losses[losses.mean(1).argmin()]
        error = behind.std(1, ddof=1) / np.sqrt(behind.shape[1])
        close_enough = behind.mean(1) <= error + 1e-12 * np.abs(losses).min()
        return self.ladder[int(close_enough.argmax())]

    def blend(self, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """weights: [members, targets]. Returns [rows, targets]."""
        parts = (weights[member] * self.predictions[member, rows] for member in np.flatnonzero(weights.any(1)))
        return reduce(np.add, parts)

    def _fit(self, method: Method, blocks: Blocks) -> Fit:
        members, _, targets = self.predictions.shape
        if method.name == "mean":
            return Fit(method, np.full((members, targets), 1 / members), [])
        groups = [slice(target, target + 1) for target in range(targets)] if method.per_target else [slice(None)]
        weights, climbs = np.empty((members, targets)), []
        for group in groups:
            if method.name == "best":
                steps = [first_step(self._singles(blocks, group))]
            else:
                steps = climb(self._losses(blocks, group), negative=method.negative, equal=method.name == "equal")
            weights[:, group] = weights_of(steps, members)[:, None]
            climbs.append(steps)
        return Fit(method, weights, climbs)

    def _losses(self, blocks: Blocks, targets: slice) -> Losses:
        if self.climbed.terms in FROM_PRODUCTS:
            return GramLosses(self.climbed, self.sums[list(blocks), targets].sum(0))
        rows = self.splits.rows(blocks)
        return RowLosses(self.metric, self.predictions[:, rows, targets], self.truth[rows, targets])

    def _singles(self, blocks: Blocks, targets: slice) -> np.ndarray:
        if self.metric == self.climbed:
            return self._losses(blocks, targets).singles()
        rows = self.splits.rows(blocks)
        truth, members = self.truth[rows, targets], self.predictions[:, rows, targets]
        return np.array([self._loss(truth, each, self.metric.fit(truth, each)) for each in members])

    def _score(self, method: Method, fitted: Blocks, held: Blocks) -> float:
        weights, rows, thresholds = self.fit(method, fitted).weights, self.splits.rows(held), None
        if self.metric.scores == "grades":
            seen = self.splits.rows(fitted)
            thresholds = self.metric.fit(self.truth[seen], self.blend(weights, seen))
        return self._loss(self.truth[rows], self.blend(weights, rows), thresholds)

    def _loss(self, truth: np.ndarray, blend: np.ndarray, thresholds: list[Thresholds] | None) -> float:
        return self.metric.as_loss(self.metric.score(truth, blend, thresholds))


def blend(config: BlendConfig) -> Run:
    started = perf_counter()
    members = gather_members(config.runs, config.out, config.metric)
    if config.per_target and len(members.targets) == 1:
        raise UserError("per_target=true does nothing with a single target. Remove it.")
    chances = members.task.gives_chances
    for setting, used in (
        ("negative=true", config.negative),
        ("per_target=true", config.per_target),
        ("method=rank", config.method == "rank"),
    ):
        if chances and used:
            raise UserError(
                f"With {setting}, a blend of task={members.task.name} would give no probabilities. Remove it."
            )
    if config.method == "rank":
        return _blend_ranks(config, members, started)
    blender = Blender(members.metric, members.predictions, members.truth, Splits.of(members), by_target=not chances)
    asked = None if config.method == "auto" else Method(config.method, config.negative, config.per_target)
    fits = _fit_models(blender, asked)
    compared = {
        str(method): members.score(nested_predictions(members, _combiners(_fit_models(blender, method))))
        for method in (blender.ladder if asked is None else blender.ladder[:1])
    }
    final = fits[FINAL]
    _show_choice(members, compared, fits, asked)
    _show_climbs(members, final, blender.climbed)
    weights = {
        str(run): dict(zip(members.targets, row.tolist(), strict=True))
        for run, row in zip(members.runs, final.weights, strict=True)
    }
    _show_weights(members, final)
    return finish(
        config, members, _combiners(fits), started=started, method=str(final.method), methods=compared, weights=weights
    )


def _blend_ranks(config: BlendConfig, members: Members, started: float) -> Run:
    """The mean of the members' ranks, each among its own out-of-fold predictions, so that no text's rank depends on
    the texts beside it."""
    splits = Splits.of(members)
    count, _, targets = members.predictions.shape
    models = {}
    for name, blocks in splits.models():
        quantiles = np.nanquantile(members.predictions[:, splits.rows(blocks)], np.linspace(0, 1, _QUANTILES), axis=1)
        weights = np.full((count, targets), 1 / count)
        models[name] = Combiner(list(range(count)), weights, np.zeros(targets), quantiles=quantiles.T.tolist())
    shares = {str(run): dict.fromkeys(members.targets, 1 / count) for run in members.runs}
    return finish(config, members, models, started=started, method="rank", weights=shares)


def _fit_models(blender: Blender, method: Method | None) -> dict[str, Fit]:
    """With no method given, each fold's is chosen without that fold, so that the choice cannot flatter the score."""
    return {name: blender.fit(method or blender.choose(blocks), blocks) for name, blocks in blender.splits.models()}


def _combiners(fits: dict[str, Fit]) -> dict[str, Combiner]:
    return {
        name: Combiner(list(range(len(fit.weights))), fit.weights, np.zeros(fit.weights.shape[1])).pruned()
        for name, fit in fits.items()
    }


def _show_choice(members: Members, compared: dict[str, float], fits: dict[str, Fit], asked: Method | None) -> None:
    runs = "1 run" if len(members.runs) == 1 else f"{len(members.runs):,} runs"
    say(f"Blending {runs} on {(members.folds >= 0).sum():,} rows in {len(fits) - 1} folds.")
    if asked is None:
        show_table(["method", f"nested {members.metric.name}"], compared.items())
        say(f"Using method={fits[FINAL].method}: the simplest within one standard error of the best.")
    elif asked.name != "best":
        say(f"Taking the best single run would score {compared['best']:,.4f} nested.")
    if asked and asked.negative:
        say("Negative weights can work out a held-out fold's mean, so even the nested score may be too good.")


def _show_climbs(members: Members, fit: Fit, climbed: Metric) -> None:
    if fit.method.name not in ("equal", "climb"):
        return
    sign = -1 if climbed.higher_is_better else 1
    for place, steps in enumerate(fit.climbs):
        say(f"Order of choice for {members.targets[place]}:" if fit.method.per_target else "Order of choice:")
        rows = [
            (number, members.runs[step.member], step.share, sign * step.loss) for number, step in enumerate(steps, 1)
        ]
        show_table(["step", "run", "share", f"in-sample {climbed.name}"], rows[:_STEPS_SHOWN])
        if len(rows) > _STEPS_SHOWN:
            say(f"{len(rows) - _STEPS_SHOWN:,} more steps reach {rows[-1][-1]:,.4f}.")


def _show_weights(members: Members, fit: Fit) -> None:
    names = members.targets if fit.method.per_target else ["weight"]
    used = sorted(np.flatnonzero(fit.weights.any(1)), key=lambda index: -fit.weights[index].mean())
    rows = [
        (members.runs[index], members.score(members.predictions[index]), *fit.weights[index, : len(names)].tolist())
        for index in used
    ]
    show_table(["run", f"{members.metric.name} alone", *names], rows)
    if unused := len(members.runs) - len(used):
        say(f"Runs with no weight: {unused:,}.")
