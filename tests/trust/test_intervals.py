import json

import numpy as np
import pytest

from finetune.errors import UserError
from finetune.metrics import fit_thresholds, graded
from finetune.tasks import Classes, Grades, Task
from finetune.trust.intervals import HeldOut, Intervals

TASK = Task(["score"])


def drawn(rows, seed, spread=lambda lengths: 1.0):
    random = np.random.default_rng(seed)
    predictions, lengths = random.normal(size=(rows, 1)), np.exp(random.uniform(3, 8, (rows, 1)))
    truth = predictions + random.normal(size=(rows, 1)) * spread(lengths)
    return HeldOut(truth, predictions, lengths, np.arange(rows) % 5)


@pytest.mark.parametrize(("rows", "level", "rank"), [(9, 0.9, 9), (19, 0.9, 18), (20, 0.9, 19), (150, 0.5, 76)])
def test_the_bound_is_the_order_statistic_that_the_guarantee_needs(rows, level, rank):
    held_out = drawn(rows, 0)
    errors = np.sort(abs(held_out.truth - held_out.predictions)[:, 0])
    assert Intervals.fit(TASK, held_out).reach(level) == errors[rank - 1]


def test_many_errors_are_thinned_upwards_and_too_few_are_refused():
    held_out = drawn(7001, 0)
    errors = np.sort(abs(held_out.truth - held_out.predictions)[:, 0])
    for level in (0.1, 0.9, 0.99):
        rank = int(np.ceil(7002 * level))
        assert errors[rank - 1] <= Intervals.fit(TASK, held_out).constant.reach(level) <= errors[rank + 3]
    with pytest.raises(UserError, match="at least 99 held-out labels for each target, and there are 98"):
        Intervals.fit(TASK, drawn(98, 0)).reach(0.99)


@pytest.mark.parametrize("rows", [30, 400])
def test_intervals_cover_their_level_over_many_runs(rows):
    new = drawn(2000, 999)
    covered = [Intervals.fit(TASK, drawn(rows, seed)).outcomes(TASK, 0.8, new, None)[0].mean() for seed in range(100)]
    assert 0.78 < np.mean(covered) < 0.83


def test_widths_follow_the_length_only_where_the_errors_do():
    def short_texts_are_hard(lengths):
        return 8 / lengths**0.35

    intervals, new = Intervals.fit(TASK, drawn(3000, 0, short_texts_are_hard)), drawn(20_000, 1, short_texts_are_hard)
    (covered, widths), (evenly, constant) = (
        each.outcomes(TASK, 0.9, new, None) for each in (intervals, intervals.constant)
    )
    short = new.lengths[:, 0] < np.quantile(new.lengths, 0.2)
    assert covered[short].mean() > 0.87 > 0.75 > evenly[short].mean()
    assert covered.mean() == pytest.approx(0.9, abs=0.015) and widths.mean() < 0.93 * constant.mean()
    ends = intervals.bounds(0.9, np.zeros((4, 1)), np.array([[0], [5], [1e5], [1e7]]))[1]
    assert ends[0] == ends[1] > ends[2] == ends[3]

    assert sum(Intervals.fit(TASK, drawn(1000, seed)).weights.any() for seed in range(20)) <= 3


def test_a_missing_label_counts_for_its_own_target_only():
    one = drawn(100, 0)
    truth = np.column_stack([one.truth, np.where(np.arange(100) < 20, one.truth[:, 0], np.nan)])
    found = Intervals.fit(Task(["a", "b"]), HeldOut(truth, one.predictions.repeat(2, 1), one.lengths, one.folds))
    assert found.counts.tolist() == [100, 20]
    assert found.reach(0.9).tolist() == [
        Intervals.fit(TASK, each).reach(0.9)[0] for each in (one, one.take(np.arange(20)))
    ]


def test_an_interval_ends_where_the_scale_does_and_holds_the_grade():
    def on_a_scale(seed):
        found = drawn(3000, seed, lambda _: 0.5)
        return HeldOut((found.truth + 3).round().clip(1, 5), found.predictions + 3, found.lengths, found.folds)

    held_out, new, task = on_a_scale(0), on_a_scale(1), Grades(["score"])
    intervals, cuts = Intervals.fit(task, held_out), [fit_thresholds(held_out.truth[:, 0], held_out.predictions[:, 0])]
    low, high = intervals.bounds(0.9, new.predictions, new.lengths)
    assert (low == np.minimum(low.clip(1), new.predictions)).all() and (high <= np.maximum(5, new.predictions)).all()
    found, grades = (
        intervals.columns(task, 0.9, new.predictions, new.lengths, cuts),
        graded(new.predictions, cuts)[:, 0],
    )
    assert (
        set(found["score_low"]) == set(found["score_high"]) == {1, 2, 3, 4, 5} and found["score_low"].dtype == np.int64
    )
    assert (found["score_low"] <= grades).all() and (grades <= found["score_high"]).all()
    assert 0.88 < intervals.outcomes(task, 0.9, new, cuts)[0].mean() < 0.93
    assert np.isinf(Intervals.fit(TASK, drawn(50, 0)).ends).all()


def test_sets_of_classes_cover_and_are_never_empty():
    def chosen(seed):
        random = np.random.default_rng(seed)
        chances = random.dirichlet([0.4] * 3, 4000)
        return HeldOut(random.multinomial(1, chances).astype(float), chances, np.ones((4000, 1)), np.arange(4000) % 5)

    task, new = Classes(["level"], True, ["-1", 'a, "b"', "é"]), chosen(1)
    intervals = Intervals.fit(task, chosen(0))
    sets = list(map(json.loads, intervals.columns(task, 0.9, new.predictions, new.lengths, None)["level_set"]))
    inside = [task.classes[label] in each for label, each in zip(new.truth.argmax(1), sets, strict=True)]
    assert np.mean(inside) == intervals.outcomes(task, 0.9, new, None)[0].mean() == pytest.approx(0.9, abs=0.02)
    assert intervals.sets(0.01, new.predictions).sum(1).tolist() == [1] * 4000
