"""A few batches that cost each contender, per token, what a whole epoch would."""

from dataclasses import dataclass

import numpy as np

from finetune.errors import UserError

GROUPING_POOL = 50  # The Trainer's length grouping sorts this many batches at a time.
FEWEST_SHARED_STEPS = 8


@dataclass(frozen=True)
class Sample:
    """Row numbers, [steps, batch size]."""

    shuffled: np.ndarray
    grouped: np.ndarray


def sample(lengths: np.ndarray, batch_size: int, steps: int) -> Sample:
    """Pick batches from a length-grouped epoch, evenly from short to long, and shuffle their texts for the others.

    Grouping only the timed texts would pad more than real grouping does. With very few steps, though, the grouped
    batches hold too few distinct lengths to pad like random ones, so the shuffled batches then get their own texts.
    """
    if len(lengths) < steps * batch_size:
        raise UserError(
            f"{steps} steps of {batch_size} texts need {steps * batch_size:,} rows, and the table has "
            f"{len(lengths):,}. Lower --steps or train.batch_size."
        )
    random = np.random.default_rng(0)
    epoch = _grouped_epoch(lengths, batch_size, random)
    longest = lengths[epoch].max(axis=1)
    strata = np.array_split(np.argsort(longest, kind="stable"), steps)
    grouped = epoch[[_typical(stratum, longest) for stratum in strata]]
    if steps >= FEWEST_SHARED_STEPS:
        texts = grouped.ravel()
    else:
        strata = np.array_split(np.argsort(lengths, kind="stable"), steps * batch_size)
        texts = np.array([_typical(stratum, lengths) for stratum in strata])
    return Sample(random.permutation(texts).reshape(steps, batch_size), random.permutation(grouped))


def _grouped_epoch(lengths: np.ndarray, batch_size: int, random: np.random.Generator) -> np.ndarray:
    rows = random.permutation(len(lengths))[: len(lengths) // batch_size * batch_size]
    pools = np.split(rows, range(0, len(rows), GROUPING_POOL * batch_size)[1:])
    return np.concatenate([pool[np.argsort(lengths[pool], kind="stable")] for pool in pools]).reshape(-1, batch_size)


def _typical(stratum: np.ndarray, lengths: np.ndarray) -> int:
    """The member nearest to the root mean square length, since attention costs the square."""
    own = lengths[stratum].astype(float)
    return int(stratum[np.abs(own - np.sqrt(np.mean(own**2))).argmin()])
