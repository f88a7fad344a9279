"""Slices, raters, confusion and doubtful labels, on made-up predictions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as reference

from finetune.config.data import Data
from finetune.errors import UserError
from finetune.metrics import METRICS
from finetune.reporting.bootstrap import Bootstrap
from finetune.reporting.charts import line_chart
from finetune.reporting.coverage import Coverage
from finetune.reporting.mistakes import confusion, doubtful_labels
from finetune.reporting.raters import agreement, rater_columns
from finetune.reporting.scored import Scored
from finetune.reporting.slices import Slices, slices_of
from finetune.tasks import Classes, Comparisons, Task


def scored(truth, predictions, task=None, metric="mcrmse", groups=None, **more):
    truth, predictions = (np.reshape(each, (len(each), -1)).astype(float) for each in (truth, predictions))
    task, count = task or Task(["score"]), len(truth)
    rows = pd.DataFrame({"id": np.arange(count).astype(str), "fold": np.arange(count) % 5, "topic": groups})
    group = None if groups is None else "topic"
    return Scored(task, task.metric(metric), Data(id="id"), rows, group, truth, predictions, predictions, **more)


def sliced(found, cells):
    return Slices.of(found, {"by": slices_of("by", pd.Series(cells))})


def test_a_planted_bias_is_found_and_the_figures_are_those_by_hand():
    random = np.random.default_rng(0)
    truth, cells = random.normal(1000, 1, 900), np.array(["a", "b", "c"])[np.arange(900) % 3]
    predictions = truth + random.normal(0, 0.5, 900) + 0.25 * (cells == "b")
    slices, own = sliced(scored(truth, predictions), cells), cells == "b"
    row, errors = slices.frame.set_index("slice").loc["b"], predictions - truth
    assert row["score"] == pytest.approx(reference.root_mean_squared_error(truth[own], predictions[own]))
    assert row["smd"] == pytest.approx(errors[own].mean() / np.sqrt((truth[own].var() + predictions[own].var()) / 2))
    assert row[["bias_low", "bias_high"]].tolist() == pytest.approx(
        stats.ttest_1samp(errors[own], 0).confidence_interval(), abs=0.004
    )
    welch = stats.ttest_ind(errors[own], errors[~own], equal_var=False).confidence_interval()
    assert row[["gap_low", "gap_high"]].tolist() == pytest.approx(welch, abs=0.005)
    assert row["differs"] and slices.findings()[1].startswith("by = b: score is predicted 0.3")


@pytest.mark.parametrize(("size", "grouped"), [(6, False), (40, False), (40, True)])
def test_one_random_slice_in_twenty_is_marked_even_if_every_row_is_biased(size, grouped):
    random, rows = np.random.default_rng(1), np.arange(500 * size)
    groups = rows // 5
    errors = 0.5 + random.normal(size=len(rows)) + grouped * random.normal(size=len(rows))[groups]
    frame = sliced(scored(np.zeros(len(rows)), errors, groups=groups if grouped else None), rows // size).frame
    assert len(frame) == 501 and 0.025 < frame["differs"].mean() < 0.08


def test_the_score_s_interval_holds_the_true_score():
    bootstrap, errors = Bootstrap(np.arange(300)), np.random.default_rng(0).normal(size=(500, 300, 1))
    found = [bootstrap.score(METRICS["rmse"], 0 * each, each) for each in errors]
    assert 0.92 < np.mean([each.low < 1 < each.high for each in found]) < 0.98


def test_slices_that_are_the_groups_resample_rows_and_tiny_ones_get_no_interval():
    groups = np.append(np.arange(200) % 10, [10, 10])
    slices = sliced(scored(np.zeros(202), np.random.default_rng(0).normal(size=202), groups=groups), groups)
    assert slices.frame["gap_low"].notna().tolist() == [False, *[True] * 10, False]
    assert "resample rows" in slices.overview("by").note
    many_against_two = sliced(scored(np.zeros(200), np.arange(200), groups=np.arange(200) // 10), np.arange(200) < 20)
    assert many_against_two.frame["few_groups"].tolist() == [False, True, True]
    assert many_against_two.findings()[1] == (
        "by = False: score is predicted 109.500 too high, and in the other rows 9.500 too high. "
        "It may not hold for other groups."
    )
    assert not sliced(scored(np.arange(50.0), np.arange(50.0) + 0.1), np.arange(50) % 2).frame["differs"].any()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["F", "f ", "M", "", "F"], {"F": 3, "M": 1, "(empty)": 1}),
        (
            ["1.1", "1.10", "12345678901234567", "12345678901234568"],
            dict.fromkeys(["1.1", "1.10", "12345678901234567", "12345678901234568"], 1),
        ),
        (["NA", *(f"{k},5" for k in range(15))], {f"{k}.5 to {k + 2}.5": 3 for k in range(0, 15, 3)} | {"(empty)": 1}),
        (["NA", "EU"], {"EU": 1, "NA": 1}),
        (["10", "9", "9.0", "9"], {"9": 3, "10": 1}),
        ([2.0, np.nan, 0.5], {"0.5": 1, "2": 1, "(empty)": 1}),
        (np.arange(20) / 2, {"0 to 1.5": 4, "2 to 3.5": 4, "4 to 5.5": 4, "6 to 7.5": 4, "8 to 9.5": 4}),
        (np.arange(60) % 20, dict.fromkeys(map(str, range(20)), 3)),
    ],
)
def test_cells_become_slices(cells, expected):
    assert [(name, len(rows)) for name, rows in slices_of("by", pd.Series(cells)).items()] == list(expected.items())


@pytest.mark.parametrize(
    ("cells", "message"), [([""] * 3, "empty in every"), ([f"n{k}" for k in range(1001)], "limit is")]
)
def test_a_column_that_makes_no_slices_is_refused(cells, message):
    with pytest.raises(UserError, match=message):
        slices_of("by", pd.Series(cells))


def test_agreement_on_grades_is_that_of_scikit_learn_on_the_rows_with_two_ratings():
    random = np.random.default_rng(0)
    truth = random.normal(3, 1, 500)
    one, two, model = ((truth + random.normal(0, noise, 500)).round().clip(1, 5) for noise in (0.6, 0.6, 0.1))
    ratings = pd.DataFrame({"r1": one, "r2": np.where(np.arange(500) < 300, two, np.nan)})
    found = agreement(scored(truth, truth, grades=model[:, None]), ratings).set_index("measure")

    def kappa(first, second):
        return reference.cohen_kappa_score(first[:300], second[:300], weights="quadratic")

    assert found.loc["qwk", ["rows", "human", "model"]].tolist() == pytest.approx(
        [300, kappa(one, two), (kappa(model, one) + kappa(model, two)) / 2]
    )
    assert found.loc["exact", "human"] == pytest.approx((one == two)[:300].mean())
    assert found.loc["within one level", "human"] == pytest.approx((abs(one - two) <= 1)[:300].mean())
    assert set(found["model_is"]) == {"better"}


def test_the_scale_has_levels_that_no_rater_used():
    found = scored([3, 4, 2, 5], [1, 4, 4, 5])
    ratings = pd.DataFrame({"r1": [3.0, 4, 3, 4], "r2": [3.0, 4, 3, 4]})
    assert agreement(found, ratings).set_index("measure")["model"]["exact"] == 0.25
    ratings = pd.DataFrame({"r1": [1.0, 2, 2, 5], "r2": [2.0, 4, 4, 4]})
    assert agreement(found, ratings).set_index("measure")["human"]["within one level"] == 0.5
    with pytest.raises(UserError, match='"r2" is 2 for the id "0"'):
        agreement(scored([1] * 4, [0.6] * 4, Comparisons(["wins"]), "accuracy"), ratings)


def test_classes_have_cohen_s_kappa_and_a_confusion_matrix():
    random, task = np.random.default_rng(0), Classes(["level"], True, ["a", "b", "c"])
    labels, names = random.integers(3, size=300), np.array(task.classes)
    one, two, model = (
        np.where(random.random(300) < share, labels, random.integers(3, size=300)) for share in (0.9, 0.9, 0.3)
    )
    found = scored(np.eye(3)[labels], 0.1 + 0.7 * np.eye(3)[model], task, "accuracy")
    kappa = agreement(found, pd.DataFrame({"r1": names[one], "r2": names[two]})).iloc[0]
    assert (kappa["human"], kappa["model_is"]) == (pytest.approx(reference.cohen_kappa_score(one, two)), "worse")
    np.testing.assert_array_equal(confusion(found)["level"], reference.confusion_matrix(labels, model))
    with pytest.raises(UserError, match='"r2" is "A" for the id "0", which is no class'):
        agreement(found, pd.DataFrame({"r1": names[one], "r2": "A"}))


def test_a_rater_s_column_names_its_target():
    task = Task(["style", "style_tone"])
    assert rater_columns(task, ["Style 1", "r1_style_tone", "Style 2", "r2_style_tone"]) == {
        "style": ["Style 1", "Style 2"],
        "style_tone": ["r1_style_tone", "r2_style_tone"],
    }
    with pytest.raises(UserError, match="does not say which it rates"):
        rater_columns(task, ["r1", "r2"])


def test_a_label_is_doubted_only_if_every_run_is_against_it():
    random = np.random.default_rng(0)
    truth = random.normal(size=(400, 1))
    runs = [truth + random.normal(0, 0.2, (400, 1)) for _ in range(3)]
    truth[[5, 6], 0] += 3, -2
    runs[0][7] += 4
    runs[0][8], runs[1][8], runs[2][8] = truth[8] + 3, truth[8] + 3, truth[8] - 3
    assert doubtful_labels(scored(truth, runs[0]), runs)["id"].tolist() == ["5", "6"]

    task, truth = Classes(["level"], True, ["a", "b", "c"]), np.eye(3)[[0, 0, 0]]
    runs = [np.array([[0.9, 0.1, 0], [0.1, 0.9, 0], last]) for last in ([0, 1, 0], [0, 0, 1])]
    assert doubtful_labels(scored(truth, runs[0], task, "log_loss"), runs)[
        ["id", "label", "output"]
    ].to_numpy().tolist() == [["1", "a", 1]]


def test_a_fold_s_coverage_comes_from_the_other_folds():
    errors = np.random.default_rng(0).uniform(0, 1, 150) + 10 * (np.arange(150) % 5 == 0)
    found = Coverage.across_folds(scored(np.zeros(150), errors), 0.9, required=True).frame.set_index("part")["covered"]
    assert found["all"] == pytest.approx(0.8) and found["prediction: highest fifth"] == 0
    assert Coverage.across_folds(scored(np.zeros(10), errors[:10]), 0.9, required=False) is None


def test_a_loss_curve_is_smoothed_without_lag():
    def heights(mark):
        return np.array([float(spot.split()[1]) for spot in mark.path[1:].split("L")])

    epochs = np.linspace(0, 3, 60)
    lines = {"noisy": 3 - epochs + np.random.default_rng(0).normal(0, 0.3, 60), "true": 3 - epochs}
    chart = line_chart("", "", "", {name: np.column_stack([epochs, each]) for name, each in lines.items()}, smooth=True)
    true, faint, trend, straight = map(heights, chart.marks)
    assert abs(trend - true).mean() < abs(faint - true).mean() / 2 and abs(straight - true).max() < 0.2
