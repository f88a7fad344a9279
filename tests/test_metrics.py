from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as reference

from finetune.config.data import Data
from finetune.errors import UserError
from finetune.metrics import METRICS, apply_thresholds, fit_thresholds
from finetune.tasks import Classes, Comparisons, Task

PER_TARGET = {
    "mcrmse": reference.root_mean_squared_error,
    "mae": reference.mean_absolute_error,
    "pearson": lambda truth, guess: stats.pearsonr(truth, guess)[0],
    "spearman": lambda truth, guess: stats.spearmanr(truth, guess)[0],
}


def graded(rows=300, targets=2, noise=0.5, seed=0):
    random = np.random.default_rng(seed)
    truth = random.binomial(4, 0.5, (rows, targets)) + 1.0
    return truth, 1.5 + truth / 2 + random.normal(0, noise / 2, truth.shape)


def kappa(truth, grades):
    return reference.cohen_kappa_score(truth, grades, labels=range(1, 6), weights="quadratic")


@pytest.mark.parametrize("name", PER_TARGET)
@pytest.mark.parametrize("offset", [0, 1e9])
def test_regression_metrics_match_the_libraries_and_skip_empty_labels(name, offset):
    truth, guess = graded()
    truth, guess = truth + offset, guess.round(1) + offset
    truth[::7, 0] = np.nan
    known = ~np.isnan(truth)
    expected = [PER_TARGET[name](truth[known[:, k], k], guess[known[:, k], k]) for k in range(2)]
    assert METRICS[name].per_target(truth, guess) == pytest.approx(expected)
    assert METRICS[name].score(truth, guess) == pytest.approx(np.mean(expected))


