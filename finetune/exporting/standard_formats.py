"""The transformers and ONNX formats. Each is read back from its files and compared with the run, or refused."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.export import ExportConfig
from finetune.console import say
from finetune.errors import UserError
from finetune.exporting import onnx_graph
from finetune.exporting.card import Card
from finetune.exporting.conversion import save_model, scorer_model, transformers_model
from finetune.exporting.int8 import Quantiser
from finetune.exporting.original import BUNDLE, Drift, Original, scores_of
from finetune.exporting.shipped import has_own_code, open_model, open_tokenizer, write_records
from finetune.exporting.standalone_tokenizer import StandaloneTokenizer
from finetune.model.backbones.source import quiet_transformers
from finetune.runs.lineage import write_sample
from finetune.runs.run import Run

# Rows are taken until they hold this many tokens, but no fewer than the second number.
_EXACT, _LOSSY, _CALIBRATION = (4_000, 8), (16_000, 48), (8_000, 32)
# The drift that int8 aims for, as a share of the scores' spread. The next is tried if the measured drift is too large.
_AIMS = (0.03, 0.015, 0.007)


def write_standard(run: Run, folder: Path, out: Path, settings: ExportConfig) -> str:
    """Fill `folder`, which is to become `out`. Returns the lines that use it."""
    if settings.format == "onnx":
        onnx_graph.require_onnx("onnx", "onnxruntime")
    original = Original(run, settings)
    with quiet_transformers():
        tokens = StandaloneTokenizer(original, settings.filled)
        tokens.save(folder)
        writer = _Writer(original, tokens, folder, settings)
        drift = writer.as_onnx() if settings.format == "onnx" else writer.as_transformers()
    if not drift.within(writer.lossy):
        lossy = "int8=true" if settings.int8 else "half=true"
        fix = f"Export it without {lossy}." if writer.lossy else f"Try another format, or {BUNDLE}."
        raise UserError(f"The export drifts from {run}, so nothing was written. {drift} {fix}")
    write_records(original, folder, settings, tokens.names)
    card = writer.card
    card.notes.insert(0, str(drift))
    if not original.reads_as_the_run:
        card.notes.append(
            f"It has no intervals, since the run's errors were measured at {original.run_length:,} tokens. For those, "
            f"first score a run with folds at this length, with `finetune rescore infer.max_length={original.length}`, "
            "and export that or its refit."
        )
    for note in card.notes:
        say(note)
    return card.write(folder, out)


class _Writer:
    def __init__(self, original: Original, tokens: StandaloneTokenizer, folder: Path, settings: ExportConfig) -> None:
        self.original, self.tokens, self.folder, self.settings = original, tokens, folder, settings
        self.lossy, self.card = settings.int8 or settings.half, Card(original, tokens, settings)
        rows = original.rows
        lengths = np.array([len(ids) for ids in tokens.tokenizer(*tokens.texts(rows), truncation=True)["input_ids"]])
        # A stock class cannot score a text with no tokens.
        order = np.flatnonzero(lengths) if lengths.any() else np.arange(len(rows))
        ends = order[[lengths[order].argmax(), lengths[order].argmin()]]

        def some(order: np.ndarray, budget: tuple[int, int]) -> pd.DataFrame:
            order = pd.unique(order)
            return rows.take(order[: max(budget[1], lengths[order].cumsum().searchsorted(budget[0]))])

        self._checked = some(np.concatenate([ends, order]), _LOSSY if self.lossy else _EXACT)
        # From the other end, so that the check is on other rows where there are enough.
        self._calibration = some(order[::-1], _CALIBRATION)
        self._expected = original.predict(self._checked)

    def as_transformers(self) -> Drift:
        with self._converting():
            save_model(transformers_model(self.original, self.tokens), self.folder, self.settings.half)
            config, predict = open_model(self.folder)
            tokenizer = open_tokenizer(self.folder, config)
            self._check_tokenizer(tokenizer)
            self.card.own_code = has_own_code(self.folder)
            self.card.problem_type = config.problem_type
            drift = self._drift(predict, tokenizer)
        part = "adapter" if (self.original.folder / "adapter").is_dir() else "backbone"
        write_sample(self.original.folder / part, self.folder)
        return drift

    def as_onnx(self) -> Drift:
        self._check_tokenizer(self.tokens.tokenizer)
        with self._converting():
            model = scorer_model(self.original, self.tokens, eager=True)
            drift = self._try_graph(model) if not self.settings.int8 else self._quantise(model)
        return drift

    def _quantise(self, model: Any) -> Drift:
        say(f"Calibrating on {len(self._calibration):,} of the run's rows.")
        spread = self.original.spread(self._expected, lossy=True)
        quantiser = Quantiser(model, self.tokens.inputs(self._calibration), spread)
        for aim in _AIMS:
            count, total = quantiser.apply(aim)
            if not count:
                raise UserError(
                    f"No layer of {self.original.run} can be quantised without moving its scores. Nothing was "
                    "written. Export it without int8=true."
                )
            if (drift := self._try_graph(model)).within(lossy=True):
                break
        rest = ", and the rest in float32" if count < total else ""
        self.card.notes.append(f"{count} of its {total} linear layers are in int8{rest}.")
        return drift

    def _try_graph(self, model: Any) -> Drift:
        # The longest and the shortest text, so that the trace sees padding.
        example = self.tokens.inputs(self._checked.iloc[[0, min(1, len(self._checked) - 1)]])
        with TemporaryDirectory(dir=self.folder) as place:
            onnx_graph.write_graph(model, example, Path(place))
            if (drift := self._drift(onnx_graph.open_graph(Path(place)))).within(self.lossy):
                for file in Path(place).iterdir():
                    shutil.move(file, self.folder)
        return drift

    def _drift(self, predict: Any, tokenizer: Any = None) -> Drift:
        inputs = self.tokens.inputs(self._checked, tokenizer)
        # One text alone as well, where a model may take another path for want of padding. The worse counts.
        found = scores_of(predict, inputs)
        alone = scores_of(predict, {name: each[-1:] for name, each in inputs.items()})
        found[-1] = np.where(abs(alone - self._expected[-1]) <= abs(found - self._expected)[-1], found[-1], alone)[0]
        return self.original.drift(found, self._expected, self.lossy)

    def _check_tokenizer(self, tokenizer: Any) -> None:
        if not self.tokens.check(tokenizer):
            self.card.notes.append(
                "This tokenizer does not even out text as the run does. Strip each text, turn its line ends into "
                "`\\n`, and normalise it to NFC before you pass it."
            )

    @contextmanager
    def _converting(self) -> Iterator[None]:
        """An unusual backbone or pooling fails in the libraries, each in a way of its own."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UserError | OSError | MemoryError) or "os error" in str(error):
                raise
            cause = str(error).strip().partition("\n")[0][:300]
            raise UserError(
                f"{self.original.run} cannot be put in format={self.settings.format}: {type(error).__name__}: "
                f"{cause} Nothing was written. Try another format, or {BUNDLE}."
            ) from error
