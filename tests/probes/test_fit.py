"""Every head against scikit-learn, or against refitting in a plain loop."""

import numpy as np
import pytest
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer, StandardScaler
from sklearn.svm import SVR

from finetune.config.probes import Head
from finetune.probes.fit import fit_head
from finetune.probes.ridge import Labels, fit_features
from finetune.probes.stored_heads import Inputs, apply_head

SHAPES = {"wide": (60, 90), "tall": (90, 12)}
NEW = 15


def problem(rows, width, seed=0):
    """Columns on many scales, with NEW more rows than are trained on, and two targets with unequal noise."""
    random = np.random.default_rng(seed)
    hidden = random.normal(size=(rows + NEW, 4))
    columns = hidden @ random.normal(size=(4, width)) + random.normal(size=(rows + NEW, width))
    columns = columns * random.uniform(0.1, 10, width) + random.normal(size=width)
    values = hidden[:rows, :2] + random.normal(size=(rows, 2)) * [0.1, 2] + [3, -40]
    return columns.astype(np.float32).astype(float), values


def fit(head, columns, values, weights=None, blocks=None, features=None):
    """The arrays, and predictions for the rows that have no labels."""
    count = len(values)
    inputs = Inputs(columns[:, None].astype(np.float32), np.zeros((len(columns), 0)) if features is None else features)
    labels = Labels(
        values, np.ones(count) if weights is None else weights, np.arange(count) if blocks is None else blocks
    )
    arrays = fit_head(head, inputs, np.arange(count), labels, np.random.default_rng(0))
    return arrays, apply_head(head.kind, arrays, inputs, np.arange(count, len(columns)))


def standardised(columns):
    scaler = StandardScaler().fit(columns[:-NEW])
    return scaler.transform(columns[:-NEW]), scaler.transform(columns[-NEW:])


def uneven_weights(count):
    weights = np.random.default_rng(1).uniform(0.2, 3, count)
    return weights / weights.mean()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_ridge_and_its_choice_of_penalty_match_scikit_learn(shape):
    columns, values = problem(*SHAPES[shape])
    weights, penalties = uneven_weights(len(values)), list(np.logspace(-1, 4, 11))
    train, new = standardised(columns)
    expected = RidgeCV(penalties, alpha_per_target=True).fit(train, values, sample_weight=weights)
    arrays, found = fit(Head(penalty=penalties), columns, values, 1000 * weights)
    assert list(arrays["penalty"]) == list(expected.alpha_)
    assert arrays["penalty"][0] < arrays["penalty"][1]
    assert_close(found, expected.predict(new))


@pytest.mark.parametrize("penalty", [1e-3, 1.0])
def test_kernel_ridge_matches_scikit_learn(penalty):
    columns, values = problem(80, 20)
    train, new = standardised(columns)
    kernel = rbf_kernel(train, gamma=0.5 / 20)
    centerer = KernelCenterer().fit(kernel)
    model = KernelRidge(alpha=penalty, kernel="precomputed").fit(centerer.transform(kernel), values - values.mean(0))
    expected = model.predict(centerer.transform(rbf_kernel(new, train, gamma=0.5 / 20))) + values.mean(0)
    assert_close(fit(Head("kernel", penalty=[penalty], gamma=[0.5]), columns, values)[1], expected)


def test_nystrom_matches_scikit_learn_on_the_same_landmarks():
    columns, values = problem(200, 10)
    weights = uneven_weights(200)
    arrays, found = fit(
        Head("kernel", penalty=[0.3], gamma=[1], exact_rows=199, landmarks=30), columns, values, weights
    )
    assert arrays["centres"].shape == (30, 10)
    train, new = standardised(columns)
    nystrom = Nystroem(gamma=0.1, n_components=30).fit(arrays["centres"].astype(float))
    model = Ridge(0.3).fit(nystrom.transform(train), values, sample_weight=weights)
    assert_close(found, model.predict(nystrom.transform(new)))


def test_nystrom_with_every_row_is_the_exact_head_even_with_duplicates():
    columns, values = problem(70, 10)
    columns[:10] = columns[10:20]
    weights = uneven_weights(70)
    exact, approximate = (fit(Head("kernel", exact_rows=limit), columns, values, weights)[1] for limit in (70, 69))
    assert_close(approximate, exact)


