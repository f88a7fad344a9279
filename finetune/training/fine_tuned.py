"""Applying the fine-tuned models of a run: to new rows, or with `finetune rescore` to its own at another length."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from finetune.config.parse import parse
from finetune.config.training import RescoreConfig, TrainConfig
from finetune.console import say
from finetune.data.batch import Batcher, PackedBatch
from finetune.errors import UserError
from finetune.fast.paths import speed_up
from finetune.fast.sharing import share_prefixes
from finetune.fast.short_inputs import LARGEST, replay_short_inputs
from finetune.inference.passes import computes_for, spread_passes
from finetune.inference.predictor import Pending, PredictOptions, Predictor
from finetune.inference.residents import loading
from finetune.model.regressor import Regressor, make_batcher, new_head, stored_source
from finetune.runs.files import fold_of, reading
from finetune.runs.identity import start_run
from finetune.runs.results import collect, show_results
from finetune.runs.run import Run
from finetune.runtime.processes import Processes


class _Loaded:
    """A regressor on one device. Models that are adapters of one base share it, and take turns in its tensors."""

    def __init__(self, regressor: Regressor) -> None:
        self.regressor, self.short_calls = regressor, 0
        adapter = [each.data for name, each in regressor.backbone.named_parameters() if "lora_" in name]
        self._tensors = [*regressor.head.state_dict().values(), *adapter]
        self._stored: dict[Path, list[Tensor]] = {}
        self._current: Path | None = None

    def switch_to(self, folder: Path, keep: bool) -> None:
        """Values are copied in place, so compiled layers and CUDA graphs serve every model."""
        if folder == self._current:
            return
        self._current = None
        if folder in self._stored:
            torch._foreach_copy_(self._tensors, self._stored[folder])
        else:
            with reading(folder):
                self.regressor.load(folder)
            if keep and self.regressor.lora:
                self._stored[folder] = [each.clone() for each in self._tensors]
        self._current = folder


class FineTunedPredictor(Predictor):
    def __init__(self, run: Run, options: PredictOptions, length: int | None = None) -> None:
        """`length` stands in for the run's own inference length."""
        self._names, self._options = run.predicting_models, options
        length, run = length or run.config["infer"]["max_length"], run.origin
        run.require_weights()
        self._run, self._config = run, parse(TrainConfig, run.config)
        self._length = length or self._config.infer_length
        self._base, self._outputs = next(iter(run.bases()), ""), len(run.task.outputs)
        self._source = stored_source(run.path / self._names[0], self._base)
        self._unit = new_head(self._config, self._source, self._outputs, options.trust_code).unit
        self._computes = computes_for(self._config.train.precision, options.fast)
        self._loaded: dict[tuple[str, int], _Loaded] = {}
        self._tokens_so_far = 0

    def prepare(self, rows: pd.DataFrame, models: Sequence[str] | None = None) -> Pending:
        if not len(rows):
            return lambda: np.empty((0, self._outputs))
        batcher = make_batcher(rows, self._config, self._source, self._unit, self._length)
        return partial(self._options.residents.use, partial(self._mean, models or self._names, batcher))

    def _mean(self, names: Sequence[str], batcher: Batcher) -> np.ndarray:
        result = np.asarray(sum(self._apply(name, batcher, len(names)) for name in names) / len(names))
        if np.isfinite(result).all():
            return result
        if all(each.precision != "fp16" for each in self._computes):
            raise UserError(
                f"{self._run} gave predictions that are not finite. Its weights may be damaged: train it again."
            )
        say(f"{self._run} overflows in fp16: going on in fp32.", every_process=True)
        self._computes = computes_for("fp32", self._options.fast)
        self._loaded.clear()
        return self._mean(names, batcher)

    def _apply(self, name: str, batcher: Batcher, models: int) -> np.ndarray:
        def load(index: int, tokens: int) -> Callable[[PackedBatch], Tensor]:
            compute, regressor = self._computes[index], self._regressor(name, index, tokens, models)
            share_prefixes(regressor.backbone, batcher, compute, regressor.head.layers)
            # Inference mode trims each operation's overhead, but would compile a GPU's layers a second time.
            return regressor.predict if compute.on_gpu else torch.inference_mode()(regressor.predict)

        return spread_passes(load, batcher, self._computes, self._source)

    def _regressor(self, name: str, index: int, tokens: int, models: int = 1) -> Regressor:
        """Loaded, and with the fast paths that suit `tokens` tokens for each of `models` models."""
        compute, loaded = self._computes[index], self._load(name, index)
        regressor, short = loaded.regressor, self._options.serving and tokens <= LARGEST
        # One compilation serves all the models and all later rows. A stream's length is unknown, so it compiles once
        # the rows so far would have repaid that. A server must not stop to compile for one short text.
        speed_up(regressor.backbone, compute, tokens * models + (0 if short else self._tokens_so_far))
        self._tokens_so_far += 0 if index else tokens
        if short:
            loaded.short_calls += 1
            # A program that scores one text and ends would only wait for the capture.
            if compute.fast == "on" or loaded.short_calls > (models if regressor.lora else 1):
                replay_short_inputs(regressor.backbone, compute, regressor.head.layers)
        return regressor

    @loading()
    def _load(self, name: str, index: int) -> _Loaded:
        compute, folder = self._computes[index], self._run.path / name
        key = (self._base or name, index)
        # Nothing that is handed over may lead back here, or the weights would outlive this predictor.
        unload = partial(self._loaded.pop, key, None)
        self._options.residents.admit((id(self._loaded), key), self._source, compute, unload, self._config.adapter.kind)
        if key not in self._loaded:
            source, trust_code = stored_source(folder, self._base), self._options.trust_code
            regressor = Regressor(self._config, source, compute, self._run.task, training=False, trust_code=trust_code)
            self._loaded[key] = _Loaded(regressor)
        self._loaded[key].switch_to(folder, keep=self._options.resident)
        return self._loaded[key]


