"""The one model of a run that a standard format is made from, and the measure of an export's drift from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from finetune.config.export import ExportConfig
from finetune.config.parse import parse
from finetune.config.training import TrainConfig
from finetune.errors import UserError, suggest
from finetune.exporting.integrity import require_whole
from finetune.inference.passes import run_passes
from finetune.model.regressor import Regressor, make_batcher, new_head, stored_source
from finetune.model.scaling import TargetScaling
from finetune.runs.files import reading
from finetune.runs.run import Run
from finetune.runtime.device import Compute
from finetune.tables.pairs import model_inputs
from finetune.trust.evidence import Evidence

Inputs = dict[str, np.ndarray]
"""A padded batch, by the names of a model's arguments."""

BUNDLE = "export a bundle (format=bundle)"

_SHUFFLED_ROWS = 4096
_PASS_TOKENS = 1024
_MOST_CUT = 0.02


@dataclass(frozen=True)
class Drift:
    """How far an export's scores lie from the run's, for the worst output. Shares are of the scores' spread."""

    rows: int
    largest: float
    largest_share: float
    typical_share: float

    def within(self, lossy: bool) -> bool:
        if not lossy:
            return self.largest_share <= 1e-3
        # Noise of 4% of the spread costs under 0.1% of a correlation.
        return self.typical_share <= 0.04 and self.largest_share <= 0.25

    def __str__(self) -> str:
        return (
            f"On {self.rows:,} of the run's rows, the scores differ from the run's by at most {self.largest:.2g}. "
            f"The root mean square difference is {self.typical_share:.2%} of their standard deviation."
        )


