import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error

from finetune.errors import UserError
from finetune.reporting import details, scores
from finetune.reporting.comparison import compare
from finetune.reporting.mistakes import worst_rows
from finetune.reporting.rendering import number
from finetune.runs.run import Run
from tests import tiny

TABLE = tiny.table(120)


def noise(size, seed=0, rows=120):
    return np.random.default_rng(seed).normal(0, size, rows)


def foreign(folder, oof):
    folder.mkdir()
    oof.to_csv(folder / "oof.csv", index=False)
    return Run(folder)


def texts(table):
    """The table as {row's name: {column's name: text}}."""
    names = [cell.text for cell in table.header[1:]]
    return {row[0].text: dict(zip(names, (cell.text for cell in row[1:]), strict=True)) for row in table.rows}


@pytest.mark.parametrize("metric", ["mcrmse", "rmse", "mae", "pearson", "spearman", "qwk", "log_loss", "accuracy"])
def test_the_ranking_agrees_with_the_runs_own_scores(make_run, metric):
    table = TABLE.assign(score=TABLE["score"] > 3)
    runs = [make_run(f"n{size}", table, noise(size), f"metric={metric}") for size in (0.8, 0.2, 0.5)]
    places = scores.ranking(compare(runs, None, None))
    assert [place.entry.name for place in places] == ["n0.2", "n0.5", "n0.8"]
    for place in places:
        assert place.entry.score == pytest.approx(place.entry.run.metrics["cv"])
    gap = places[2].difference
    assert gap.value == pytest.approx(places[2].entry.score - places[0].entry.score)
    assert gap.low < gap.value < gap.high and gap.clear


@pytest.mark.parametrize("count", [300, 4800])
@pytest.mark.parametrize("group", [None, "topic"])
def test_the_interval_matches_a_plain_paired_bootstrap(tmp_path, count, group):
    random = np.random.default_rng(0)
    topics, shared = np.arange(count) % 30, random.normal(size=count)
    errors = [shared, shared * (1.1 + random.normal(0, 0.2, 30))[topics]]
    rows = pd.DataFrame({"id": range(count), "fold": topics, "y": 0.0})
    runs = [foreign(tmp_path / str(k), rows.assign(pred_y=each)) for k, each in enumerate(errors)]
    gap = scores.ranking(compare(runs, None, group and "fold"))[1].difference

    units = np.arange(count).reshape(-1, 30).T if group else np.arange(count)
    samples = (random.choice(units, len(units)).ravel() for _ in range(1500))
    gaps = [np.mean(errors[1][rows] ** 2) ** 0.5 - np.mean(errors[0][rows] ** 2) ** 0.5 for rows in samples]
    expected = np.quantile(gaps, [0.025, 0.975])
    assert [gap.low, gap.high] == pytest.approx(expected, abs=0.08 * np.ptp(expected))


def test_rows_are_matched_by_id_and_partial_runs_come_last(make_run, tmp_path):
    whole = make_run("whole", TABLE, noise(0.3))
    partial = make_run("partial", TABLE, noise(0.1), done=2)
    shuffled = foreign(tmp_path / "shuffled", whole.oof.sample(frac=1, random_state=0).round(5))
    places = scores.ranking(compare([partial, shuffled, whole], None, None))
    assert [place.rank for place in places] == ["1", "2", "–"]
    assert abs(places[1].difference.high) < 1e-5
    assert places[2].entry.notes == ["incomplete: only 48 of the 120 rows"]
    assert places[2].difference.value == pytest.approx(-2 * partial.metrics["cv"])


def test_runs_that_cannot_be_compared_are_left_out_with_the_reason(make_run):
    errors = noise(0.3)
    runs = [
        make_run("unstarted", TABLE, errors, done=0),
        make_run("good", TABLE, errors),
        make_run("unfolded", TABLE, errors, "cv.folds=0"),
        make_run("ids", tiny.table(120, seed=1), errors),
        make_run("labels", TABLE.assign(score=TABLE["score"] + 0.1), errors),
        make_run("targets", TABLE, errors, targets=["size"]),
        make_run("refolded", TABLE, 2 * errors, "cv.seed=1"),
    ]
    comparison = compare(runs, None, None)
    assert {entry.name: entry.notes for entry in comparison.entries} == {"good": [], "refolded": ["other folds"]}
    reasons = ["no predictions yet", "no folds", "other ids", "other labels", 'does not predict "score"']
    assert all(reason in found for reason, (_, found) in zip(reasons, comparison.left_out, strict=True))
    with pytest.raises(UserError, match=r"nothing to report on.*no folds"):
        compare(runs[2:3], None, None)
    with pytest.raises(UserError, match='did not keep a column "topic"'):
        compare(runs[1:2], None, "topic")


def test_a_trial_on_a_sample_or_without_groups_does_not_set_the_terms(make_run):
    sample = make_run("sample", TABLE[:20], noise(0.1, rows=20))
    plain, grouped = (
        make_run("plain", TABLE, noise(0.3)),
        make_run("b", TABLE, noise(0.4), "cv.group=topic", "cv.folds=2"),
    )
    comparison = compare([sample, plain, grouped], None, None)
    assert (len(comparison.rows), comparison.group) == (120, "topic")
    assert "only 20 of the 120 rows" in comparison.entries[-1].notes


def test_the_tables_hold_the_right_figures(make_run):
    first, second = noise(0.2), noise(0.3, seed=1) + noise(0.2)
    first[17] = 2
    runs = [
        make_run("a", TABLE, first, "cv.group=topic", "cv.folds=2"),
        make_run("b", TABLE, second, "cv.group=topic", "cv.folds=2", "train.epochs=7"),
    ]
    comparison = compare(runs, None, None)

    def expected(rows):
        return f"{root_mean_squared_error(0 * second[rows], second[rows]):.4f}"

    assert texts(scores.by_fold(comparison))["b"]["fold 1"] == expected(runs[1].oof["fold"] == 1)
    by_group = texts(scores.by_group(comparison))["b"]
    assert by_group["topic 2"] == expected(TABLE["topic"] == "topic 2")
    assert next(iter(by_group)) == "topic 1"  # The hardest for the best run.
    lengths = TABLE["text"].str.len()
    for name, found in texts(scores.by_length(comparison))["b"].items():
        assert found == expected(lengths.between(*map(int, name.split(" to "))))
    assert texts(scores.error_correlation(comparison))["1. a"]["2"] == f"{np.corrcoef(first, second)[0, 1]:.3f}"
    settings = texts(details.differing_settings(comparison)["train"])
    assert list(settings["a"]) == ["train.epochs"] and settings["b"]["train.epochs"] == "7"
    assert worst_rows(comparison.best, 1)[0].id == TABLE["id"][17]


@pytest.mark.parametrize(
    ("value", "text"), [(0.45678, "0.4568"), (12.34567, "12.346"), (54321.9, "54,322"), (0.00012346, "0.0001235")]
)
def test_scores_of_any_size_keep_their_digits(value, text):
    assert number(value, like=value) == text
