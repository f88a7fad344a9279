"""A run as a function of batches, for Ray Data's `map_batches` and for `datasets.Dataset.map`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from finetune.config.training import Fast
from finetune.errors import UserError
from finetune.inference.loaded import LoadedRun


class Scorer:
    """Gives the batch's id and `keep` columns as they came, and then the predictions, each named with `prefix`.

        ray.data.read_parquet("in").map_batches(Scorer, fn_constructor_args=["runs/base"], batch_size=1024)
        dataset.map(Scorer("runs/base", text="body"), batched=True)

    Other keywords are those of a loaded run's `predict`. The models are loaded by the first call in each process.
    """

    def __init__(
        self,
        run: "str | os.PathLike[str]",
        *,
        prefix: str = "",
        trust_code: bool = False,
        fast: Fast = "auto",
        **settings: Any,
    ) -> None:
        self._run = LoadedRun(run, trust_code, fast=fast)
        self._run.require_weights()
        self._prefix, self._config = prefix, self._run.settings(settings)
        # `datasets` names its cache after the pickled function, and must not answer for a run that was made again.
        self._fingerprint = self._run.fingerprint

    def __call__(self, batch: Any) -> Any:
        """A mapping of columns, a DataFrame or an Arrow table, and the same kind back. One row's mapping works too."""
        scoring = self._run.scoring(self._config)
        names = batch.column_names if isinstance(batch, pa.Table) else list(batch.keys())
        if lacking := [name for name in self._run.data.text if name not in names]:
            scoring.score_alone(lacking[0])
        own_id = [scoring.data.id] if scoring.id_required or scoring.data.id in names else []
        copied = list(dict.fromkeys([*filter(None, own_id), *self._config.keep]))
        outputs = {self._prefix + name: name for name in scoring.output_columns}
        if clashes := [name for name in outputs if name in names]:
            raise UserError(
                f'The batch has a column "{clashes[0]}", which the predictions would replace. '
                'Give them other names: Scorer(..., prefix="pred_").'
            )
        # A lazy batch decodes only the columns that it is asked for. Where one is missing, the error lists them all.
        wanted = list(dict.fromkeys([*copied, *scoring.input_columns, *filter(None, [scoring.data.join_on])]))
        columns = {name: batch[name] for name in (wanted if set(wanted) <= set(names) else names)}
        single = isinstance(batch, Mapping) and any(isinstance(each, str) for each in columns.values())
        rows = pd.DataFrame({name: [cells] if single else _listed(cells) for name, cells in columns.items()})
        found = self._run.apply(scoring, rows)
        result = {name: columns[name] for name in copied}
        for new, name in outputs.items():
            result[new] = found[name].tolist()[0] if single else found[name].to_numpy()
        if isinstance(batch, pa.Table):
            return pa.table(result)
        return pd.DataFrame(result, index=batch.index) if isinstance(batch, pd.DataFrame) else result


def _listed(cells: Any) -> list[Any]:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells.to_pylist()
    return cells.tolist() if isinstance(cells, np.ndarray | pd.Series) else list(cells)