class Original:
    """It runs on the CPU in float32, so that an export is not blamed for a GPU's rounding."""

    def __init__(self, run: Run, settings: ExportConfig) -> None:
        self.run, self.trained, self._trust_code = run, run.origin, settings.trust_code
        self._require_fine_tuned(settings.format)
        self.name, self.evidence = self._only_model(settings), Evidence(run)
        require_whole(self.trained, [self.name])
        self.config, self.folder = parse(TrainConfig, self.trained.config), self.trained.path / self.name
        self.source = stored_source(self.folder, next(iter(self.trained.bases()), ""))
        self._compares = run.task.compares
        self.outputs: list[str] = ["score"] if self._compares else run.task.names
        self.thresholds = run.thresholds() if run.task.gives_grades else run.metrics.get("thresholds")
        if self.config.data.swap:
            raise UserError(
                f"{run} reads each row in both orders (data.swap), and format={settings.format} reads it once. Train "
                f"without data.swap, or {BUNDLE}."
            )
        self.run_length: int = run.config["infer"]["max_length"] or self.config.infer_length
        self.length = settings.max_length or self.run_length
        if (limit := self.source.position_limit) and self.length > limit:
            raise UserError(
                f"{run} reads up to {self.length:,} tokens, in windows of {limit:,}, and format={settings.format} has "
                f"no windows. Add max_length={limit} to cut texts there, or {BUNDLE}."
            )
        if unit := new_head(self.config, self.source, len(self.outputs), self._trust_code).unit:
            raise UserError(
                f"{run} pools by {unit}, and format={settings.format} cannot tell where a {unit} ends. Train with "
                f"another pooling, such as pooling=attention, or {BUNDLE}."
            )
        rows = self.trained.rows
        rows = rows.sample(min(len(rows), _SHUFFLED_ROWS // (1 + self._compares)), random_state=0)
        rows, self.data = model_inputs(rows, self.config.data, run.task.name)
        # A comparison's model scores each text alone, which is what it does for rows without the second column.
        self.rows = rows.drop(columns=self.config.data.text[1:] * self._compares).reset_index(drop=True)
        self.features = [
            label
            for name in self.data.features
            for label in (
                [f"{name}={each}" for each in self.data.categories[name]] if name in self.data.categories else [name]
            )
        ]

    def _require_fine_tuned(self, wanted: str) -> None:
        run = self.run
        if run.exported:
            raise UserError(f"{run} is a bundle, with no rows to check an export on. Name the run that it came from.")
        if self.trained.kind != "train":
            raise UserError(
                f"{run} is a {run.kind}, and format={wanted} holds one fine-tuned model. Distil it into one with "
                f"`finetune refit run={run} model=minilm pseudo.pool=texts.csv out=runs/small`, or {BUNDLE}."
            )

    def _only_model(self, settings: ExportConfig) -> str:
        run, known = self.run, self.trained.model_names
        names = run.predicting_models if settings.models is None else settings.models
        for name in names:
            if name not in known:
                raise UserError(f'models: {run} has no model "{name}". {suggest(name, known)}')
        if len(names) == 1:
            return names[0]
        found = f"{run} predicts with the mean of" if settings.models is None else "`models` names"
        raise UserError(
            f"{found} {len(names)} models, and format={settings.format} holds one. Train one on all rows with "
            f"`finetune refit run={self.trained} out=runs/final`, choose one with 'models=[{known[-1]}]', or {BUNDLE}."
        )

    @cached_property
    def reads_as_the_run(self) -> bool:
        """Whether so few texts are cut otherwise that the run's held-out errors stand for the export's."""
        if self.length == self.run_length:
            return True
        encoded = self.source.encode(self.rows, self.data, min(self.length, self.run_length))
        return float(encoded.cut.mean()) <= _MOST_CUT

    @cached_property
    def _compute(self) -> Compute:
        return Compute("fp32", "off", torch.device("cpu"))

    @cached_property
    def regressor(self) -> Regressor:
        regressor = Regressor(
            self.config, self.source, self._compute, self.run.task, training=False, trust_code=self._trust_code
        )
        with reading(self.folder):
            regressor.load(self.folder)
        if self._compares:  # The last step is for a pair's difference. One text's score is the output itself.
            regressor.head.load_state_dict(
                TargetScaling(1).state_dict() | {"target_start": regressor.head.target_start}, strict=False
            )
        return regressor

    def predict(self, rows: pd.DataFrame) -> np.ndarray:
        batcher = make_batcher(rows, self.config, self.source, None, self.length)
        found = run_passes(self.regressor.predict, batcher, np.arange(len(rows)), self._compute, _PASS_TOKENS)
        if not np.isfinite(found).all():
            raise UserError(f"{self.run} gives scores that are not finite. Its weights may be damaged: train it again.")
        return found

    def spread(self, expected: np.ndarray, lossy: bool) -> np.ndarray:
        """[outputs]: what a difference is measured against. Rounding is judged by the labels' scale as well."""
        scale = self.regressor.head.target_scale.numpy()
        spread = np.maximum(expected.std(0), scale * (1e-3 if lossy else 1))
        if self.regressor.head.chooses:  # A rare class's probability barely moves, and needs no more care than others.
            spread = np.full_like(spread, spread.max())
        return np.where(scale > 0, spread, np.maximum(abs(expected).max(0), 1))

    def drift(self, found: np.ndarray, expected: np.ndarray, lossy: bool) -> Drift:
        gaps = abs(found - expected)
        shares = gaps / self.spread(expected, lossy)
        return Drift(len(gaps), float(gaps.max()), float(shares.max()), float(np.sqrt((shares**2).mean(0)).max()))


def padded_passes(inputs: Inputs) -> Iterator[tuple[np.ndarray, Inputs]]:
    """Rows of similar length, and their inputs with no more padding than they need."""
    lengths = inputs["attention_mask"].sum(1)
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        longest = max(lengths[waiting[0]], 1)
        rows, waiting = np.split(waiting, [max(_PASS_TOKENS // longest, 1)])
        yield rows, {name: each[rows] if name == "features" else each[rows, :longest] for name, each in inputs.items()}


def scores_of(model: Callable[[Inputs], np.ndarray], inputs: Inputs) -> np.ndarray:
    rows, scores = zip(*((rows, model(batch)) for rows, batch in padded_passes(inputs)), strict=True)
    return np.concatenate(scores)[np.concatenate(rows).argsort()]