def rescore(config: RescoreConfig) -> Run:
    if config.run is None or (length := config.infer.max_length) is None:
        raise UserError("rescore needs run=FOLDER and infer.max_length=TOKENS.")
    source = Run(config.run).origin
    if source.kind != "train":
        raise UserError(f"{source} is a {source.kind} run. Only one made by `finetune train` has an inference length.")
    source.require_weights()
    rows, test = source.rows, source.test_rows
    if test is None and (rows["fold"] < 0).all():
        raise UserError(f"{source} has neither folds nor test rows, so there is nothing to score again.")

    predictor = FineTunedPredictor(source, PredictOptions(config.trust_code, config.fast, resident=False), length)
    processes = Processes()
    with processes.together():
        name = f"{source.path.name}-{length}"
        run = start_run(
            "rescore",
            config,
            rows,
            test,
            name=name,
            task=source.task,
            sources={"source": [source]},
            inherited=source.config,
        )
        if not processes.broadcast(run.complete):
            began, mine = time.monotonic(), {}
            for model in source.model_names[processes.rank :: processes.count]:
                say(f"Scoring {model} at {length:,} tokens.", every_process=True)
                mine[model] = _predict_again(
                    predictor, model, rows, test if model in source.predicting_models else None
                )
            models = {model: found for part in processes.gather(mine) for model, found in part.items()}
            if processes.is_main:
                collect(run, models, seconds=time.monotonic() - began)
    if processes.is_main:
        show_results(run)
        if source.metrics["cv"] is not None and not source.metrics.get("inherited"):
            say(f"{source} itself scores {source.metrics['cv']:,.4f}.")
    return run


def _predict_again(
    predictor: Predictor, model: str, rows: pd.DataFrame, test: pd.DataFrame | None
) -> dict[str, np.ndarray]:
    """One model's predictions, `[rows, outputs]` each, of the fold that it left out, if any, and of any `test`."""
    parts = {}
    if (fold := fold_of(model)) >= 0:
        parts["validation"] = rows[rows["fold"].to_numpy() == fold]
    if test is not None:
        parts["test"] = test
    # The empty table is for a model that has neither.
    found = predictor.predict(pd.concat([rows[:0], *parts.values()], ignore_index=True), model)
    ends = np.cumsum([len(each) for each in parts.values()], dtype=int)
    return dict(zip(parts, np.split(found, ends), strict=False))
