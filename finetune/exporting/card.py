"""The model card of a transformers or ONNX export: what it scores, how well, and the lines that use it."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml

from finetune import __version__
from finetune.config.export import ExportConfig
from finetune.exporting.onnx_graph import FILE
from finetune.exporting.original import Original
from finetune.exporting.standalone_tokenizer import StandaloneTokenizer
from finetune.runs.files import RECORDS, fold_of, write_text
from finetune.runs.results import other_scores
from finetune.tasks import Classes
from finetune.trust.evidence import NoEvidence

# `problem_type` -> what `pipeline` does to the logits, as a function and as code.
PIPELINE_STEPS: dict[str, tuple[Any, str]] = {
    "regression": (lambda logits: logits, ""),
    "multi_label_classification": (lambda logits: logits.sigmoid(), ".sigmoid()"),
    "single_label_classification": (lambda logits: logits.softmax(-1), ".softmax(-1)"),
}

_LEVELS = (0.8, 0.9, 0.95)


class Card:
    """The writer of a format adds what it finds out: `notes`, `own_code` and `problem_type`."""

    def __init__(self, original: Original, tokens: StandaloneTokenizer, settings: ExportConfig) -> None:
        self._original, self._tokens, self._onnx = original, tokens, settings.format == "onnx"
        self._data = original.data
        self.notes: list[str] = []
        self.own_code, self.problem_type = False, "regression"

    def write(self, folder: Path, out: Path) -> str:
        """Returns the lines that use the model in `out`."""
        original, name = self._original, out.resolve().name
        backbone = original.config.model.backbone.partition("@")[0]
        # A folder's path may give away a user's name, and means nothing elsewhere.
        on_hub = original.trained.base_fingerprints == [original.config.model.backbone]
        header: dict[str, Any] = {"library_name": "onnx" if self._onnx else "transformers"}
        header |= {"pipeline_tag": "text-classification", "tags": [original.run.task.name, "finetune"]}
        header |= {"base_model": backbone} if on_hub else {}
        base = backbone if on_hub else f"a {original.source.config.model_type} model"
        reads = " and ".join(_code(part.name) for part in self._tokens.parts)
        outputs = ", ".join(map(_code, original.outputs)) + (", in that order" if len(original.outputs) > 1 else "")
        needs = "onnxruntime and tokenizers" if self._onnx else "transformers"
        sections = [
            f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
            f"# {_code(name)}",
            f"This model reads {reads}, and predicts {outputs}. It is {base}, fine-tuned with finetune {__version__} "
            f"from a table of {len(original.trained.rows):,} rows. It reads up to {original.length:,} tokens.",
            *self._meaning(),
            "## Use",
            f"Set `folder` to this folder's path. It needs {needs}. `scores` has a row for each text.",
            f"```python\n{self._lines(name)}```",
            *self._caveats(),
            "## Scores",
            *self._scores(),
            *self._intervals(),
            "## This export",
            " ".join(self.notes),
            f"With the folder `{RECORDS}`, finetune opens this model for `evaluate`, `explain`, intervals and novelty. "
            "It holds hashes of the training texts and of their common words, and no text or label. The lines above "
            "do not need it.",
        ]
        write_text(folder / "README.md", "\n\n".join(sections) + "\n")
        return self._lines(str(out))

    def _meaning(self) -> list[str]:
        original = self._original
        if original.run.task.name == "classes":
            return ["The lines below give each class's probability."]
        if original.run.task.name == "comparisons":
            return ["The chance that one text beats another is the sigmoid of its score minus the other's."]
        return [
            f"{_code(name)} is unrounded. Its grades are {each['grades']}, and the cuts between them {each['cuts']}."
            for name, each in zip(original.outputs, original.thresholds or (), strict=False)
        ]

    def _lines(self, folder: str) -> str:
        imports, body = self._onnx_lines() if self._onnx else self._transformers_lines()
        example: list[str] = ["A text to score.", "Another text."]
        pair = len(self._tokens.parts) == 2
        lines = [f"folder = {folder!r}"]
        if self._tokens.filled:
            imports = "import re\n" * bool(self._data.replace) + imports
            row = dict.fromkeys(self._data.text_columns, example[0])
            lines += [f"rows = [{row!r}]", *self._filling_lines()]
        else:
            lines.append(f"texts = [{tuple(example) if pair else example[0]!r}]")
        if features := self._original.features:
            lines.append(f"features = [{[0.0] * len(features)}]  # {features!r} for each text, NaN where unknown")
        return f"{imports}\n\n" + "\n".join([*lines, "", *body, "print(scores)\n"])

    def _filling_lines(self) -> list[str]:
        lines = []
        if self._data.normalize:
            tidy = 'text.strip().replace("\\r\\n", "\\n")'
            lines.append(f"rows = [{{name: {tidy} for name, text in row.items()}} for row in rows]")
        for pattern, replacement in self._data.replace:
            change = f"re.sub({pattern!r}, {replacement!r}, text)"
            lines.append(f"rows = [{{name: {change} for name, text in row.items()}} for row in rows]")
        parts = [
            " + ".join(
                piece for piece in _interleave(part.fixed, [f"row[{name!r}]" for name in part.columns]) if piece != "''"
            )
            for part in self._tokens.parts
        ]
        return [*lines, f"texts = [{parts[0] if len(parts) == 1 else '(' + ', '.join(parts) + ')'} for row in rows]"]

    def _onnx_lines(self) -> tuple[str, list[str]]:
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        inputs = [
            f'    "{name}": np.array([each.{fields[name]} for each in tokens], np.int64),'
            for name in self._tokens.names
        ]
        inputs += ['    "features": np.array(features, np.float32),'] * bool(self._data.features)
        return "import numpy as np\nimport onnxruntime\nfrom tokenizers import Tokenizer", [
            'tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")',
            *self._encoding_lines(),
            f'session = onnxruntime.InferenceSession(f"{{folder}}/{FILE}")',
            "inputs = {",
            *inputs,
            "}",
            "scores = session.run(None, inputs)[0]",
        ]

    def _encoding_lines(self) -> list[str]:
        spelt = self._tokens.splits_controls
        return [
            *(["# encode_special_tokens keeps a text's own [SEP] or </s> as text."] if spelt else []),
            'if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later',
            f"    tokens = tokenizer.compile().encode_batch(texts, encode_special_tokens={spelt})",
            "else:",
            f"    tokenizer.encode_special_tokens = {spelt}",
            "    tokens = tokenizer.encode_batch(texts)",
        ]

    def _transformers_lines(self) -> tuple[str, list[str]]:
        trust = ", trust_remote_code=True" * self.own_code
        features = ", features=torch.tensor(features)" * bool(self._data.features)
        return "import torch\nfrom transformers import AutoModelForSequenceClassification, AutoTokenizer", [
            f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})",
            f"model = AutoModelForSequenceClassification.from_pretrained(folder{trust})",
            'tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")',
            "with torch.no_grad():",
            f"    scores = model(**tokens{features}).logits{PIPELINE_STEPS[self.problem_type][1]}",
        ]

    def _caveats(self) -> list[str]:
        if self._onnx or self._data.features:
            return []
        text = '{"text": first, "text_pair": second}' if len(self._tokens.parts) == 2 else "text"
        trust = ", trust_remote_code=True" * self.own_code
        return [f'Or call `pipeline("text-classification", folder{trust})({text}, top_k=None, truncation=True)`.']

    def _scores(self) -> list[str]:
        original, record = self._original, self._original.run.metrics
        count = len(original.run.predicting_models)
        rows = [("Cross-validation", record["cv"])]
        if len(record["targets"]) > 1:
            rows += [(f"Cross-validation, {_code(name)}", score) for name, score in record["targets"].items()]
        if (fold := fold_of(original.name)) >= 0:
            rows.append(("This model, on the fold that it left out", record["folds"].get(str(fold))))
        rows.append((original.run.task.baseline_name.capitalize(), record.get("baseline")))
        alone = original.run.predicting_models == [original.name]
        rows.append(("Test set" if alone else f"Test set, by the mean of the run's {count} models", record["test"]))
        if not (known := [(name, score) for name, score in rows if score is not None]):
            return ["The run had neither folds nor test labels, so this model has not been scored."]
        metric = record["metric"] + (" (the mean of each target's RMSE)" if record["metric"] == "mcrmse" else "")
        table = [f"| | {metric} |", "|---|---|", *(f"| {name} | {score:,.4f} |" for name, score in known)]
        facts = ["These scores were measured in training, on rows that the models had not seen."]
        if group := original.run.group:
            facts.append(f"Each {_code(group)} stayed in one fold, so the cross-validation score is for new ones.")
        if others := other_scores(record):
            facts.append(f"Also in cross-validation: {others}.")
        if record.get("inherited"):
            facts.append(
                "The cross-validation scores are inherited: they were measured on fold models with the same "
                "settings, and this model was then trained on all rows."
            )
        if record["selected_on_validation"]:
            facts.append("Checkpoints were chosen on the validation rows, so those scores are somewhat optimistic.")
        if original.length != original.run_length:
            facts.append(f"Those models read up to {original.run_length:,} tokens.")
        return ["\n".join(table), " ".join(facts)]

    def _intervals(self) -> list[str]:
        """Of one width for every text, so that they need no code."""
        task = self._original.run.task
        try:
            varied = self._original.evidence.intervals
        except NoEvidence:
            return []
        intervals = varied.constant
        if not (self._original.reads_as_the_run and (levels := list(filter(intervals.supports, _LEVELS)))):
            return []
        reaches = np.column_stack([intervals.reach(level) for level in levels])
        if isinstance(task, Classes):
            rule = "the true class is the likeliest one, or one with at least this probability"
            lines = {"probability": [f"{1 - each:.3f}" for each in reaches[0]]}
        else:
            rule = f"the label lies within this distance of the {'chance' if task.compares else 'score'}"
            lines = {
                _code(name): [f"±{each:#,.4g}" for each in own] for name, own in zip(task.outputs, reaches, strict=True)
            }
        table = [f"| | {' | '.join(f'{level:.0%}' for level in levels)} |", "|---" * (len(levels) + 1) + "|"]
        table += [f"| {name} | {' | '.join(line)} |" for name, line in lines.items()]
        about = f"For this share of new texts that are like the training texts, {rule}:"
        more = ["With `interval=0.9`, `finetune predict` fits the width to each text."] if varied.weights.any() else []
        return ["## Intervals", about, "\n".join(table), *more]


def _interleave(fixed: tuple[str, ...], columns: list[str]) -> list[str]:
    return [repr(fixed[0]), *(each for pair in zip(columns, map(repr, fixed[1:]), strict=True) for each in pair)]


def _code(name: str) -> str:
    """A user's name as Markdown that shows it and does nothing else."""
    return "`" + " ".join(name.replace("`", "'").replace("|", "/").split()) + "`"
