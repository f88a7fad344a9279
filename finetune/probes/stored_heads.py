"""A probe's head as stored arrays, applied with numpy alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from finetune.config.probes import HeadKind

Arrays = dict[str, np.ndarray]

CHUNK_ROWS = 2048
"""Rows held in float64 at a time."""


@dataclass
class Inputs:
    """embeddings: [rows, spans, width], where a whole text is one span. features: [rows, features].
    offsets: [rows, spans, 2], each span's start and end in characters, if there are spans.
    turning: how many of the last dimensions change their sign when a row's two texts change places.
    """

    embeddings: np.ndarray
    features: np.ndarray
    offsets: np.ndarray | None = None
    turning: int = 0

    def in_both_orders(self, rows: np.ndarray) -> "Inputs":
        embeddings = np.concatenate([self.embeddings[rows]] * 2)
        embeddings[len(rows) :, :, -self.turning :] *= -1
        return Inputs(embeddings, np.concatenate([self.features[rows]] * 2))

    def columns(self, kind: HeadKind, rows: np.ndarray) -> np.ndarray:
        """What the head reads, numeric columns last: [rows, columns], or for span_mlp [rows, candidates, columns]."""
        vectors, features = self.embeddings[rows], self.features[rows]
        if kind != "span_mlp":
            return np.concatenate([vectors.reshape(len(rows), -1), features], axis=1, dtype=np.float64)
        assert self.offsets is not None
        mention, candidates = np.broadcast_arrays(vectors[:, :1], vectors[:, 1:])
        shared = np.repeat(features[:, None], candidates.shape[1], axis=1)
        parts = [mention, candidates, mention * candidates, _placement(self.offsets[rows]), shared]
        return np.concatenate(parts, axis=2, dtype=np.float64)

    def embedded_columns(self, kind: HeadKind) -> int:
        """How many columns come before the numeric ones."""
        _, spans, width = self.embeddings.shape
        return width * (3 if kind == "span_mlp" else spans)

    def scaled(self, kind: HeadKind, rows: np.ndarray, arrays: Arrays) -> np.ndarray:
        columns = self.columns(kind, rows)
        columns -= arrays["mean"]
        columns *= arrays["scale"]
        # An empty feature stands at the training rows' mean.
        np.nan_to_num(columns[..., self.embedded_columns(kind) :], copy=False)
        return columns


def _placement(offsets: np.ndarray) -> np.ndarray:
    """The mention's offset and length, and each candidate's, with its distance and side: [rows, candidates, 6]."""
    mention, candidate = np.broadcast_arrays(offsets[:, :1], offsets[:, 1:])
    distance = mention[..., 0] - candidate[..., 0]
    sizes = [size for span in (mention, candidate) for size in (span[..., 0], span[..., 1] - span[..., 0])]
    return np.stack([*np.log1p([*sizes, abs(distance)]), np.sign(distance)], axis=-1)


def chunks(rows: np.ndarray, size: int = CHUNK_ROWS) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def squared_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    distances = left @ right.T
    distances *= -2
    distances += np.einsum("ij,ij->i", left, left)[:, None]
    distances += np.einsum("ij,ij->i", right, right)
    return np.maximum(distances, 0, out=distances)


def apply_head(kind: HeadKind, arrays: Arrays, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
    """Predictions in the targets' own units: [rows, targets]."""
    head = {"ridge": _linear, "kernel": _radial, "svr": _radial, "span_mlp": _candidate_probabilities}[kind]
    arrays = {name: array.astype(np.float64, copy=False) for name, array in arrays.items()}
    return np.concatenate([head(arrays, inputs.scaled(kind, chunk, arrays)) for chunk in chunks(rows)])


def chances(scores: np.ndarray, temperature: np.ndarray) -> np.ndarray:
    """The softmax of several classes' scores or, of one score, its sigmoid."""
    logits = scores / temperature
    rivals = np.logaddexp(logits, 0) if scores.shape[1] == 1 else np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return np.exp(logits - rivals)


def _linear(arrays: Arrays, columns: np.ndarray) -> np.ndarray:
    return columns @ arrays["coefficients"] + arrays["intercept"]


def _radial(arrays: Arrays, columns: np.ndarray) -> np.ndarray:
    return _linear(arrays, np.exp(-arrays["gamma"] * squared_distances(columns, arrays["centres"])))


def _candidate_probabilities(arrays: Arrays, columns: np.ndarray) -> np.ndarray:
    """The softmax of the candidates' scores and a 0 for "none of them", whose own probability is left out."""

    def linear(name: str, values: np.ndarray) -> np.ndarray:
        return np.tensordot(values, arrays[f"{name}.weight"].T, axes=1) + arrays[f"{name}.bias"]

    numeric = arrays["numeric.weight"].shape[1]
    hidden = np.concatenate([columns[..., :-numeric], linear("numeric", columns[..., -numeric:]).clip(0)], axis=-1)
    for name in takewhile(lambda name: f"{name}.weight" in arrays, (f"hidden.{index}" for index in count())):
        hidden = linear(name, hidden).clip(0)
    scores = linear("score", hidden)[..., 0]
    return np.exp(scores - np.logaddexp.reduce(scores, axis=1, initial=0.0, keepdims=True))
