"""Every setting acts or is refused: the rules across keys that need neither the data nor the backbone.

`given` holds the dotted keys that the user set. A shipped recipe's value may lie idle; the user's may not.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from os import PathLike
from typing import Any

from finetune.config.data import CrossValidation, Data, listed
from finetune.config.training import TrainConfig
from finetune.errors import UserError

# A key or section, whether it is idle, and why, as it follows "<key> does nothing".
Idle = Iterable[tuple[str, bool, str]]
# Whether the settings cannot work, and what to say.
Conflicts = Iterable[tuple[bool, str]]

_SELF_DESCRIBING = (".parquet", ".pq", ".jsonl", ".ndjson", ".json")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|zip)$")
_WORKBOOK = re.compile(r"\.xls[xm](#|$)")

FOLD_IS_TAKEN = 'A run keeps its folds in a column "fold". Rename yours, or use it as cv.column only.'


class IdleSetting(UserError):
    """A value that would do nothing here. Other trials of a sweep may still use it."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def check_rules(config: Any, given: set[str], *, sweeping: bool = False) -> None:
    """Check any command's settings. Rules of its own are in its `conflicts` and `idle` methods."""
    if isinstance(data := getattr(config, "data", None), Data):
        refuse_conflicts(_data_conflicts(data, config.task))
        refuse_conflicts(_task_conflicts(config))
        refuse_idle(_idle_for_task(config), given)
        check_roles(data)
        refuse_conflicts(_fold_conflicts(config.cv))
        refuse_idle(_idle_data(data), given)
        refuse_idle(_idle_folds(config.cv), given)
        pool = config.pseudo.pool if isinstance(config, TrainConfig) else None
        refuse_idle(idle_file_settings("data.", [data.train, data.test, pool], [data.join]), given)
    if isinstance(config, TrainConfig):
        refuse_conflicts(_training_conflicts(config))
        refuse_idle(_idle_model(config), given)
        refuse_idle(_idle_training(config), given)
        refuse_idle(_idle_around_training(config, sweeping), given)
        # A value that one trial cannot use may act in the others.
        vars(config)["given"] = frozenset(() if sweeping else given)
    if hasattr(config, "conflicts"):
        refuse_conflicts(config.conflicts())
    if hasattr(config, "idle"):
        refuse_idle(config.idle(), given)


def idle_file_settings(prefix: str, tables: list[Any], others: list[Any]) -> Idle:
    """`encoding` and `quoting` act on CSV files only, and `columns` on workbooks too, though not on `others`."""

    def files(sources: list[Any]) -> list[str]:
        paths = [str(each).lower() for source in sources for each in listed(source) if isinstance(each, str | PathLike)]
        return [
            path
            for path in paths
            if (not path.startswith("hf://") or path.startswith("hf://datasets/"))
            and not _COMPRESSED.sub("", path).endswith(_SELF_DESCRIBING)
        ]

    encoded = [path for path in files([*tables, *others]) if not _WORKBOOK.search(path)]
    for name in ("encoding", "quoting"):
        yield f"{prefix}{name}", not encoded, "here: it applies to CSV and TSV files, and none is read. Remove it."
    yield f"{prefix}columns", not files(tables), "here: these tables name their own columns. Remove it."


def missing(config: Any, command: str, **examples: str) -> Conflicts:
    for key, example in examples.items():
        yield getattr(config, key) is None, f"{command} needs {key}, such as {key}={example}."


def refuse_conflicts(conflicts: Conflicts) -> None:
    for found, message in conflicts:
        if found:
            raise UserError(message)


def refuse_idle(rules: Idle, given: Collection[str]) -> None:
    for prefix, idle, reason in rules:
        keys = sorted(key for key in given if f"{key}.".startswith(f"{prefix}."))
        if idle and keys:
            raise IdleSetting(f"{keys[0]} does nothing {reason}", keys[0])


def _data_conflicts(data: Data, task: str) -> Conflicts:
    yield not listed(data.train), "data.train is not set. Name the file of texts and scores: data.train=train.csv"
    yield not (data.text or data.template), "data.text is not set. Name the column of texts: data.text=full_text"
    yield (
        not data.targets and task != "comparisons",
        "data.targets is not set. Name the columns to predict: 'data.targets=[cohesion,syntax]'",
    )


def _fold_conflicts(cv: CrossValidation) -> Conflicts:
    imported = bool(cv.column or cv.from_run)
    none = cv.folds == 0 and not imported
    yield bool(cv.column and cv.from_run), "cv.column and cv.from_run both import folds. Keep one of them."
    yield cv.folds == 0 and imported, "cv.folds=0 trains with no folds, so it cannot import them. Remove one setting."
    yield none and cv.predict_with == "folds", "cv.predict_with=folds has no models with cv.folds=0. Remove it."
    yield (
        cv.predict_with == "full" and not none and cv.full_fits == 0,
        "cv.predict_with=full needs a model that is trained on all rows. Add cv.full_fits=1.",
    )
    if cv.only is not None:
        yield none, "cv.only has no folds to choose from with cv.folds=0. Remove it."
        yield not cv.only, "cv.only is empty, so nothing would be trained. List folds, as in 'cv.only=[0,1]'."
        for fold in cv.only:
            yield fold < 0, f"cv.only has {fold}. Folds are numbered from 0."
            yield not imported and fold >= cv.folds, f"cv.only has {fold}, but the folds are 0 to {cv.folds - 1}."


