"""A run made ready for a long input: its models stay loaded, and rows come in parts that keep every stage busy."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from finetune.config.outputs import PredictConfig
from finetune.console import say
from finetune.inference.kept_types import KeptTypes
from finetune.inference.overlap import overlap
from finetune.inference.pace import Pace
from finetune.inference.predictor import Pending, PredictOptions, predictor_for
from finetune.inference.scoring import CHUNK_ROWS, Chunk, Scoring
from finetune.runs.run import Run
from finetune.tables.sources import source_name
from finetune.trust.evidence import Evidence

# For each device: about 30 full passes. Nothing overlaps the first part's tokenising, so a part should be no larger.
PART_CHARACTERS = {"cpu": 1 << 18, "cuda": 1 << 22}


class Stages:
    def __init__(self, run: Run, config: PredictConfig) -> None:
        from finetune.inference.passes import devices

        options = PredictOptions(config.trust_code, config.fast)
        self.evidence, self._residents = Evidence(run), options.residents
        self.scoring = Scoring(run, predictor_for(run, options), config, self.evidence)
        self.characters = sum(PART_CHARACTERS[device.type] for device in devices())
        self._told = False

    def read(self, source: Any, *, whole: bool = False) -> Iterator[Chunk]:
        """With `whole`, and where the models take turns in memory, chunks are not cut into parts."""
        config = self.scoring.config
        # A shard's output has the shard's own format.
        parquet = str(source if config.into_folder else config.output).lower().endswith(".parquet")
        kept = KeptTypes(self.scoring, (source if isinstance(source, list) else [source]) if parquet else [])
        for chunk in map(kept.apply, self.scoring.read(source)):
            if chunk.numbered and self.scoring.data.id and not self._told:
                say(f'{source_name(source)} has no column "{self.scoring.data.id}", so its rows are numbered from 0.')
                self._told = True
            yield from [chunk] if whole else self._parts(chunk)

    def predictions(self, table: Chunk) -> np.ndarray:
        """[rows, outputs], unrounded, for rows that are all in memory."""
        scoring, pace, found = self.scoring, Pace([table]), list[np.ndarray]()

        def score(pending: Pending) -> np.ndarray:
            pace.advance(len(predictions := pending()))
            return predictions

        chunks = (table.take(slice(start, start + CHUNK_ROWS)) for start in range(0, len(table), CHUNK_ROWS))
        parts = (part for chunk in chunks for part in self._parts(chunk))
        with pace.progress:
            overlap(parts, lambda part: scoring.predictor.prepare(part.rows, scoring.models), score, found.extend)
        return np.concatenate(found)

    def _parts(self, chunk: Chunk) -> Iterable[Chunk]:
        return [chunk] if self._residents.crowded else self.scoring.split(chunk, self.characters)
