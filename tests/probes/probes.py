"""Small probes on tiny backbones."""

import numpy as np
import pandas as pd

from finetune.config.parse import parse
from finetune.config.probes import ProbeConfig
from finetune.probes.probe import probe
from tests import tiny

SPANS = {
    "pronoun": {"start": "at", "end": "to"},
    "a": {"start": "a_at", "text": "a_word"},
    "b": {"start": "b_at", "text": "b_word"},
}


def settings(folder, backbone, rows, changes=None):
    """`changes` has dotted keys. The run goes to `folder`/run, and the embeddings to `folder`/cache."""
    nested = {}
    values = {"data.train": rows, "data.id": "id", "data.text": "text", "data.targets": "score", "cv.folds": 3}
    values |= {"model.backbone": backbone, "embed.cache": folder / "cache", "out": folder / "run"}
    for key, value in (values | (changes or {})).items():
        *sections, name = key.split(".")
        section = nested
        for each in sections:
            section = section.setdefault(each, {})
        section[name] = value
    return parse(ProbeConfig, nested)


def run_probe(folder, backbone, rows, changes=None):
    return probe(settings(folder, backbone, rows, changes))


def mentions(rows=120, seed=0):
    """Texts that end in "the". It refers to the candidate that is a good word, and at most one is."""
    random = np.random.default_rng(seed)
    records = []
    for index in range(rows):
        answer = index % 3
        a, b = (str(random.choice(tiny.GOOD if answer == place else tiny.BAD)) for place in (0, 1))
        before, between = (" ".join(random.choice(tiny.PLAIN, random.integers(1, 6))) for _ in range(2))
        text = f"{before} {a} {between} {b} the"
        offsets = len(text) - 3, len(text), len(before) + 1, len(text) - 4 - len(b)
        records.append((f"{seed}-{index}", text, a, b, *offsets, int(answer == 0), int(answer == 1)))
    return pd.DataFrame(records, columns=["id", "text", "a_word", "b_word", "at", "to", "a_at", "b_at", "a", "b"])


CHOICE = {"data.targets": ["a", "b"], "embed.spans": SPANS, "head.kind": "span_mlp", "metric": "log_loss"}
