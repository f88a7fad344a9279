"""A case's backbone, tokens and batches, which come out the same in every worker."""

from pathlib import Path

import numpy as np
from filelock import FileLock

from benchmarks.case import Case
from benchmarks.essays import essays
from benchmarks.sampling import sample
from benchmarks.shapes import save_shape
from finetune.model.backbones.source import BackboneSource
from finetune.model.regressor import make_batcher, new_head
from finetune.runs.files import atomic_file
from finetune.runtime.device import Compute
from finetune.tables.rows import load_rows


def prepare(case: Case, weights: bool = True) -> BackboneSource:
    """Write the case's shape and essays, unless another worker has."""
    backbone = case.config.model.backbone
    with FileLock(case.scratch / f"{case.shape}.lock"):
        if case.shape and not Path(backbone).exists():
            # Not `atomic_folder`, which would wait for gigabytes of scratch to reach the disk.
            unfinished = case.scratch / f"{case.shape}.unfinished"
            save_shape(unfinished, case.shape, case.tokenizer, weights)
            unfinished.rename(backbone)
    source = BackboneSource(backbone)
    if case.generated:
        table = Path(case.config.data.train)
        with FileLock(table.with_suffix(".lock")):
            if not table.exists():
                length = case.max_length if case.generated.full_length else None
                with atomic_file(table) as file:
                    essays(source.tokenizer, case.generated, length).to_parquet(file)
    return source


class Workload:
    def __init__(self, case: Case, weights: bool = True) -> None:
        self.case, self.config = case, case.config
        config = case.config
        self.source = prepare(case, weights)
        self.compute = Compute(config.train.precision, config.fast)
        if case.card == "t4" and self.compute.on_gpu:
            self.compute = Compute("fp16" if config.train.precision == "auto" else config.train.precision, config.fast)
            self.compute.ampere_or_later = False
        self.rows = load_rows(config.data.train, config.data, labels="required")
        self.labels = self.rows[config.data.targets].to_numpy(float)
        unit = new_head(config, self.source, len(config.data.targets)).unit
        self.batcher = make_batcher(self.rows, config, self.source, unit, case.max_length)
        self.lengths = self.batcher.encoded.lengths
        self.sample = sample(self.lengths, config.train.batch_size, case.steps)

    def tokens(self, rows: np.ndarray) -> int:
        return int(self.lengths[rows].sum())

    def warm_up(self, batches: np.ndarray, compiles: bool) -> np.ndarray:
        """Every timed batch for a contender that compiles by shape; otherwise one, to make the optimizer's state."""
        if compiles:
            return batches
        if self.compute.on_gpu:  # The largest fills the allocator's cache.
            return batches[[self.lengths[batches].max(axis=1).argmax()]]
        return np.argsort(self.lengths, kind="stable")[None, : batches.shape[1]]
