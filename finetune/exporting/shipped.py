"""A transformers or ONNX export as a run: the records that it carries, and predicting from its own files.

This runs what a user ships, as its model card does, so that `finetune evaluate` scores that and not the run behind it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from finetune.config.export import ExportConfig
from finetune.config.parse import to_dict
from finetune.data.template import input_parts
from finetune.errors import UserError
from finetune.exporting import onnx_graph
from finetune.exporting.card import PIPELINE_STEPS
from finetune.exporting.integrity import require_files
from finetune.exporting.modeling_scorer import ScorerForSequenceClassification
from finetune.exporting.original import Inputs, Original, scores_of
from finetune.exporting.standalone_tokenizer import model_arguments, passed_texts
from finetune.inference.predictor import Pending, PredictOptions, Predictor
from finetune.inference.residents import loading
from finetune.model.backbones.source import quiet_transformers
from finetune.runs.files import RECORDS, digest, reading, write_json, write_yaml
from finetune.runs.formats import FORMAT
from finetune.runs.inheritance import CV_SCORES
from finetune.runs.run import Run
from finetune.runtime.device import default_device
from finetune.tables.cells import first, quoted
from finetune.tables.pairs import model_inputs

# Padded together, after sorting by length.
_BLOCK_ROWS = 256
_RECORDED = (*CV_SCORES, "metric", "test", "inherited", "inherited_from", "added_rows", "teacher")


def write_records(original: Original, folder: Path, settings: ExportConfig, inputs: list[str]) -> None:
    """`inputs` name the tokenizer's arrays. The records hold no path, since such a folder may be published."""
    run, records = original.run, folder / RECORDS
    records.mkdir()
    choices = {key: getattr(settings, key) for key in ("format", "half", "int8", "models", "max_length", "filled")}
    exported = choices | {"fingerprint": digest([run.fingerprint, choices]), "bases": [], "inputs": inputs}
    manifest = {"format": FORMAT, "kind": settings.format, "identity": run.identity, "task": run.task.stored()}
    write_json(
        records / "run.json",
        manifest | {"models": [original.name], "sources": {}, "made_from": {}, "exported": exported},
    )
    data = to_dict(replace(run.data, train=None, test=None, join=None))
    write_yaml(records / "config.yaml", {"data": data, "cv": {"group": run.group}, "metric": run.metric})
    scores = {key: value for key, value in run.metrics.items() if key in _RECORDED}
    write_json(records / "metrics.json", scores | {"complete": True})
    original.evidence.save(records, intervals=original.reads_as_the_run)


def has_own_code(folder: Path) -> bool:
    return (folder / "modeling_scorer.py").exists()


def open_tokenizer(folder: Path, config: Any = None) -> Any:
    """As `AutoTokenizer` opens it for a model with `config`, or else just as tokenizer.json stands."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if config is None:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def open_model(folder: Path, device: torch.device | str = "cpu") -> tuple[Any, Callable[[Inputs], np.ndarray]]:
    """A transformers export's config, and its scores as a function. None of the folder's own code is run."""
    from transformers import AutoModelForSequenceClassification

    loader = ScorerForSequenceClassification if has_own_code(folder) else AutoModelForSequenceClassification
    model = loader.from_pretrained(folder, trust_remote_code=False).to(device)
    step, _ = PIPELINE_STEPS[model.config.problem_type]

    @torch.no_grad()
    def predict(inputs: Inputs) -> np.ndarray:
        tensors = {name: torch.from_numpy(each).to(device) for name, each in inputs.items()}
        return step(model(**tensors).logits).cpu().numpy()

    return model.config, predict


class ShippedPredictor(Predictor):
    def __init__(self, run: Run, options: PredictOptions) -> None:
        self._run, self._options = run, options
        if run.kind == "onnx":
            onnx_graph.require_onnx("onnxruntime")

    @cached_property
    @loading()
    def _loaded(self) -> tuple[Any, Callable[[Inputs], np.ndarray]]:
        folder = self._run.path
        require_files(folder)
        with quiet_transformers(), reading(folder):
            if self._run.kind == "onnx":
                return open_tokenizer(folder), onnx_graph.open_graph(folder)
            config, predict = open_model(folder, default_device())
            return open_tokenizer(folder, config), predict

    def prepare(self, rows: pd.DataFrame, models: Sequence[str] | None = None) -> Pending:
        run, (tokenizer, model) = self._run, self._loaded
        if not len(rows):
            return lambda: np.empty((0, len(run.task.outputs)))
        inputs, data = model_inputs(rows, run.data, run.task.name)
        settings = run.manifest["exported"]
        texts = passed_texts(inputs, [part for part in input_parts(data) if part.columns], settings["filled"])
        order = np.argsort(sum(np.array([len(text) for text in each]) for each in texts), kind="stable")
        blocks = [
            model_arguments(
                tokenizer,
                [[each[row] for row in block] for each in texts],
                inputs.take(block),
                data,
                settings["inputs"],
            )
            for block in np.split(order, range(_BLOCK_ROWS, len(order), _BLOCK_ROWS))
        ]
        blank = first(np.concatenate([~each["attention_mask"].any(1) for each in blocks]))
        if blank is not None and run.kind != "onnx" and not has_own_code(run.path):
            raise UserError(
                f"The row with id {quoted(str(inputs.iloc[order[blank], 0]))} has no tokens, and the stock "
                f"class of {run} cannot score an empty text. Leave that row out, or use the run or a bundle."
            )

        def scores() -> np.ndarray:
            found = np.concatenate([scores_of(model, each) for each in blocks]).astype(float)[order.argsort()]
            # A comparison's two texts were scored apart.
            return found if len(found) == len(rows) else expit(found[::2] - found[1::2])

        return lambda: self._options.residents.use(scores)
