"""One model of a blend or a stack, as plain arrays: a linear part, and perhaps trees."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from finetune.runs.files import read_json, write_json

Tree = dict[str, list]
"""Per node: `input` (-1 in a leaf), `threshold`, `left`, `right` and `value`. Node 0 is the root."""


@dataclass
class Combiner:
    """A target's inputs are the members' predictions of that target, then the features."""

    members: list[int]  # Places in the run's list of members.
    weights: np.ndarray  # [inputs, targets]
    intercept: np.ndarray  # [targets]
    fill: np.ndarray = field(default_factory=lambda: np.zeros(0))  # [features]: stands in for an empty cell.
    trees: list[list[Tree]] = field(default_factory=list)  # For each target.

    def apply(self, predictions: np.ndarray, features: np.ndarray | None = None) -> np.ndarray:
        """predictions: [self.members, rows, targets]. features: [rows, features]. Returns [rows, targets]."""
        result = np.empty(predictions.shape[1:])
        for target in range(len(self.intercept)):
            inputs = inputs_of(predictions[:, :, target], features, self.fill)
            # Not a matrix product, whose rounding would depend on a row's neighbours.
            result[:, target] = (inputs * self.weights[:, target]).sum(1) + self.intercept[target]
            for tree in self.trees[target] if self.trees else ():
                result[:, target] += _walk(tree, inputs)
        return result

    def pruned(self) -> "Combiner":
        """The same function without the members that it never reads, which then need not be loaded."""
        read = (self.weights != 0).any(1)
        read[len(self.members) :] = True
        read[[index for trees in self.trees for tree in trees for index in tree["input"] if index >= 0]] = True
        places = np.append(read.cumsum() - 1, -1)  # A leaf's -1 stays -1.
        trees = [[tree | {"input": places[tree["input"]].tolist()} for tree in trees] for trees in self.trees]
        members = [member for member, used in zip(self.members, read, strict=False) if used]
        return replace(self, members=members, weights=self.weights[read], trees=trees)

    def save(self, folder: Path) -> None:
        write_json(folder / "model.json", asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "Combiner":
        stored = read_json(folder / "model.json")
        intercept, fill = np.array(stored["intercept"], float), np.array(stored["fill"], float)
        weights = np.array(stored["weights"], float).reshape(-1, len(intercept))
        return cls(stored["members"], weights, intercept, fill, stored["trees"])


def inputs_of(predictions: np.ndarray, features: np.ndarray | None, fill: np.ndarray) -> np.ndarray:
    """One target's [members, rows] predictions -> [rows, members + features]."""
    columns = predictions.T
    filled = columns[:, :0] if features is None else np.where(np.isnan(features), fill, features)
    return np.ascontiguousarray(np.hstack([columns, filled]))


def _walk(tree: Tree, inputs: np.ndarray) -> np.ndarray:
    column, threshold, left, right = (np.array(tree[key]) for key in ("input", "threshold", "left", "right"))
    nodes, rows = np.zeros(len(inputs), int), np.arange(len(inputs))
    for _ in column:  # No path is longer than the tree.
        if not len(rows := rows[column[nodes[rows]] >= 0]):
            break
        at = nodes[rows]
        nodes[rows] = np.where(inputs[rows, column[at]] <= threshold[at], left[at], right[at])
    return np.array(tree["value"])[nodes]
