"""A blend's or a stack's models as plain arrays, and predicting with them. A member with no weight is never opened."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from finetune.config.ensemble import Features
from finetune.ensemble.features import compute_features
from finetune.errors import UserError
from finetune.inference.predictor import Pending, PredictOptions, Predictor, predictor_for
from finetune.inference.residents import loading
from finetune.runs.files import FINAL, read_json, write_json
from finetune.runs.run import Run
from finetune.tasks import Task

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
    # [targets, members, quantiles] of the members' predictions, where their ranks are what is weighted.
    quantiles: list[list[list[float]]] = field(default_factory=list)

    def apply(
        self, predictions: np.ndarray, features: np.ndarray | None = None, task: Task | None = None
    ) -> np.ndarray:
        """predictions: [self.members, rows, targets]. features: [rows, features]. Returns [rows, targets]."""
        result = np.empty(predictions.shape[1:])
        for target in range(len(self.intercept)):
            inputs = inputs_of(predictions[:, :, target], features, self.fill)
            if self.quantiles:
                inputs = _by_rank(inputs, np.array(self.quantiles[target]))
            # Not a matrix product, whose rounding would depend on a row's neighbours.
            result[:, target] = (inputs * self.weights[:, target]).sum(1) + self.intercept[target]
            if self.trees:
                for tree in self.trees[target]:
                    result[:, target] += _walk(tree, inputs)
        # A weighted mean of probabilities needs no mending.
        return task.possible(result, predictions) if task and (self.trees or self.intercept.any()) else result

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
        return cls(stored["members"], weights, intercept, fill, stored["trees"], stored.get("quantiles", []))


def inputs_of(predictions: np.ndarray, features: np.ndarray | None, fill: np.ndarray) -> np.ndarray:
    """One target's [members, rows] predictions -> [rows, members + features]."""
    columns = predictions.T
    filled = columns[:, :0] if features is None else np.where(np.isnan(features), fill, features)
    return np.ascontiguousarray(np.hstack([columns, filled]))


def _by_rank(predictions: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """[rows, members] as ranks, stretched to the mean and spread of the members' own predictions."""
    ranks, far = np.linspace(0, 1, quantiles.shape[1]), 1e6
    ranks = np.concatenate([[-far], ranks, [1 + far]])  # Beyond the ends, order is still kept.
    columns = []
    for values, knots in zip(predictions.T, quantiles, strict=True):
        reach = far * np.ptp(knots)
        columns.append(np.interp(values, np.concatenate([[knots[0] - reach], knots, [knots[-1] + reach]]), ranks))
    return quantiles.mean() + (np.column_stack(columns) - 0.5) * np.sqrt(12) * quantiles.mean(0).std()


def _walk(tree: Tree, inputs: np.ndarray) -> np.ndarray:
    """inputs: [rows, members + features]. Returns [rows]: the value of each row's leaf."""
    column, threshold, left, right = (np.array(tree[key]) for key in ("input", "threshold", "left", "right"))
    nodes, rows = np.zeros(len(inputs), int), np.arange(len(inputs))
    for _ in column:  # No path is longer than the tree.
        if not len(rows := rows[column[nodes[rows]] >= 0]):
            break
        at = nodes[rows]
        nodes[rows] = np.where(inputs[rows, column[at]] <= threshold[at], left[at], right[at])
    return np.array(tree["value"])[nodes]


class EnsemblePredictor(Predictor):
    def __init__(self, run: Run, options: PredictOptions) -> None:
        self.run, self.options = run, options
        self.features = Features(**run.config["features"]) if "features" in run.config else None
        self._combiners: dict[str, Combiner] = {}
        self._members: dict[int, tuple[Run, Predictor]] = {}
        # Opened now, so that a member that cannot predict is refused before any other has worked.
        needed = [self._member(index)[1] for index in self._combiner(FINAL).members]
        self.numeric = list(dict.fromkeys(name for each in needed for name in each.numeric))
        self.extra = list(dict.fromkeys(name for each in needed for name in each.extra))
        self.spans = [span for each in needed for span in each.spans]

    def prepare(self, rows: pd.DataFrame, models: Sequence[str] | None = None) -> Pending:
        parts = [self._prepare_model(rows, model) for model in models or [FINAL]]
        return lambda: np.mean([part() for part in parts], axis=0)

    def _prepare_model(self, rows: pd.DataFrame, model: str) -> Pending:
        combiner = self._combiner(model)
        members = [self._prepare_member(index, rows, None if model == FINAL else model) for index in combiner.members]
        features = compute_features(rows, self.features) if self.features else None
        shape = (len(members), len(rows), len(self.run.task.outputs))
        alone = self.run.task.compares and self.run.data.text[1] not in rows
        if alone and combiner.trees:
            raise UserError(f"The trees of {self.run} read pairs, so it cannot score single texts. Use a blend.")
        task = None if alone else self.run.task
        return lambda: combiner.apply(np.reshape([member() for member in members], shape), features, task)

    def _prepare_member(self, index: int, rows: pd.DataFrame, model: str | None) -> Pending:
        member, predictor = self._member(index)
        ours, theirs = self.run.data, member.data
        # A comparison's second text may be left out, to score the first alone.
        texts = theirs.text_columns[:-1] if member.task.compares else theirs.text_columns
        for name in (*texts, *theirs.features, *predictor.numeric, *predictor.extra):
            if name not in rows:
                raise UserError(f'{member}, a member of {self.run}, needs the column "{name}". Add it to the table.')
        if theirs.id_column not in rows and ours.id_column in rows:
            rows = rows.assign(**{theirs.id_column: rows[ours.id_column]})
        places = [member.task.outputs.index(name) for name in self.run.task.outputs]
        if self.options.residents.crowded:  # Memory is short, so the members' tokens take turns too.
            pending: Pending = partial(predictor.predict, rows, model)
        else:
            pending = predictor.prepare(rows, [model] if model else None)
        return lambda: pending()[:, places]

    @loading()
    def _combiner(self, model: str) -> Combiner:
        if model not in self._combiners:
            self._combiners[model] = Combiner.load(self.run.path / model)
        return self._combiners[model]

    @loading()
    def _member(self, index: int) -> tuple[Run, Predictor]:
        if index not in self._members:
            member = self.run.source("members", index)
            self._members[index] = member, predictor_for(member, self.options)
        return self._members[index]
