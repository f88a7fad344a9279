"""`finetune predict`: tables of any length in, and a file or a folder of scores out."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import listed
from finetune.config.outputs import PredictConfig
from finetune.console import say
from finetune.errors import user_path
from finetune.inference.corpus import score_corpus
from finetune.inference.output_file import OutputFile
from finetune.inference.overlap import overlap
from finetune.inference.pace import Pace
from finetune.inference.predictor import input_settings
from finetune.inference.sample_submission import Sample
from finetune.inference.scoring import Chunk
from finetune.inference.shards import find_inputs
from finetune.inference.stages import Stages
from finetune.runs.run import Run
from finetune.runtime.processes import Processes
from finetune.tables.sources import source_name
from finetune.tables.writers import writer_for


def predict(config: PredictConfig) -> Path:
    assert config.run is not None and config.output is not None
    run, output = Run(config.run), user_path(config.output)
    run.require_weights()
    inputs = find_inputs(config.input, output)
    if config.into_folder:
        score_corpus(run, config, inputs, output)
        return output
    writer_for(output)
    sources = [each.source for each in inputs]
    OutputFile(output).check([*sources, config.sample, *listed(input_settings(run, join=config.join).join)])
    processes = Processes()
    with processes.together():
        written = _OneFile(Stages(run, config), sources, output, processes).work(config.sample)
    say(f"Wrote {written:,} rows to {output}.")
    return output


class _OneFile:
    """Under a launcher, each process takes every so many rows, and the first one writes."""

    def __init__(self, stages: Stages, sources: list[Any], output: Path, processes: Processes) -> None:
        self._stages, self._sources, self._output, self._processes = stages, sources, output, processes
        self._sample: Sample | None = None
        self._pace = Pace(sources)

    def work(self, sample: Any) -> int:
        """Returns the number of rows written."""
        if sample is not None:
            self._follow(sample)
        with self._pace.progress:
            overlap(self._read(), self._prepare, self._score, self._write)
        return len(self._sample.order) if self._sample else self._pace.rows

    def _follow(self, source: Any) -> None:
        scoring = self._stages.scoring
        sample = self._sample = Sample(source, scoring.data, scoring.output_columns)
        scoring.id_required = bool(scoring.data.id)
        scoring.data = replace(scoring.data, id=scoring.data.id or sample.id_column)
        # A pass over the ids alone finds a mismatch before the models have worked for an hour.
        ids = (chunk.ids for chunk in scoring.read(self._sources))
        if others := sample.check(ids, source_name(self._sources)):
            say(f"Leaving out {others:,} rows whose ids are not in {sample.name}.")

    def _read(self) -> Iterator[Chunk]:
        # Processes must cut the rows alike, whatever memory each has.
        for chunk in self._stages.read(self._sources, whole=self._processes.count > 1):
            yield chunk.take(self._sample.wants(chunk.ids)) if self._sample else chunk

    def _prepare(self, chunk: Chunk) -> Callable[[], pd.DataFrame]:
        rank, count = self._processes.rank, self._processes.count
        return self._stages.scoring.prepare(chunk.take(np.arange(rank, len(chunk), count)) if count > 1 else chunk)

    def _score(self, pending: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        shares = self._processes.gather(frame := pending())
        if len(shares) > 1:
            frame = pd.concat(shares).sort_index(kind="stable", ignore_index=True)
        self._pace.advance(len(frame))
        return frame

    def _write(self, frames: Iterator[pd.DataFrame]) -> None:
        if not self._processes.is_main:
            deque(frames, maxlen=0)
            return
        with OutputFile(self._output).replacing({}) as temporary:
            writer_for(temporary)([self._sample.filled(frames)] if self._sample else frames, temporary)
