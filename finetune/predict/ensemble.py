"""Applies a blend or a stack. A member that has no weight is never opened."""

import numpy as np
import pandas as pd

from finetune.config.ensemble import Features
from finetune.errors import UserError
from finetune.predict import dispatch
from finetune.predict.combiner import Combiner
from finetune.predict.features import compute_features
from finetune.predict.options import PredictOptions
from finetune.runs.places import FINAL
from finetune.runs.run import Run


class Predictor:
    def __init__(self, run: Run, options: PredictOptions) -> None:
        self.run, self.options = run, options
        self.features = Features(**run.config["features"]) if run.kind == "stack" else None
        self._combiners: dict[str, Combiner] = {}
        self._members: dict[int, tuple[Run, dispatch.Predictor]] = {}
        # Opened now, so that a member that cannot predict is refused before any other has worked.
        needed = [self._member(index)[1] for index in self._combiner(FINAL).members]
        self.numeric = list(dict.fromkeys(name for each in needed for name in each.numeric))
        self.extra = list(dict.fromkeys(name for each in needed for name in each.extra))

    def predict(self, rows: pd.DataFrame, model: str | None = None) -> np.ndarray:
        combiner = self._combiner(model or FINAL)
        predictions = np.empty((len(combiner.members), len(rows), len(self.run.data.targets)))
        for place, index in enumerate(combiner.members):
            predictions[place] = self._predict_member(index, rows, None if model == FINAL else model)
        return combiner.apply(predictions, compute_features(rows, self.features) if self.features else None)

    def _predict_member(self, index: int, rows: pd.DataFrame, model: str | None) -> np.ndarray:
        member, predictor = self._member(index)
        ours, theirs = self.run.data, member.data
        for name in (*theirs.text_columns, *theirs.features, *predictor.numeric, *predictor.extra):
            if name not in rows:
                raise UserError(f'{member}, a member of {self.run}, needs the column "{name}". Add it to the table.')
        if theirs.id_column not in rows and ours.id_column in rows:
            rows = rows.assign(**{theirs.id_column: rows[ours.id_column]})
        return predictor.predict(rows, model)[:, [theirs.targets.index(name) for name in ours.targets]]

    def _combiner(self, model: str) -> Combiner:
        if model not in self._combiners:
            self._combiners[model] = Combiner.load(self.run.path / model)
        return self._combiners[model]

    def _member(self, index: int) -> tuple[Run, dispatch.Predictor]:
        if index not in self._members:
            member = self.run.source("members", index)
            self._members[index] = member, dispatch.predictor_for(member, self.options)
        return self._members[index]
