"""The published hill climb, step for step, on the rows themselves."""

import numpy as np


def mcrmse(truth, blend):
    return np.sqrt(np.nanmean((truth - blend) ** 2, axis=0)).mean()


def plain_climb(predictions, truth, loss=mcrmse, negative=True, smallest_gain=1e-6):
    """[(member, share)], and the final loss."""
    first = int(np.argmin([loss(truth, each) for each in predictions]))
    steps, blend = [(first, 1.0)], predictions[first]
    while True:
        best = (np.inf, 0, 0.0)
        for member, candidate in enumerate(predictions):
            for share in np.arange(-50 if negative else 1, 51) / 100:
                if (value := loss(truth, (1 - share) * blend + share * candidate)) < best[0]:
                    best = (value, member, share)
        if loss(truth, blend) - best[0] <= smallest_gain * abs(best[0]):
            return steps, loss(truth, blend)
        steps.append(best[1:])
        blend = (1 - best[2]) * blend + best[2] * predictions[best[1]]
