"""Applying the fine-tuned models of a run: to new rows, or with `finetune rescore` to its own at another length."""

import time
from collections.abc import Callable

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
from finetune.inference.passes import computes_for, spread_passes
from finetune.inference.predictor import PredictOptions
from finetune.model.regressor import Regressor, make_batcher, new_head, stored_source
from finetune.runs.dependents import note_needs
from finetune.runs.files import fold_of, reading
from finetune.runs.identity import start_run
from finetune.runs.results import collect, show_results
from finetune.runs.run import Run
from finetune.runtime.processes import Processes


class FineTunedPredictor:
    numeric: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()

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
        self._loaded: dict[tuple[str, int], Regressor] = {}

    def predict(self, rows: pd.DataFrame, model: str | None = None) -> np.ndarray:
        """`[rows, targets]`: the mean of the run's models, or what the one named gives."""
        if not len(rows):
            return np.empty((0, self._outputs))
        batcher = make_batcher(rows, self._config, self._source, self._unit, self._length)
        names = [model] if model else self._names
        result = sum(self._apply(name, batcher, len(names)) for name in names) / len(names)
        if not np.isfinite(result).all() and any(each.precision == "fp16" for each in self._computes):
            say(f"{self._run} overflows in fp16, so it predicts in fp32, which is slower.", every_process=True)
            self._computes, self._loaded = computes_for("fp32", self._options.fast), {}
            return self.predict(rows, model)
        if not np.isfinite(result).all():
            raise UserError(
                f"{self._run} gave predictions that are not finite. Its weights may be damaged: train it again."
            )
        return np.asarray(result)

    def _apply(self, name: str, batcher: Batcher, models: int) -> np.ndarray:
        def load(index: int, tokens: int) -> Callable[[PackedBatch], Tensor]:
            # One compilation serves all the models, so their tokens together may repay it.
            regressor = self._regressor(name, index, tokens * models)
            share_prefixes(regressor.backbone, batcher, self._computes[index], regressor.head.layers)
            predict = regressor.predict
            # Inference mode trims each operation's overhead, but would compile a GPU's layers a second time.
            return predict if self._computes[index].on_gpu else torch.inference_mode()(predict)

        return spread_passes(load, batcher, self._computes, self._source)

    def _regressor(self, name: str, index: int, tokens: int) -> Regressor:
        compute, folder = self._computes[index], self._run.path / name
        if (regressor := self._loaded.get((name, index))) is None:
            source = stored_source(folder, self._base)
            regressor = Regressor(
                self._config, source, compute, self._outputs, training=False, trust_code=self._options.trust_code
            )
            with reading(folder):
                regressor.load(folder)
            if self._options.resident:
                self._loaded[name, index] = regressor
        speed_up(regressor.backbone, compute, tokens)
        return regressor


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
            began, folds = time.monotonic(), rows["fold"].to_numpy()
            mine = {}
            for model in source.model_names[processes.rank :: processes.count]:
                say(f"Scoring {model} at {length:,} tokens.", every_process=True)
                parts = {"validation": rows[folds == fold_of(model)]} if fold_of(model) >= 0 else {}
                parts |= {"test": test} if test is not None and model in source.predicting_models else {}
                found = predictor.predict(pd.concat([rows[:0], *parts.values()], ignore_index=True), model)
                mine[model] = dict(zip(parts, np.split(found, [len(parts.get("validation", found))]), strict=False))
            models = {model: found for part in processes.gather(mine) for model, found in part.items()}
            if processes.is_main:
                note_needs(run)
                collect(run, models, seconds=time.monotonic() - began)
    if processes.is_main:
        show_results(run)
        if source.metrics["cv"] is not None:
            say(f"{source} itself scores {source.metrics['cv']:,.4f}.")
    return run
