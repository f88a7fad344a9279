"""`finetune refit`: a finished run's settings as those of one model on all rows, or of a student that it teaches."""

from dataclasses import replace
from typing import Any

import numpy as np

from finetune.commands import find_command
from finetune.config.data import TASK_DEFAULTS, CrossValidation, Data, listed
from finetune.config.parse import parse, to_dict
from finetune.config.probes import Backbones, ProbeConfig
from finetune.config.refitting import RefitConfig
from finetune.config.rules import check_rules
from finetune.config.training import Infer, Loss, Model, Pseudo, TrainConfig
from finetune.console import say
from finetune.errors import UserError
from finetune.runs.dependents import needed_runs
from finetune.runs.files import SUMMARY, backbone_fingerprint, fold_of, read_json
from finetune.runs.identity import flatten, pin_files
from finetune.runs.inheritance import Predecessor
from finetune.runs.run import Run
from finetune.tables.copies import fingerprint
from finetune.tables.sources import source_name
from finetune.training.teachers import load_pool
from finetune.training.train import train

# How a run turns its columns into a model's input. A blend does not keep these.
_WORDING = ("text", "template", "cut_order", "cut", "replace", "swap", "swap_targets")


def refit(config: RefitConfig) -> Run | None:
    """A dry run returns None."""
    source = Run(str(config.run))
    if source.foreign:
        raise UserError(f"{source} holds another program's predictions, and no settings or model. Name another run.")
    if source.exported:
        raise UserError(f"{source} is an export, which has no rows to train on. Name the run that it was made from.")
    source.require_complete()
    data = _data(config, source)
    if config.distils:
        return train(_checked(_student(config, source, data), config))
    if source.combined:
        raise UserError(
            f"{source} is a {source.kind} of several models. Refit one of its members, or distil it into one model: "
            "add model=minilm pseudo.pool=new.csv."
        )
    if source.kind == "probe":
        return find_command("probe").function(_same_probe(config, source, data))
    return train(_checked(_same_training(config, source, data), config))


def _data(config: RefitConfig, source: Run) -> Data:
    new = config.data
    if new.join is None:
        source.require_second_tables()
    elif not source.data.join_on:
        raise UserError(f"data.join does nothing, because {source} was made without a second table. Remove it.")
    given = {name: value for name, value in vars(new).items() if value is not None}
    given |= {"train": Predecessor(source, new.train, taught=config.distils), "test": new.test}
    return replace(source.data, **given)


def _around_training(config: RefitConfig, source: Run) -> dict[str, Any]:
    names = ("checkpoint", "tracking", "fast", "dry_run", "out")
    seed = source.config.get("seed", 0) if config.seed is None else config.seed
    return {name: getattr(config, name) for name in names} | {"seed": seed, "cv": CrossValidation(folds=0)}


def _changed(config: RefitConfig) -> set[str]:
    usual = flatten(to_dict(RefitConfig()))
    return {key for key, value in flatten(to_dict(config)).items() if value != usual.get(key)}


def _checked(made: TrainConfig, config: RefitConfig) -> TrainConfig:
    """The rules of `finetune train`, for what the user has set. The new tables have had theirs."""
    check_rules(made, {key for key in _changed(config) if not key.startswith(("data.", "trust_code"))})
    return made


def _same_training(config: RefitConfig, source: Run, data: Data) -> TrainConfig:
    trained = source.origin
    old = parse(TrainConfig, trained.config)
    _require_trust(config.trust_code, trained, pooling=old.pooling._target_, loss=old.loss._target_)
    model = replace(
        old.model,
        backbone=_backbones(trained, config.model.backbone)[0],
        init_from=next((str(each.path) for each in trained.sources("start")), None),
        gradient_checkpointing=old.model.gradient_checkpointing or config.model.gradient_checkpointing,
    )
    machine = {name: getattr(config.train, name) for name in ("token_budget", "parallel", "card_gb")}
    steps = replace(old.train, **machine, epochs=_epochs(trained, old), evals_per_epoch=0, keep="last", patience=None)
    made = replace(
        old,
        **_around_training(config, source),
        data=data,
        model=model,
        train=steps,
        infer=parse(Infer, source.config["infer"]),
        pseudo=replace(old.pseudo, teachers=[str(each.path) for each in trained.sources("teachers")]),
        sweep=TrainConfig().sweep,
        trust_code=config.trust_code,
    )
    for key, found in pin_files(made)[1].items():
        if key != "model.backbone" and found != trained.manifest["made_from"][key]:
            raise UserError(f"The code of {key} has changed since {trained} was made. Restore it, or train again.")
    return _with_its_pool(made, config, trained)


def _with_its_pool(made: TrainConfig, config: RefitConfig, trained: Run) -> TrainConfig:
    """A run keeps only the fingerprint of its pool."""
    named = bool(listed(config.pseudo.pool))
    if not made.pseudo.teachers:
        if named:
            raise UserError("pseudo.pool needs model=, the student that is to learn from it, such as model=minilm.")
        return made
    made = replace(made, pseudo=replace(made.pseudo, pool=config.pseudo.pool)) if named else made
    fix = f"{trained} learned from a pool, and its refit needs the same one. Name it in pseudo.pool."
    try:
        found = fingerprint(load_pool(made.pseudo.pool, made.data))
    except UserError as error:
        raise UserError(f"{error} {fix}") from None
    if found != trained.manifest["made_from"]["pool rows"]:
        raise UserError(f"{source_name(made.pseudo.pool)} has other rows than the pool had. {fix}")
    return made


