import numpy as np
import pytest

from finetune.ensemble.blend import Blender, Method
from finetune.ensemble.members import Splits
from finetune.metrics import METRICS
from tests.ensemble.plain_climb import mcrmse, plain_climb

ALL = tuple(range(5))


def blender_of(predictions, truth, metric="mcrmse", folds=5):
    return Blender(METRICS[metric], predictions, truth, Splits(np.arange(len(truth)) % folds))


def correlated(seed, rows=100):
    """Members that share part of their error, so that a negative weight pays."""
    random = np.random.default_rng(seed)
    truth, shared = random.normal(size=(2, rows, 2))
    own = random.normal(size=(4, rows, 2))
    return truth + shared * np.array([0.5, 0.6, 0.7, 1.5])[:, None, None] + 0.4 * own, truth


@pytest.mark.parametrize("negative", [False, True])
@pytest.mark.parametrize("metric", ["mcrmse", "rmse", "pearson", "mae", "log_loss"])
def test_the_climb_takes_the_published_steps(metric, negative):
    predictions, truth = correlated(len(metric))
    if metric == "log_loss":
        predictions, truth = 0.05 + 0.9 / (1 + np.exp(-4 * predictions)), 1.0 * (truth > 0)
    else:
        predictions, truth = 1e5 * predictions + 1e6, 1e5 * truth + 1e6
    truth[::7, 0] = np.nan
    sign = -1 if metric == "pearson" else 1
    steps, loss = plain_climb(predictions, truth, lambda *pair: sign * METRICS[metric].score(*pair), negative)
    fit = blender_of(predictions, truth, metric).fit(Method("climb", negative), ALL)
    assert len(steps) > 1
    assert [(step.member, step.share) for step in fit.climbs[0]] == steps
    assert sign * METRICS[metric].score(truth, np.einsum("mt,mrt->rt", fit.weights, predictions)) == pytest.approx(loss)
    assert (fit.weights < 0).any() == negative


def test_equal_weights_add_the_member_that_helps_the_mean_most():
    predictions, truth = correlated(0)
    chosen = []
    while rest := [member for member in range(4) if member not in chosen]:
        loss, member = min((mcrmse(truth, predictions[[*chosen, each]].mean(0)), each) for each in rest)
        if chosen and loss >= mcrmse(truth, predictions[chosen].mean(0)):
            break
        chosen.append(member)
    fit = blender_of(predictions, truth).fit(Method("equal"), ALL)
    assert 1 < len(chosen) < 4
    assert [step.member for step in fit.climbs[0]] == chosen
    np.testing.assert_allclose(fit.weights[chosen], 1 / len(chosen))


@pytest.mark.parametrize("seed", range(5))
def test_the_default_nears_the_optimal_weights_for_independent_errors(seed):
    random = np.random.default_rng(seed)
    sigmas, truth = random.uniform(0.4, 1.2, 8), random.normal(size=(4000, 2))
    predictions = truth + random.normal(size=(8, 4000, 2)) * sigmas[:, None, None]
    optimal = mcrmse(truth, np.tensordot(sigmas**-2 / (sigmas**-2).sum(), predictions, 1))
    assert mcrmse(truth, nested(blender_of(predictions, truth))) < 1.01 * optimal


def nested(blender):
    oof = np.empty(blender.truth.shape)
    for (_, blocks), fold in zip(blender.splits.models(), blender.splits.numbers, strict=False):
        rows = np.flatnonzero(blender.splits.folds == fold)
        oof[rows] = blender.blend(blender.fit(blender.choose(blocks), blocks).weights, rows)
    return oof


@pytest.mark.parametrize("folds", [2, 3, 5, 8])
def test_the_default_takes_a_small_real_gain(folds):
    gains = []
    for seed in range(3):
        random = np.random.default_rng(seed)
        truth, shared = random.normal(size=(2, 1800, 6))
        own = random.normal(size=(5, 1800, 6)) * np.array([0.2, 0.22, 0.3, 0.33, 0.5])[:, None, None]
        predictions = truth + shared + own
        oof = nested(blender_of(predictions, truth, folds=folds))
        gains.append(1 - mcrmse(truth, oof) / min(mcrmse(truth, each) for each in predictions))
    assert min(gains) > 0.008  # The optimal weights gain 1.3%.


def test_the_default_is_the_simplest_method_that_does_as_well():
    random = np.random.default_rng(0)
    truth = random.normal(size=(3000, 2))
    errors = random.normal(size=(3, 3000, 2))
    cases = {
        "best": errors[:1] + errors * np.array([0, 1, 1])[:, None, None],
        "mean": errors,
        "equal": np.stack([errors[0], errors[1], errors[0] + errors[1] + errors[2]]),
        "climb": errors * np.array([1, 2, 3])[:, None, None],
        "climb per_target=true": errors * np.array([[1, 3], [3, 1], [2, 2]])[:, None],
    }
    assert {name: str(blender_of(truth + each, truth).choose(ALL)) for name, each in cases.items()} == {
        name: name for name in cases
    }


def test_few_folds_are_cut_without_parting_a_group():
    units = np.arange(120) // 4
    splits = Splits(np.where(units < 2, -1, units % 2 + 1), units)
    assert all(len(set(splits.blocks[units == unit])) == 1 for unit in set(units))
    for name, blocks in splits.models():
        assert f"fold-{splits.folds[splits.rows(blocks)][0]}" != name and -1 not in splits.folds[splits.rows(blocks)]
        assert len(splits.inner(blocks)) >= 3
        assert all(sorted(fitted + held) == list(blocks) for fitted, held in splits.inner(blocks))