def _training_conflicts(config: TrainConfig) -> Conflicts:
    train, adapter, pseudo = config.train, config.adapter, config.pseudo
    weights = {"qlora": "4-bit", "fp8": "8-bit"}.get(adapter.kind, "frozen")
    yield (
        config.model.reinit_layers > 0 and adapter.kind != "none",
        f"model.reinit_layers={config.model.reinit_layers} cannot work with adapter={adapter.kind}: the layers' own "
        f"weights are {weights}, so they would stay random. Set model.reinit_layers=0, or adapter=none.",
    )
    yield adapter.modules == [], "adapter.modules is empty. List linear layers, or remove it to adapt them all."
    for setting, used, undo in (
        ("train.keep=best", train.keep == "best", "train.keep=last"),
        ("train.patience", train.patience is not None, "train.patience=null"),
    ):
        yield (
            used and config.cv.folds == 0,
            f"{setting} needs validation rows, and cv.folds=0 leaves none. Set {undo}, or use folds.",
        )
        yield (
            used and train.evals_per_epoch == 0,
            f"{setting} needs evaluations during training. Set train.evals_per_epoch to 1 or more, or {undo}.",
        )
    yield (
        config.task == "comparisons" and config.loss.arcface.share > 0,
        "loss.arcface needs a class for each text, and task=comparisons has none. Remove it.",
    )
    yield (
        config.loss._target_.endswith(".losses.Pearson") and train.batch_size < 4,
        "loss=pearson correlates the texts of one step. Set train.batch_size to 4 or more.",
    )
    pool = bool(listed(pseudo.pool))
    yield pool and not pseudo.teachers, "pseudo.pool needs pseudo.teachers, the runs that label it."
    yield bool(pseudo.teachers) and not pool, "pseudo.teachers needs pseudo.pool, the unlabelled texts to label."


def _idle_data(data: Data) -> Idle:
    yield (
        "data.text",
        bool(data.template and data.text),
        "beside data.template, which names the text columns itself. Remove it, or clear the other: 'data.template={}'.",
    )
    yield "data.join_on", data.join is None and bool(data.join_on), "without data.join, the table to join. Set both."
    yield (
        "data.cut_order",
        bool(data.cut_order) and len(data.template or data.text) == 1,
        "where the input has one part. Remove it.",
    )


def _idle_folds(cv: CrossValidation) -> Idle:
    imported = "cv.column" if cv.column else "cv.from_run" if cv.from_run else None
    for key in ("cv.folds", "cv.seed"):
        yield key, imported is not None, f"when {imported} imports the folds. Remove one of them."
    yield "cv.seed", cv.folds == 0, "with cv.folds=0, which makes no folds. Remove it; `seed` seeds the training."
    yield "cv.group", cv.folds == 0 and bool(cv.group), "with cv.folds=0, which makes no folds. Remove it."


def _idle_model(config: TrainConfig) -> Idle:
    model, adapter, arcface = config.model, config.adapter, config.loss.arcface
    for name in ("rank", "alpha", "dropout", "modules"):
        yield f"adapter.{name}", adapter.kind == "none", "without an adapter. Add adapter=lora, or remove it."
    yield "model.freeze_embeddings", adapter.kind != "none", "with an adapter, which freezes them anyway. Remove it."
    yield (
        "model.freeze_embeddings",
        model.freeze_layers > 0,
        "with model.freeze_layers, which freezes the embeddings anyway. Remove it.",
    )
    layers = config.pooling.layers
    yield "pooling.mix", layers != "all" and len(layers) == 1, "with one layer. List several in pooling.layers."
    yield (
        "loss.weights",
        config.loss.weights is not None and len(config.data.targets) <= 1 and config.task != "classes",
        "with one target. Remove it; data.weight weights rows.",
    )
    for name in ("column", "classes", "scale", "margin", "smoothing"):
        yield f"loss.arcface.{name}", arcface.share == 0, "while loss.arcface.share is 0. Set a share, such as 0.3."
    yield "loss.arcface.classes", bool(arcface.column), "when loss.arcface.column gives the classes. Remove one."


