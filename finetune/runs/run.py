"""A run folder, opened for reading. Nothing in it is executed."""

import glob
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from finetune.commands import RUN_KINDS
from finetune.config.data import Data
from finetune.errors import UserError, user_path
from finetune.metrics import Thresholds
from finetune.runs.files import (
    CHECKPOINTS,
    FINAL,
    RECORDS,
    backbone_fingerprint,
    digest,
    file_fingerprint,
    fold_of,
    is_run,
    lock,
    read_json,
    reading,
    shown,
    why_not_a_run,
    with_keys,
    write_json,
    write_text,
)
from finetune.runs.formats import FORMAT, read_config, read_manifest
from finetune.runs.oof import foreign_columns, read_oof, read_submission
from finetune.tasks import Task

UNROUNDED = "submission-unrounded.csv"

_DROPPED = "weights-dropped.txt"
_STATE = ("cv", "complete", "selected_on_validation")

T = TypeVar("T")


class Run:
    """Any kind of run in `RUN_KINDS`: ours, an export of one, or `foreign` for another program's oof.csv."""

    def __init__(self, path: "str | os.PathLike[str]") -> None:
        self.path = user_path(path).absolute()
        self._cache: dict[str, tuple[tuple[int, ...], Any]] = {}
        self.records = self.path / RECORDS if is_run(self.path / RECORDS) else self.path
        if not is_run(self.records):
            raise UserError(why_not_a_run(self.path, os.fspath(path)))
        self.manifest: dict[str, Any] = {"format": FORMAT, "kind": "foreign", "models": [], "sources": {}}
        if (self.records / "run.json").exists():
            self.manifest = read_manifest(self.records)
        self.kind: str = self.manifest["kind"]
        if self.kind not in RUN_KINDS:
            raise UserError(f'{self} is a "{self.kind}" run, which this version of finetune does not know. Upgrade it.')
        self.traits = RUN_KINDS[self.kind]
        self.foreign, self.combined = self.traits.predictor_path is None, self.traits.through == "members"

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return shown(self.path)

    def __repr__(self) -> str:
        return f"<{self.kind} run {self}>"

    @property
    def identity(self) -> str:
        return self.manifest.get("identity") or self.fingerprint

    @property
    def exported(self) -> bool:
        return "exported" in self.manifest

    @property
    def in_standard_format(self) -> bool:
        return self.records != self.path

    @cached_property
    def config(self) -> dict[str, Any]:
        """Every resolved setting. `data`, `cv` and `metric` are there in every kind of run."""
        if self.foreign:
            id_column, targets = foreign_columns(self.path / "oof.csv")
            return {"data": {"id": id_column, "targets": targets}, "cv": {}, "metric": "mcrmse"}
        config = read_config(self.records, self.manifest)
        if self.exported and self.manifest["exported"].get("code"):  # Its own copy of the user's pooling file.
            config["pooling"]["_target_"] = str(self.path / config["pooling"]["_target_"])
        return config

    @cached_property
    def data(self) -> Data:
        from finetune.config.parse import parse

        return Data(**self.config["data"]) if self.foreign else parse(Data, self.config["data"])

    @cached_property
    def task(self) -> Task:
        """Where none is stored, it follows from the labels. An export has none, and scores nothing by them."""
        if "task" in self.manifest:
            return Task.restore(self.manifest["task"])
        return Task(self.data.targets) if self.exported else Task.of(self.rows, self.data)

    def score_oof(self, oof: pd.DataFrame) -> dict[str, Any]:
        task = self.task
        return task.summarise(self.metric, task.labels(oof), task.predictions(oof), oof["fold"].to_numpy())

    @property
    def metric(self) -> str:
        return self.config["metric"]

    @property
    def group(self) -> str | None:
        """The column whose groups its folds kept whole, or those of the run that it is a refit of."""
        return self.config["cv"].get("group") or (None if self.foreign else self.metrics.get("inherited_group"))

    @property
    def metrics(self) -> dict[str, Any]:
        if not self.foreign:
            return with_keys(read_json(file := self.records / "metrics.json"), _STATE, file)
        scores = self.score_oof(self.require_oof())
        facts = {"test": None, "complete": self.complete, "selected_on_validation": False}
        return {"kind": "foreign", "metric": self.metric, **scores, **facts}

    @property
    def complete(self) -> bool:
        if not self.foreign:
            return (self.records / "metrics.json").exists() and self.metrics["complete"]
        oof = self.require_oof()
        missing = np.isnan(self.task.predictions(oof)) & ~np.isnan(self.task.labels(oof))
        return not missing[oof["fold"].to_numpy() >= 0].any()

    @property
    def selected_on_validation(self) -> bool:
        return not self.foreign and self.metrics["selected_on_validation"]

    @property
    def oof(self) -> pd.DataFrame | None:
        """The id column, `fold`, each target and `pred_<target>`. None for a run with no folds, and for an export."""
        return self._load("oof.csv", lambda path: read_oof(path, self.data, self._layout))

    @property
    def submission(self) -> pd.DataFrame | None:
        return self._load("submission.csv", lambda path: read_submission(path, self.data, self._layout))

    @property
    def unrounded_submission(self) -> pd.DataFrame | None:
        """The test rows' predictions as a blend needs them, where submission.csv holds grades."""
        if not self._layout.gives_grades:
            return self.submission
        return self._load(UNROUNDED, lambda path: read_submission(path, self.data, self.task))

    @property
    def _layout(self) -> Task:
        """Enough of the task to read the tables by, even where it follows from them."""
        return self.task if "task" in self.manifest else Task(self.data.targets)

    def thresholds(self) -> list[Thresholds]:
        """Where this run's predictions become grades."""
        if found := self.metrics.get("thresholds") or self.task.plain_thresholds:
            return found
        raise UserError(f"{self} has no thresholds for grades. Make it with task=grades, or with folds and metric=qwk.")

    @property
    def rows(self) -> pd.DataFrame:
        """The columns that the run used, and `fold`. A foreign run has no texts."""
        if self.foreign:
            return self.require_oof()[[self.data.id_column, *self.data.targets, "fold"]]
        if (rows := self._load("rows.parquet", pd.read_parquet)) is None:
            raise UserError(self._lacks("rows.parquet"))
        return rows

    @property
    def test_rows(self) -> pd.DataFrame | None:
        if self.foreign:
            return None if self.submission is None else self.submission[[self.data.id_column]]
        return self._load("test.parquet", pd.read_parquet)

    @property
    def fingerprint(self) -> str:
        """Changes when the run's predictions do. Moving it, exporting it or dropping its weights changes nothing."""
        if self.exported:
            return self.manifest["exported"]["fingerprint"]
        names = ["oof.csv", "submission.csv"]
        if not (self.path / "oof.csv").exists():
            names += [f"{model}/head.safetensors" for model in self.model_names]
        return digest([self.manifest.get("identity"), *(self._fingerprint_of(name) for name in names)])

    @property
    def model_names(self) -> list[str]:
        """The models that the run has once it is complete: `fold-0`, ..., `full-0`, ..."""
        return self.manifest["models"]

    @property
    def has_folds(self) -> bool:
        return any(fold_of(name) >= 0 for name in self.model_names)

    @property
    def predicting_models(self) -> list[str]:
        """The models whose mean predicts new text."""
        prefix = {"auto": "", "folds": "fold-", "full": "full-"}[self.config["cv"].get("predict_with", "auto")]
        return [name for name in self.model_names if name.startswith(prefix)]

    def checkpoint(self, model_name: str) -> Path:
        return self.path / CHECKPOINTS / f"{model_name}.safetensors"

    @property
    def origin(self) -> "Run":
        """The run whose models this one uses: itself, or the one that a rescore scores again."""
        return self.source("source").origin if self.traits.through == "source" else self

    def sources(self, role: str) -> "list[Run]":
        """The runs that this one is built on as "members", "teachers", "start" or "source"."""
        return [self.source(role, index) for index in range(len(self.manifest["sources"].get(role, [])))]

    def source(self, role: str, index: int = 0) -> "Run":
        record = self.manifest["sources"][role][index]
        if record["path"] is None:
            raise UserError(self._lacks("runs but those that its predictions need"))
        path = (self.path.resolve() / record["path"]).resolve()
        if not is_run(path):
            raise UserError(
                f"{self} is built on {shown(path)}, which is not there. Put it back at {record['path']} from "
                f"{self}. To move a run with all that it needs, use `finetune export`."
            )
        if (source := Run(path)).fingerprint != record["fingerprint"]:
            raise UserError(f"{source} has changed since {self} was built on it. Restore it, or make {self} again.")
        return source

    def needs(self, model_name: str = FINAL) -> list[tuple[str, int]]:
        """The (role, index) of each source that a model predicts through: no teacher, and no member without weight."""
        if self.combined:
            return [("members", index) for index in read_json(self.path / model_name / "model.json")["members"]]
        return [(self.traits.through, 0)] if self.traits.through else []

    def fitted_keys(self, model_name: str) -> np.ndarray:
        """`text_keys` of the rows that a model and its ancestors were fitted on."""
        if self.traits.through == "source":
            return self.source("source").fitted_keys(model_name)
        if self.foreign:
            raise UserError(f"{self} comes from another program, so what it was fitted on is not known.")
        if self.exported:
            raise UserError(self._lacks("record of its training rows"))
        if not self.combined:
            return read_fitted(self.path / model_name)
        from finetune.tables.copies import text_keys

        rows, fold = self.rows, fold_of(model_name)
        if fold >= 0:
            rows = rows[(rows["fold"] != fold) & (rows["fold"] >= 0)]
        keys = []
        for role, index in self.needs(model_name):
            member = self.source(role, index)
            keys += [member.fitted_keys(name) for name in ([model_name] if fold >= 0 else member.predicting_models)]
        return np.unique(np.concatenate([*keys, text_keys(rows, self.data)]))

    def require_complete(self) -> None:
        if self.complete:
            return
        if self.foreign:
            raise UserError(f"{self} is incomplete: its oof.csv has rows with no prediction. Fill them in.")
        missing = ", ".join(name for name in self.model_names if not (self.path / name).exists())
        detail = f" (it lacks {missing})" if missing and self.traits.parts else ""
        raise UserError(f"{self} is incomplete{detail}. Run its command again, without cv.only, to finish it.")

    def require_oof(self) -> pd.DataFrame:
        if (oof := self.oof) is not None:
            return oof
        self.require_complete()
        if not self.exported and (name := self.metrics.get("inherited_from")):
            raise UserError(
                f"{self} is a refit, with no out-of-fold predictions of its own. Use {name}, which it was made from."
            )
        if not self.exported and not self.has_folds:
            raise UserError(f"{self} has no folds, so no out-of-fold predictions. Make it with cv.folds of 2 or more.")
        raise UserError(self._lacks("oof.csv"))

    def require_weights(self) -> None:
        """Refuse, with the reason, a run that cannot predict new text."""
        if self.foreign:
            raise UserError(f"{self} holds another program's predictions and no model, so it cannot predict new text.")
        if self.weights_dropped:
            raise UserError(
                f"{self} cannot predict: its weights were dropped to save space (sweep.keep_best). It still blends "
                "and reports. To predict, train its settings again into another `out`."
            )
        self.require_complete()

    @property
    def weights_dropped(self) -> bool:
        return (self.path / _DROPPED).exists()

    def bases(self) -> list[str]:
        """The backbones that the run needs and holds no copy of, which must be as they were. An export has copies."""
        if self.exported:
            return [str(self.path / base) for base in self.manifest["exported"]["bases"]]
        names = self.traits.bases(self.config)
        for name, expected in zip(names, self.base_fingerprints, strict=False):
            if backbone_fingerprint(name) != expected:
                raise UserError(
                    f"{self} was made on the backbone {name}, which has changed or is no longer there. Restore it, "
                    "or run the same command again with its new place in model.backbone."
                )
        return [self.at_revision(name) for name in names]

    def at_revision(self, backbone: str) -> str:
        """A Hub model as `name@commit`, with the commit that the run was made on."""
        commit = self.manifest.get("revisions", {}).get(backbone)
        return f"{backbone}@{commit}" if commit else backbone

    def require_second_tables(self) -> None:
        for path, expected in self.manifest.get("second_tables", {}).items():
            if Path(path).is_file() and file_fingerprint(Path(path)) != expected:
                raise UserError(
                    f"{path}, the second table of {self}, has changed since the run was made. Restore it or, to use "
                    f"it as it is now, name it: join={path}."
                )

    @property
    def base_fingerprints(self) -> list[str]:
        return self.manifest["made_from"].get("model.backbone", "").split()

    def drop_weights(self) -> None:
        """Free the space of the backbones and adapters. Predictions, curves and the fingerprint stay."""
        # The note comes first, so that a kill cannot leave half a model that looks whole.
        write_text(
            self.path / _DROPPED, "This run's weights were dropped. It blends and reports, but cannot predict.\n"
        )
        for model in self.model_names:
            for part in ("backbone", "adapter", "tokenizer"):
                shutil.rmtree(self.path / model / part, ignore_errors=True)

    def lock(self, name: str, *, wait: bool = False) -> AbstractContextManager[None]:
        """A context in which only this process works on `name`. The system releases it if the process dies."""
        return lock(self.path, name, wait=wait)

    def _load(self, name: str, reader: Callable[[Path], pd.DataFrame]) -> pd.DataFrame | None:
        frame = self._cached(name, name, reader)
        return None if frame is None else frame.copy(deep=False)

    def _fingerprint_of(self, name: str) -> str | None:
        return self._cached(f"fingerprint of {name}", name, file_fingerprint)

    def _cached(self, key: str, name: str, reader: Callable[[Path], T]) -> T | None:
        """What `reader` makes of a file, read again only when the file has changed. None if there is no file."""
        path = self.path / name
        if not path.exists():
            return None
        status = path.stat()
        version = (status.st_ino, status.st_mtime_ns, status.st_size)
        if key not in self._cache or self._cache[key][0] != version:
            with reading(path):
                self._cache[key] = version, reader(path)
        return self._cache[key][1]

    def _lacks(self, what: str) -> str:
        if self.exported:
            return f"{self} is an export, which only predicts and has no {what}. Use the run that it was made from."
        return f"{self} has no {what}. Run its command again to restore it."