def test_rmse_pools_the_targets():
    assert METRICS["rmse"].score(np.array([[0, 0], [0, np.nan]]), np.array([[1, 2], [2, 50]])) == pytest.approx(3**0.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", METRICS)
def test_an_undefined_score_is_nan(name):
    truth = np.array([[0.0], [1.0], [1.0]])
    assert np.isnan(METRICS[name].score(truth[:0], truth[:0]))
    assert np.isnan(METRICS[name].score(truth * np.nan, truth))
    assert np.isnan(METRICS[name].score(truth, np.array([[0.2], [np.nan], [0.7]])))
    assert np.isnan(
        (Task if name in Task.metrics else Classes)(["y"]).summarise(name, truth, truth * np.nan, np.arange(3))["cv"]
    )


@pytest.mark.parametrize("name", ["pearson", "spearman"])
def test_a_constant_has_no_correlation(name):
    assert np.isnan(METRICS[name].score(graded()[0], np.full((300, 2), 0.1)))


@pytest.mark.parametrize("targets", [1, 3])
def test_independent_targets_are_scored_as_binary(targets):
    random = np.random.default_rng(0)
    truth, chances = random.integers(0, 2, (200, targets)).astype(float), random.random((200, targets))
    assert METRICS["log_loss"].score(truth, chances) == pytest.approx(
        reference.log_loss(truth.flat[:], chances.flat[:])
    )
    assert METRICS["accuracy"].score(truth, chances) == pytest.approx(((chances > 0.5) == truth).mean())


def test_exclusive_targets_are_one_choice_with_neither():
    random = np.random.default_rng(0)
    classes, chances = random.integers(0, 3, 200), random.dirichlet([1, 1, 1], 200)
    truth = np.eye(3)[classes][:, :2]
    task = Task.of(pd.DataFrame(truth, columns=["a", "b"]), Data(targets=["a", "b"]))
    assert task.metric("log_loss").score(truth, chances[:, :2]) == pytest.approx(reference.log_loss(classes, chances))
    assert task.metric("accuracy").score(truth, chances[:, :2]) == pytest.approx((chances.argmax(1) == classes).mean())


def test_a_fold_that_happens_to_look_exclusive_is_still_binary():
    truth, folds = np.array([[1.0, 1], [0, 0], [1, 0], [0, 1]]), np.array([0, 0, 1, 1])
    task = Task.of(pd.DataFrame(truth, columns=["a", "b"]), Data(targets=["a", "b"]))
    scores = task.summarise("log_loss", truth, np.where(truth, 0.8, 0.3), folds)["folds"]
    assert scores["1"] == pytest.approx(-np.log([0.8, 0.7]).mean())


def test_log_loss_is_finite_outside_zero_and_one():
    assert METRICS["log_loss"].score(np.array([[1.0], [0], [1]]), np.array([[1.3], [-0.2], [-1]])) == pytest.approx(
        -np.log(1e-15) / 3
    )


@pytest.mark.parametrize("count", [2, 4])
def test_the_metrics_of_classes_match_scikit_learn(count):
    random = np.random.default_rng(0)
    classes, chances = random.integers(0, count, 200), random.integers(1, 6, (200, count))  # So that some tie.
    chances = (chances + 2 * np.eye(count)[classes]) / (chances.sum(1, keepdims=True) + 2)
    truth, task = np.eye(count)[classes], Classes(list("abcd"[:count]), True)
    expected = {
        "log_loss": reference.log_loss(classes, chances),
        "accuracy": reference.accuracy_score(classes, chances.argmax(1)),
        "f1": reference.f1_score(classes, chances.argmax(1), average="macro"),
        "auc": reference.roc_auc_score(truth, chances),
    }
    assert {name: task.metric(name).score(truth, chances) for name in task.metrics} == pytest.approx(expected)
    soft = random.dirichlet(np.ones(count), 200)
    crossed = stats.entropy(soft, axis=1) + stats.entropy(soft, chances, axis=1)
    assert task.metric("log_loss").score(soft, chances) == pytest.approx(crossed.mean())


def test_the_metrics_of_comparisons_match_scikit_learn():
    random = np.random.default_rng(0)
    votes, chances, task = random.integers(0, 2, (200, 3)), random.random((200, 1)), Comparisons(["wins"])
    shares, each = votes.mean(1, keepdims=True), chances.repeat(3)
    expected = {
        "accuracy": reference.accuracy_score(votes.ravel(), each > 0.5),
        "log_loss": reference.log_loss(votes.ravel(), each),
        "auc": reference.roc_auc_score(shares > 0.5, chances),
    }
    assert {name: task.metric(name).score(shares, chances) for name in task.metrics} == pytest.approx(expected)


def test_kappa_matches_scikit_learn():
    truth, guess = graded(targets=1)
    assert METRICS["qwk"].score(truth, guess) == pytest.approx(kappa(truth[:, 0], guess[:, 0].round()))


@pytest.mark.parametrize("seed", range(5))
def test_thresholds_are_the_best_of_all(seed):
    random = np.random.default_rng(seed)
    truth = random.permutation([1.0, 2, 3, 4] * 3)
    guess = truth / 2 + random.normal(0, 0.5, 12)
    every = combinations_with_replacement([-np.inf, *np.sort(guess)], 3)
    best = max(METRICS["qwk"].score(truth[:, None], 1.0 + np.searchsorted(cuts, guess)[:, None]) for cuts in every)
    assert kappa(truth, apply_thresholds(fit_thresholds(truth, guess), guess)) == pytest.approx(best)


def test_thresholds_never_see_the_fold_that_they_score():
    (truth, guess), folds = graded(), np.arange(300) % 3
    changed = np.where(folds[:, None] == 0, 6 - truth, truth)
    before, after = (METRICS["qwk"].decide(labels, guess, folds) for labels in (truth, changed))
    assert (before[folds == 0] == after[folds == 0]).all()
    assert (before[folds == 1] != after[folds == 1]).any()


def test_thresholds_help_on_new_rows_but_find_no_skill_in_noise():
    truth, guess = graded(rows=600)
    summary = Task(["a", "b"]).summarise("qwk", truth[:300], guess[:300], np.arange(300) % 5)
    rounded = METRICS["qwk"].score(truth[300:], guess[300:])
    assert METRICS["qwk"].score(truth[300:], guess[300:], thresholds=summary["thresholds"]) > rounded + 0.05

    honest, in_sample = [], []
    for seed in range(60):
        truth, noise = graded(60, 1, seed=seed)[0], graded(60, 1, seed=100 + seed)[1]
        summary = Task(["a"]).summarise("qwk", truth, noise, np.arange(60) % 5)
        honest.append(summary["cv"])
        in_sample.append(METRICS["qwk"].score(truth, noise, thresholds=summary["thresholds"]))
    assert np.mean(honest) < 0.03 < 0.08 < np.mean(in_sample)


def test_the_summary_scores_only_predicted_folds_against_their_training_mean():
    truth = np.array([[1.0], [3], [5], [np.nan], [7], [12]])
    guess = np.array([[2.0], [4], [8], [0], [np.nan], [100]])
    summary = Task(["y"]).summarise("mae", truth, guess, np.array([0, 0, 1, 1, 2, -1]))
    assert summary["folds"] == {"0": 1, "1": 3}
    assert summary["cv"] == summary["targets"]["y"] == pytest.approx(5 / 3)
    assert summary["baseline"] == pytest.approx((7 + 5 + 0.75) / 3)
    assert summary["others"]["rmse"] == pytest.approx((11 / 3) ** 0.5)


@pytest.mark.parametrize(("name", "message"), [("log_loss", "holds 2"), ("accuracy", "0 or 1"), ("qwk", "200 diff")])
def test_labels_that_the_metric_cannot_score_are_refused(name, message):
    METRICS[name].check_labels(np.array([[0], [1], [np.nan]]), ["y"])
    with pytest.raises(UserError, match=message):
        METRICS[name].check_labels(np.arange(200.0)[:, None], ["y"])