@pytest.mark.parametrize("scaling", ["standard", "unit"])
def test_svr_matches_scikit_learn(scaling):
    columns, values = problem(80, 20)
    weights = uneven_weights(80)
    train, new = standardised(columns) if scaling == "standard" else (columns[:-NEW], columns[-NEW:])
    found = fit(Head("svr", scaling), columns, values * 1e5, weights)[1] / 1e5
    for target, column in zip(values.T, found.T, strict=True):
        model = SVR().fit(train, (target - target.mean()) / target.std(), sample_weight=weights)
        # libsvm stops at a tolerance of 1e-3.
        np.testing.assert_allclose(column, model.predict(new) * target.std() + target.mean(), atol=5e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_held_out_error_is_that_of_refitting_without_each_block(shape):
    columns, values = problem(*SHAPES[shape])
    count = len(values)
    weights = uneven_weights(count)
    sizes = [1, 1, 1, 2, 2, 5, 20, count - 32]
    blocks = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    errors = np.zeros_like(values)
    for block in np.unique(blocks):
        out = blocks == block
        model = Ridge(7.0).fit(columns[:count][~out], values[~out], sample_weight=weights[~out])
        errors[out] = model.predict(columns[:count][out]) - values[out]
    expected = weights @ errors**2 / (weights @ (values - weights @ values / count) ** 2)
    found = fit_features(lambda rows: columns[rows], Labels(values, weights, blocks), [7.0]).error
    np.testing.assert_allclose(found, expected, rtol=1e-7)


@pytest.mark.parametrize("kind", ["ridge", "kernel"])
def test_duplicates_do_not_talk_the_head_into_memorising_noise(kind):
    random = np.random.default_rng(0)
    blocks = np.repeat(np.arange(60), 2)
    columns = np.vstack([random.normal(size=(60, 80))[blocks], random.normal(size=(200, 80))])
    values = random.normal(size=(60, 1))[blocks]
    respected, ignored = (fit(Head(kind, gamma=[1 / 16]), columns, values, blocks=each) for each in (blocks, None))
    assert respected[0]["penalty"] > 1000 * ignored[0]["penalty"]
    assert respected[1].std() < ignored[1].std() / 2


def test_the_kernel_width_follows_the_data():
    random = np.random.default_rng(0)
    columns = random.uniform(-2, 2, (300, 2))
    straight, wavy = columns[:200, :1], np.sin(4 * columns[:200, :1])
    noise = random.normal(0, 0.1, (200, 1))
    assert fit(Head("kernel"), columns, straight + noise)[0]["gamma"] < fit(Head("kernel"), columns, wavy)[0]["gamma"]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("head", [Head(), Head("kernel", gamma=[1])], ids=["ridge", "kernel"])
def test_a_missing_label_is_left_out_of_its_own_target_only(shape, head):
    columns, values = problem(*SHAPES[shape])
    gaps = values.copy()
    gaps[::3, 0] = np.nan
    found = fit(head, columns, gaps)[1]
    assert_close(found[:, 1], fit(head, columns, values)[1][:, 1])
    # A weight near 0 removes a row too, and leaves the scaling as it is.
    weights = np.where(np.isnan(gaps[:, 0]), 1e-12, 1.0)
    arrays = fit(head, columns, gaps)[0]
    same = Head(head.kind, gamma=head.gamma, penalty=[arrays["penalty"][0] / weights.mean()])
    assert_close(found[:, 0], fit(same, columns, values, weights)[1][:, 0])


@pytest.mark.parametrize("kind", ["ridge", "kernel", "svr"])
def test_rows_outside_training_change_nothing(kind):
    columns, values = problem(40, 8)
    moved = np.vstack([columns[:-NEW], 100 + 50 * columns[-NEW:]])
    first, second = (fit(Head(kind), each, values)[0] for each in (columns, moved))
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])


@pytest.mark.parametrize("kind", ["ridge", "kernel", "svr"])
@pytest.mark.parametrize("rows", [1, 2, 20])
def test_with_nothing_to_learn_from_the_prediction_is_the_label(kind, rows):
    assert_close(fit(Head(kind), np.ones((rows + NEW, 5)), np.full((rows, 1), 7.0))[1], 7.0)


def test_a_dimension_that_only_rounding_moves_is_ignored():
    columns, values = problem(50, 6)
    rounding = 1 + 2e-7 * np.random.default_rng(0).integers(2, size=(len(columns), 1))
    assert_close(fit(Head(), np.hstack([columns, rounding]), values)[1], fit(Head(), columns, values)[1])


@pytest.mark.parametrize("kind", ["ridge", "kernel", "svr"])
def test_one_feature_is_heard_among_thousands_of_dimensions(kind):
    random = np.random.default_rng(0)
    signal = random.normal(size=(200, 1))
    found = fit(Head(kind), random.normal(size=(200, 2000)), signal[:150], features=1.7e9 + 100 * signal)[1]
    assert np.sqrt(np.mean((found - signal[150:]) ** 2)) < 0.4


def test_a_long_table_is_read_a_fixed_number_of_times_in_bounded_chunks():
    random = np.random.default_rng(0)
    count, asked = 100_000, []
    columns, slopes = random.normal(size=(count, 8)), random.normal(size=(8, 1))
    labels = Labels(
        columns @ slopes + random.normal(size=(count, 1)), np.ones(count), random.integers(count, size=count)
    )
    solution = fit_features(lambda rows: asked.append(len(rows)) or columns[rows], labels, None)
    np.testing.assert_allclose(solution.coefficients, slopes, atol=0.02)
    assert max(asked) <= 2048
    assert sum(asked) <= 3 * count + 1
