"""The commands, with their settings and functions, and the kinds of run that they make."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from finetune.errors import UserError, suggest

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds conf/ inside the package, and a checkout beside it.
SHIPPED = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    # Both are import paths inside the package, so that listing the commands imports none of them.
    settings_path: str
    function_path: str
    examples: tuple[str, ...]
    # The key that chooses a config group -> the group's folder in conf/. A later group wins over an earlier one.
    groups: Mapping[str, str] = field(default_factory=dict)
    sweeps: bool = False

    @property
    def settings(self) -> type:
        return resolve_name(f"finetune.config.{self.settings_path}")

    @property
    def function(self) -> Callable[..., Any]:
        return resolve_name(f"finetune.{self.function_path}")


_DATA = "data.train=train.csv data.id=text_id data.text=full_text 'data.targets=[cohesion,syntax]'"

COMMANDS = {
    each.name: each
    for each in (
        Command(
            "train",
            "Fine-tune a backbone with cross-validation, and predict the test rows",
            "training:TrainConfig",
            "training.train:train",
            (f"{_DATA} data.test=test.csv out=runs/base", f"-m pooling=mean,attention train.lr=1e-5,2e-5 {_DATA}"),
            {name: name for name in ("model", "adapter", "pooling", "loss", "tracking", "recipe")},
            sweeps=True,
        ),
        Command(
            "refit",
            "Train a finished run's settings once on all rows, or distil the run into a small model",
            "refitting:RefitConfig",
            "training.refit:refit",
            ("run=runs/base out=runs/final", "run=runs/blend model=minilm pseudo.pool=new.csv out=runs/small"),
            {name: name for name in ("model", "adapter", "pooling", "loss", "tracking")},
        ),
        Command(
            "predict",
            "Score new text with any run",
            "outputs:PredictConfig",
            "inference.predict:predict",
            (
                "run=runs/base input=new.csv output=scores.csv",
                "run=runs/base input=new.csv interval=0.9 novelty=true output=scores.csv",
            ),
        ),
        Command(
            "rescore",
            "Score a finished run at another length, without training",
            "training:RescoreConfig",
            "training.fine_tuned:rescore",
            ("run=runs/base infer.max_length=1500 out=runs/base-1500", "-m run=runs/base infer.max_length=512,1024"),
            sweeps=True,
        ),
        Command(
            "probe",
            "Fit a small head on frozen embeddings",
            "probes:ProbeConfig",
            "probes.probe:probe",
            (f"{_DATA} out=runs/frozen",),
            {"model": "model", "recipe": "probe_recipe"},
            sweeps=True,
        ),
        Command(
            "blend",
            "Weight several runs' predictions, with a nested score",
            "ensemble:BlendConfig",
            "ensemble.blend:blend",
            ("'runs=[runs/base,runs/frozen]' out=runs/blend", "'runs=runs/sweep/*' out=runs/blend"),
        ),
        Command(
            "stack",
            "Fit a second model on several runs' predictions and on features",
            "ensemble:StackConfig",
            "ensemble.stack:stack",
            ("'runs=[runs/base,runs/frozen]' out=runs/stack",),
        ),
        Command(
            "report",
            "Compare runs on one HTML page",
            "outputs:ReportConfig",
            "reporting.report:report",
            ("'runs=[runs/base,runs/blend]' output=report.html",),
        ),
        Command(
            "evaluate",
            "Score a run or an export on new labelled rows, overall and by slice",
            "outputs:EvaluateConfig",
            "reporting.evaluation:evaluate",
            ("run=runs/base input=holdout.csv 'by=[gender]' output=evaluation.html",),
        ),
        Command(
            "explain",
            "Show what each sentence adds to a text's score",
            "outputs:ExplainConfig",
            "reporting.reasons:explain",
            ("run=runs/base input=new.csv output=reasons.html", "run=runs/base input=new.csv output=reasons.csv"),
        ),
        Command(
            "export",
            "Write a run as an offline bundle, a transformers model or an ONNX file",
            "export:ExportConfig",
            "exporting.command:export",
            ("run=runs/blend out=bundle", "run=runs/final format=transformers out=model"),
        ),
    )
}


def find_command(name: str) -> Command:
    if name not in COMMANDS:
        raise UserError(f'There is no command "{name}". {suggest(name, COMMANDS)}')
    return COMMANDS[name]


@dataclass(frozen=True)
class RunKind:
    # An import path inside the package. Another program's run has no predictor.
    predictor_path: str | None = None
    # The role of the runs that it predicts through.
    through: str | None = None
    # What an export takes from each model's folder: the first of these sets that it holds.
    parts: tuple[tuple[str, ...], ...] = ()
    # Settings -> the backbones that it needs and holds no copy of.
    bases: Callable[[Mapping[str, Any]], list[str]] = lambda config: []

    @property
    def predictor(self) -> Callable[..., Any]:
        return resolve_name(f"finetune.{self.predictor_path}")


_COMBINED = RunKind("ensemble.combiner:EnsemblePredictor", "members", (("model.json",),))

RUN_KINDS = {
    "train": RunKind(
        "training.fine_tuned:FineTunedPredictor",
        parts=(("backbone", "head.safetensors"), ("adapter", "tokenizer", "head.safetensors")),
        bases=lambda config: [config["model"]["backbone"]] * (config["adapter"]["kind"] != "none"),
    ),
    "rescore": RunKind("training.fine_tuned:FineTunedPredictor", "source"),
    "probe": RunKind(
        "probes.frozen:ProbePredictor", parts=(("head.safetensors",),), bases=lambda config: config["model"]["backbone"]
    ),
    "blend": _COMBINED,
    "stack": _COMBINED,
    "transformers": RunKind("exporting.shipped:ShippedPredictor"),
    "onnx": RunKind("exporting.shipped:ShippedPredictor"),
    "foreign": RunKind(),
}
