"""`finetune blend`: a weighted mean of runs, whose score counts the choice of weights and of method."""

from time import perf_counter

import numpy as np

from finetune import metrics
from finetune.config.ensemble import BlendConfig
from finetune.console import say, show_table
from finetune.ensemble.finish import finish, nested_predictions, score_of
from finetune.ensemble.members import Members, gather_members
from finetune.ensemble.methods import Blender, Fit, Method
from finetune.ensemble.splits import Splits
from finetune.errors import UserError
from finetune.predict.combiner import Combiner
from finetune.runs.places import FINAL
from finetune.runs.run import Run

_STEPS_SHOWN = 15


def blend(config: BlendConfig) -> Run:
    started = perf_counter()
    members = gather_members(config.runs, config.out, config.metric)
    if config.per_target and len(members.targets) == 1:
        raise UserError("per_target=true does nothing with a single target. Remove it.")
    blender = Blender(members.metric, members.predictions, members.truth, Splits.of(members))
    asked = None if config.method == "auto" else Method(config.method, config.negative, config.per_target)
    fits = _fit_models(blender, asked)
    compared = {
        str(method): score_of(members, nested_predictions(members, _combiners(_fit_models(blender, method))))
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
        show_table(["method", f"nested {members.metric}"], compared.items())
        say(f"Using method={fits[FINAL].method}: the simplest within one standard error of the best.")
    elif asked.name != "best":
        say(f"Taking the best single run would score {compared['best']:,.4f} nested.")
    if asked and asked.negative:
        say("Negative weights can work out a held-out fold's mean, so even the nested score may be too good.")


def _show_climbs(members: Members, fit: Fit, climbed: str) -> None:
    if fit.method.name not in ("equal", "climb"):
        return
    sign = -1 if metrics.higher_is_better(climbed) else 1
    for place, steps in enumerate(fit.climbs):
        say(f"Order of choice for {members.targets[place]}:" if fit.method.per_target else "Order of choice:")
        rows = [(number, members.runs[s.member], s.share, sign * s.loss) for number, s in enumerate(steps, 1)]
        show_table(["step", "run", "share", f"in-sample {climbed}"], rows[:_STEPS_SHOWN])
        if len(rows) > _STEPS_SHOWN:
            say(f"{len(rows) - _STEPS_SHOWN:,} more steps reach {rows[-1][-1]:,.4f}.")


def _show_weights(members: Members, fit: Fit) -> None:
    names = members.targets if fit.method.per_target else ["weight"]
    used = sorted(np.flatnonzero(fit.weights.any(1)), key=lambda index: -fit.weights[index].mean())
    rows = [
        (members.runs[index], score_of(members, members.predictions[index]), *fit.weights[index, : len(names)].tolist())
        for index in used
    ]
    show_table(["run", f"{members.metric} alone", *names], rows)
    if unused := len(members.runs) - len(used):
        say(f"Runs with no weight: {unused:,}.")
