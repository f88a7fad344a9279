"""`finetune predict`: a table of any length in, a file of scores out."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from finetune.config.data import Data, listed
from finetune.config.outputs import PredictConfig
from finetune.console import say
from finetune.errors import user_path
from finetune.inference.output_file import OutputFile
from finetune.inference.predictor import (
    CHUNK_ROWS,
    PredictOptions,
    Predictor,
    input_settings,
    predictor_for,
    read_input,
)
from finetune.inference.sample_submission import Sample
from finetune.runs.results import prediction_frame
from finetune.runs.run import Run
from finetune.runtime.processes import Processes
from finetune.tables.sources import source_name
from finetune.tables.writers import writer_for


def predict(config: PredictConfig) -> Path:
    assert config.run is not None and config.output is not None
    run, output = Run(config.run), user_path(config.output)
    run.require_weights()
    write = writer_for(output)
    data = input_settings(run, join=config.join, encoding=config.encoding, columns=config.columns)
    OutputFile(output).check([*listed(config.input), config.sample, *listed(data.join)])
    processes = Processes()
    with processes.together():
        job = _Job(config, run, data, processes)
        if processes.is_main:
            with OutputFile(output).replacing({}) as temporary:
                write(job.frames(), temporary)
        else:
            deque(job.frames(), maxlen=0)
    say(f"Wrote {job.written:,} rows to {output}.")
    return output


class _Job:
    def __init__(self, config: PredictConfig, run: Run, data: Data, processes: Processes) -> None:
        self.source, self.task, self.processes, self.written = config.input, run.task, processes, 0
        self.sample = None if config.sample is None else Sample(config.sample, data)
        self.data = replace(data, id=config.id or data.id or (self.sample.id_column if self.sample else None))
        self.id_required = bool(config.id or (self.sample and data.id))
        # One model is held at a time, so a run that has only one never needs to load it again.
        single = run.origin.kind == "train" and len(run.predicting_models) == 1
        self.predictor: Predictor = predictor_for(run, PredictOptions(config.trust_code, config.fast, resident=single))

    def frames(self) -> Iterator[pd.DataFrame]:
        data, chunks = read_input(self.source, self.data, self.predictor, id_required=self.id_required)
        if data.id != self.data.id:
            say(f'{source_name(self.source)} has no column "{self.data.id}", so its rows are numbered from 0.')
        if (sample := self.sample) is None:
            for rows in chunks:
                yield prediction_frame(rows[data.id_column], self._predict(rows), self.task)
            return
        # A pass over the ids alone finds a mismatch before the models have worked for an hour.
        if others := sample.check((rows[data.id_column] for rows in chunks), source_name(self.source)):
            say(f"Leaving out {others:,} rows whose ids are not in {sample.name}.")
        for rows in read_input(self.source, data, self.predictor)[1]:
            places = sample.places(rows[data.id_column])
            sample.values[places[places >= 0]] = self._predict(rows[places >= 0].reset_index(drop=True))
        self.written = len(sample.order)
        yield sample.filled()

    def _predict(self, rows: pd.DataFrame) -> np.ndarray:
        """Under a launcher, each process takes every so many rows."""
        rank, count = self.processes.rank, self.processes.count
        result = np.empty((len(rows), len(self.task.outputs)))
        own = self.predictor.predict(rows.iloc[rank::count].reset_index(drop=True))
        for process, values in enumerate(self.processes.gather(own)):
            result[process::count] = values
        self.written += len(rows)
        if len(rows) == CHUNK_ROWS:
            say(f"Scored {self.written:,} rows.")
        return result