def _epochs(trained: Run, old: TrainConfig) -> int:
    """With no validation rows to stop by, the refit trains for as long as the folds' models did, on average."""
    if old.train.keep == "last" and old.train.patience is None:
        return old.train.epochs
    kept = []
    for folder in (trained.path / name for name in trained.model_names if fold_of(name) >= 0):
        summary, evaluations = read_json(folder / SUMMARY), read_json(folder / "curves.json")["validation"]
        before = old.pseudo.epochs if old.pseudo.stage == "first" and summary.get("pool_rows") else 0
        kept += [each["epoch"] - before for each in evaluations if each["step"] == summary["kept_step"]]
    epochs = max(1, int(np.mean(kept) + 0.5))
    say(f"The folds kept their weights from epoch {np.mean(kept):.2f} on average, so train.epochs is {epochs}.")
    return epochs


def _same_probe(config: RefitConfig, source: Run, data: Data) -> ProbeConfig:
    own = ("run", "data.", "model.backbone", "seed", "fast", "out")
    if idle := sorted(key for key in _changed(config) if not key.startswith(own)):
        raise UserError(f"{idle[0]} does nothing here: {source} is a probe, which is fitted in one go. Remove it.")
    old = parse(ProbeConfig, source.config)
    return replace(
        old,
        data=data,
        # A head's penalty is chosen on blocks of rows that keep each group whole.
        cv=CrossValidation(folds=0, group=old.cv.group),
        model=Backbones([source.at_revision(each) for each in _backbones(source, config.model.backbone)]),
        seed=old.seed if config.seed is None else config.seed,
        fast=config.fast,
        out=config.out,
    )


def _backbones(trained: Run, moved: str | None) -> list[str]:
    """The run's backbones, checked to be unchanged. `moved` is the new place of one of them."""
    names = listed(trained.config["model"]["backbone"])
    expected = (
        trained.base_fingerprints if trained.kind == "probe" else [trained.manifest["made_from"]["model.backbone"]]
    )
    if moved:
        if (found := backbone_fingerprint(moved)) not in expected:
            raise UserError(
                f"{trained} was made on another backbone than {moved}. To distil it into that one, add pseudo.pool, a "
                "table of texts to label."
            )
        names[expected.index(found)] = moved
    for name, each in zip(names, expected, strict=True):
        if backbone_fingerprint(name) != each:
            raise UserError(
                f"{trained} was made on the backbone {name}, which has changed or is no longer there. Restore it, or "
                "name its new place in model.backbone."
            )
    return names


def _require_trust(trust_code: bool, run: Run, **targets: str) -> None:
    shipped = {"pooling": "finetune.model.pooling", "loss": "finetune.model.losses"}
    for section, target in targets.items():
        if target.rpartition(".")[0] != shipped[section] and not trust_code:
            raise UserError(
                f'The {section} of {run} is "{target}", which is not part of finetune, and a refit runs its code. '
                "If you trust that code, add trust_code=true."
            )


def _student(config: RefitConfig, source: Run, data: Data) -> TrainConfig:
    """The teacher says what is read and predicted. How to train is the student's own, as in `finetune train`."""
    source.require_weights()
    behind = [each for each in needed_runs(source) if each.traits.parts and not each.combined]
    alike = [each for each in behind if set(each.data.text_columns) == set(data.text_columns)]
    if source.combined and alike:
        data = replace(data, **{name: getattr(alike[0].data, name) for name in _WORDING})
    return TrainConfig(
        **_around_training(config, source),
        data=data,
        model=Model(**vars(config.model)),
        pooling=config.pooling,
        loss=_student_loss(config, source, behind),
        adapter=config.adapter,
        train=config.train,
        pseudo=Pseudo(**vars(config.pseudo), teachers=[str(source.path)]),
        task=source.task.name,  # type: ignore[arg-type]
        metric=source.metric,  # type: ignore[arg-type]
        trust_code=config.trust_code,
    )


def _student_loss(config: RefitConfig, source: Run, behind: list[Run]) -> Loss:
    """The loss decides the range of the outputs, as bce does, so by default it is the teacher's."""
    own = Loss(**vars(config.loss))
    if own._target_:
        return own
    if trained := [each for each in behind if each.kind == "train" and each.task == source.task]:
        theirs = parse(Loss, trained[0].config["loss"])
        _require_trust(config.trust_code, trained[0], loss=theirs._target_)
    else:
        theirs = parse(Loss, TASK_DEFAULTS.get(source.task.name, {}).get("loss", {}))
    weights = theirs.weights if own.weights is None else own.weights
    return replace(own, _target_=theirs._target_, weights=weights, options=theirs.options | own.options)
