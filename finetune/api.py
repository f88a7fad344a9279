"""The commands as Python functions.

    run = finetune.train(train=frame, text="essay", targets=["grammar"], out="runs/a", overrides=["pooling=attention"])
    finetune.load("runs/a").predict(frame)

Every function takes `overrides`, the command line's `key=value` arguments, and `config_dir`, a folder of the caller's
own config groups. Any other keyword is a setting: a top-level key (`seed=1`), a key of `data` (`features=["age"]`),
a section (`cv={"folds": 3}`), a group's choice (`adapter="lora"`) or a dotted key (`**{"train.lr": 1e-5}`).
"""

from collections.abc import Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from finetune.commands import find_command
from finetune.config.data import Data
from finetune.config.parse import setting_types
from finetune.runtime.libraries import require_libraries

if TYPE_CHECKING:
    from finetune.config.training import Fast
    from finetune.inference.loaded import LoadedRun
    from finetune.reporting.evaluation import Evaluation

Location = str | PathLike[str]


def load(path: Location, trust_code: bool = False, *, fast: "Fast" = "auto") -> "LoadedRun":
    """Open a run or an export. `trust_code` lets it import a pooling class from outside this package."""
    require_libraries()
    from finetune.inference.loaded import LoadedRun

    return LoadedRun(path, trust_code=trust_code, fast=fast)


def compose(command: str, overrides: Sequence[str] = (), *, config_dir: Location | None = None, **values: Any) -> Any:
    """The checked, typed settings that `command` would run with. Hydra's global state is left alone."""
    from finetune.compose import arguments as settings

    found = find_command(command)
    top = setting_types(found.settings)
    # `train` is the table here. The section of that name is set through dotted keys.
    short = setting_types(Data).keys() - (top.keys() - {"train"}) if "data" in top else set()
    named = {f"data.{key}" if key in short else key: value for key, value in values.items()}
    arguments = [overrides] if isinstance(overrides, str) else overrides
    return settings.compose(found, arguments, named, [] if config_dir is None else [fspath(config_dir)])


def train(
    train: Any = None,
    text: str | Sequence[str] | None = None,
    targets: str | Sequence[str] | None = None,
    *,
    test: Any = None,
    id: str | None = None,
    out: Location | None = None,
    **settings: Any,
) -> "LoadedRun":
    """Fine-tune with cross-validation. `train` and `test` are paths, DataFrames or `datasets` data sets."""
    named = {"train": train, "text": text, "targets": targets, "test": test, "id": id, "out": out}
    # The caller has just named the pooling class, so the run that comes back may import it.
    return _make_run("train", named, settings, trusted=True)


def probe(
    train: Any = None,
    text: str | Sequence[str] | None = None,
    targets: str | Sequence[str] | None = None,
    *,
    test: Any = None,
    id: str | None = None,
    out: Location | None = None,
    **settings: Any,
) -> "LoadedRun":
    """Fit a head on frozen embeddings, with cross-validation."""
    named = {"train": train, "text": text, "targets": targets, "test": test, "id": id, "out": out}
    return _make_run("probe", named, settings)


def refit(
    run: Location | None = None, train: Any = None, *, test: Any = None, out: Location | None = None, **settings: Any
) -> "LoadedRun":
    """Train a run's settings once on all its rows and those of `train`. With `model` and a pool, distil the run."""
    return _make_run("refit", {"run": run, "train": train, "test": test, "out": out}, settings)


def rescore(
    run: Location | None = None, *, max_length: int | None = None, out: Location | None = None, **settings: Any
) -> "LoadedRun":
    """Score a finished run at another length, without training."""
    return _make_run("rescore", {"run": run, "infer.max_length": max_length, "out": out}, settings)


def blend(
    runs: Location | Sequence[Location] | None = None, *, out: Location | None = None, **settings: Any
) -> "LoadedRun":
    """Weight several runs' predictions. Entries of `runs` may be globs."""
    return _make_run("blend", {"runs": runs, "out": out}, settings)


def stack(
    runs: Location | Sequence[Location] | None = None, *, out: Location | None = None, **settings: Any
) -> "LoadedRun":
    """Fit a second model on several runs' predictions."""
    return _make_run("stack", {"runs": runs, "out": out}, settings)


def predict(run: Location | None = None, input: Any = None, *, output: Location | None = None, **settings: Any) -> Any:
    """Score `input` into the file or folder `output`, in constant memory. For a DataFrame, see `load`."""
    return _call("predict", {"run": run, "input": input, "output": output}, settings)[1]


def evaluate(
    run: Location | None = None, input: Any = None, *, output: Location | None = None, **settings: Any
) -> "Evaluation":
    """Score a run or an export on labelled rows. `output` also writes a page (.html) or the figures (.json)."""
    return _call("evaluate", {"run": run, "input": input, "output": output}, settings)[1]


def explain(run: Location | None = None, input: Any = None, *, output: Location | None = None, **settings: Any) -> Any:
    """Write each sentence's effect on the score, as a page or a table. For a DataFrame, see `load`."""
    return _call("explain", {"run": run, "input": input, "output": output}, settings)[1]


def report(
    runs: Location | Sequence[Location] | None = None, *, output: Location | None = None, **settings: Any
) -> Any:
    """Write one HTML page that compares the runs."""
    return _call("report", {"runs": runs, "output": output}, settings)[1]


def export(run: Location | None = None, *, out: Location | None = None, **settings: Any) -> Any:
    """Pack a run into one folder that predicts offline."""
    return _call("export", {"run": run, "out": out}, settings)[1]


def _call(command: str, named: dict[str, Any], settings: dict[str, Any]) -> tuple[Any, Any]:
    require_libraries()
    config = compose(command, **{key: value for key, value in named.items() if value is not None}, **settings)
    return config, find_command(command).function(config)


def _make_run(command: str, named: dict[str, Any], settings: dict[str, Any], trusted: bool = False) -> Any:
    config, run = _call(command, named, settings)
    if getattr(config, "dry_run", False):
        return None
    return load(run.path, trust_code=trusted or getattr(config, "trust_code", False))
