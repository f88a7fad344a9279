"""Hill climbing: start from the best member, and take the step that helps most until none does."""

from dataclasses import dataclass

import numpy as np

from finetune.ensemble.losses import Losses

SMALLEST_GAIN = 1e-6
"""As a share of the loss. Less than this does not count as helping."""

MOST_STEPS = 1000


@dataclass(frozen=True)
class Step:
    """The blend becomes `(1 - share) * blend + share * member`."""

    member: int
    share: float
    loss: float


def first_step(singles: np.ndarray) -> Step:
    return Step(int(singles.argmin()), 1.0, float(singles.min()))


def climb(losses: Losses, *, negative: bool = False, equal: bool = False) -> list[Step]:
    """Shares go in steps of 0.01 up to 0.5 or, with `equal`, are those that weight all chosen members alike."""
    singles = losses.singles()
    steps = [first_step(singles)]
    weights = weights_of(steps, len(singles))
    shares = np.array([hundredths / 100 for hundredths in range(-50 if negative else 1, 51) if hundredths])
    while len(steps) < MOST_STEPS:
        after, chosen = losses.best_steps(weights, np.array([1 / (len(steps) + 1)]) if equal else shares)
        if equal:
            after[weights > 0] = np.inf
        member, now = int(after.argmin()), steps[-1].loss
        if not np.isfinite(after[member]) or now - after[member] <= SMALLEST_GAIN * abs(after[member]):
            break
        steps.append(Step(member, float(chosen[member]), float(after[member])))
        _take(steps[-1], weights)
    return steps


def weights_of(steps: list[Step], members: int) -> np.ndarray:
    weights = np.zeros(members)
    for step in steps:
        _take(step, weights)
    return weights


def _take(step: Step, weights: np.ndarray) -> None:
    weights *= 1 - step.share
    weights[step.member] += step.share