def find_runs(patterns: "Iterable[str | os.PathLike[str]]") -> list[Run]:
    """The runs that paths and globs name, in order and once each. A glob skips what is not a run."""
    found: dict[Path, Run] = {}
    for pattern in [os.fspath(each) for each in patterns]:
        # A folder's own name may hold brackets, so it is tried as it stands first.
        paths = [user_path(pattern)]
        if not paths[0].exists() and "," in pattern and is_run(user_path(pattern.partition(",")[0])):
            raise UserError(f'There is no run at "{pattern}". To name several, put them in brackets: [{pattern}].')
        if not paths[0].exists() and glob.has_magic(pattern):
            matches = sorted(glob.glob(str(paths[0]), recursive=True))  # noqa: PTH207 (Path.glob takes no absolute path)
            if not (paths := [Path(each) for each in matches if is_run(Path(each))]):
                raise UserError(f'No run matches "{pattern}". A run is a folder that holds run.json or oof.csv.')
        for path in paths:
            found.setdefault(path.resolve(), Run(path))
    return list(found.values())


def write_fitted(folder: Path, keys: np.ndarray) -> None:
    """keys: `text_keys` of every row whose label shaped the model in `folder`, directly or through another model."""
    # One string of 16 hex digits a key, since JSON readers round large integers.
    write_json(folder / "fitted.json", {"text_keys": np.unique(keys).astype(">u8").tobytes().hex()})


def read_fitted(folder: Path) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(read_json(folder / "fitted.json")["text_keys"]), ">u8").astype(np.uint64)
