"""`finetune rescore`: a finished run's models at another inference length, with no training."""

import time

import numpy as np
import pandas as pd

from finetune.config.train import RescoreConfig
from finetune.console import say
from finetune.errors import UserError
from finetune.model.processes import Processes
from finetune.predict.options import PredictOptions
from finetune.runs.folder import start_run
from finetune.runs.needs import note_needs
from finetune.runs.places import fold_of
from finetune.runs.results import show_results, write_results
from finetune.runs.run import Run


def rescore(config: RescoreConfig) -> Run:
    if config.run is None or (length := config.infer.max_length) is None:
        raise UserError("rescore needs run=FOLDER and infer.max_length=TOKENS.")
    source = Run(config.run)
    while source.kind == "rescore":
        source = source.source("source")
    if source.kind != "train":
        raise UserError(f"{source} is a {source.kind} run. Only one made by `finetune train` has an inference length.")
    source.require_weights()
    rows, test = source.rows, source.test_rows
    if test is None and (rows["fold"] < 0).all():
        raise UserError(f"{source} has neither folds nor test rows, so there is nothing to score again.")

    from finetune.predict.network import Predictor

    predictor = Predictor(source, PredictOptions(config.trust_code, config.fast, resident=False), length)
    processes = Processes()
    with processes.together():
        name = f"{source.path.name}-{length}"
        run = start_run("rescore", config, rows, test, name=name, sources={"source": [source]}, inherited=source.config)
        if not processes.broadcast(run.complete):
            began, folds = time.monotonic(), rows["fold"].to_numpy()
            oof, tests = np.zeros((len(rows), len(source.data.targets))), {}
            for model in source.model_names[processes.rank :: processes.count]:
                say(f"Scoring {model} at {length:,} tokens.", every_process=True)
                held_out = (folds == fold_of(model)) & (folds >= 0)
                texts = [rows[held_out], *([test] if test is not None and model in source.predicting_models else [])]
                predictions = predictor.predict(pd.concat(texts, ignore_index=True), model)
                oof[held_out], tests[model] = np.split(predictions, [held_out.sum()])
            oof = np.sum(processes.gather(oof), axis=0)
            tests = {model: values for part in processes.gather(tests) for model, values in part.items()}
            mean = None if test is None else np.mean([tests[model] for model in source.predicting_models], axis=0)
            if processes.is_main:
                note_needs(run)
                write_results(run, oof, mean, complete=True, seconds=time.monotonic() - began)
    if processes.is_main:
        show_results(run)
        if source.metrics["cv"] is not None:
            say(f"{source} itself scores {source.metrics['cv']:,.4f}.")
    return run