def _idle_training(config: TrainConfig) -> Idle:
    train, pseudo = config.train, config.pseudo
    yield "train.power", train.schedule != "polynomial", "without train.schedule=polynomial. Add that, or remove it."
    yield "train.schedule", train.warmup == 1, "with train.warmup=1, which leaves no steps to decay over. Lower it."
    yield (
        "train.evals_per_epoch",
        train.evals_per_epoch > 0 and config.cv.folds == 0,
        "with cv.folds=0, which leaves no rows to evaluate on. Remove it.",
    )
    evaluations = train.evals_per_epoch * train.epochs
    more = "Raise train.evals_per_epoch, or remove it."
    yield "train.keep", train.keep == "best" and evaluations == 1, f"with one evaluation to choose from. {more}"
    yield (
        "train.patience",
        train.patience is not None and train.patience >= evaluations - 1,
        f"here: training ends after {evaluations} evaluations, before it could stop early. {more}",
    )
    for name in ("bound", "from_epoch"):
        yield f"train.awp.{name}", train.awp.rate == 0, "while train.awp.rate is 0. Set a rate, such as 1e-5."
    yield (
        "train.awp",
        train.awp.rate > 0 and train.awp.from_epoch > train.epochs,
        f"here: perturbation starts in epoch {train.awp.from_epoch}, and train.epochs is {train.epochs}. "
        "Lower train.awp.from_epoch, or train for longer.",
    )
    for name in ("stage", "weight", "epochs"):
        yield f"pseudo.{name}", not pseudo.teachers, "without pseudo.pool and pseudo.teachers. Add them, or remove it."
    yield (
        "pseudo.weight",
        pseudo.stage == "first",
        "with pseudo.stage=first, which trains on the pool alone. Remove it.",
    )
    yield "pseudo.epochs", pseudo.stage == "mixed", "without pseudo.stage=first. Add that, or remove it."


def _idle_around_training(config: TrainConfig, sweeping: bool) -> Idle:
    for name in ("project", "entity", "mode"):
        yield f"tracking.{name}", config.tracking.kind == "none", "without tracking=wandb. Add that, or remove it."
    yield "train.card_gb", not config.dry_run and bool(config.train.card_gb), "without dry_run=true. Add that."
    yield "sweep.keep_best", not sweeping and bool(config.sweep.keep_best), "without -m. Run a sweep, or remove it."
    yield (
        "trust_code",
        config.trust_code and not config.pseudo.teachers,
        "here: it is for pseudo.teachers. A class that you name yourself needs no trust_code.",
    )


def check_roles(data: Data, further: Sequence[str] = ()) -> None:
    """Refuse a column whose name or second role would give a wrong result. `further` are other columns read."""
    inputs = [*data.text_columns, *data.features]
    for key, names in {"text": data.text, "targets": data.targets, "features": data.features}.items():
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f'data.{key} names "{repeated[0]}" twice. List each column once.')
    if both := [name for name in data.targets if name in inputs]:
        raise UserError(f'"{both[0]}" is both a target and an input, so the model would see its label. Keep one.')
    if data.id in (*data.targets, *data.features, data.weight or ""):
        raise UserError(f'"{data.id}" is both the id and a number to learn from. Choose another data.id, or unset it.')
    if not data.id and data.id_column in (*inputs, *data.targets, *further):
        raise UserError('Without data.id, rows are numbered in a column "id". Rename your "id", or set data.id.')
    if "fold" in (data.id, data.weight, *inputs, *data.targets):
        raise UserError(FOLD_IS_TAKEN)
    for target in data.targets:
        if f"pred_{target}" in (data.id, *data.targets):
            raise UserError(f'oof.csv keeps the predictions of "{target}" in a column "pred_{target}". Rename yours.')
    if data.join is not None and not data.join_on:
        raise UserError("data.join needs data.join_on, the column that the two tables share.")


def _task_conflicts(config: Any) -> Conflicts:
    data, compares = config.data, config.task == "comparisons"
    if compares:
        yield len(data.text) != 2, "task=comparisons needs two text columns: 'data.text=[first,second]'."
        yield bool(data.template), "task=comparisons takes no data.template. Name a shared column in data.context."
        yield len(data.targets) > 1, "task=comparisons takes one target: the share who preferred the first text."
        yield bool(data.features), "task=comparisons scores each text alone, so a pair's data.features cannot act."
        yield data.context in data.text, "data.context is one of the two texts. Name a third column, or remove it."
    yield (
        bool(data.swap) and not (len(data.swap) == len(set(data.swap) & set(data.text_columns)) == 2),
        f"data.swap takes two of the input's text columns, which are {data.text_columns}.",
    )
    yield (
        bool(data.swap_targets) and not len(data.swap_targets) == len(set(data.swap_targets)) == 2,
        "data.swap_targets takes the two targets or classes that trade places, such as [a_wins,b_wins].",
    )
    for name in data.categories:
        yield name not in data.features, f'data.categories names "{name}", which is not one of data.features. Add it.'


def _idle_for_task(config: Any) -> Idle:
    data, task = config.data, config.task
    yield "data.context", task != "comparisons", "without task=comparisons. Add the column to data.text."
    yield "data.swap", task == "comparisons", "with task=comparisons, where the order never matters. Remove it."
    yield "data.swap_targets", not data.swap, "without data.swap, the two text columns. Set both."
    yield (
        "data.classes",
        task != "classes" or len(data.targets) != 1,
        "unless task=classes reads one column of names. Remove it.",
    )
    yield (
        "cv.stratify",
        bool(config.cv.column or config.cv.from_run or config.cv.folds == 0),
        "here: no folds are made. Remove it.",
    )
