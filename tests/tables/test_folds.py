from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from finetune.config.data import CrossValidation, Data
from finetune.errors import UserError
from finetune.tables.folds import assign_folds, parted_copies, unit_codes

DATA = Data(id="id", text=["text"], targets=["grade", "price", "rare"])
FIVE = CrossValidation()


def table(count=500, seed=0, texts=None):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": [f"r{row}" for row in range(count)],
            "text": [f"text {row}" for row in (random.integers(0, texts, count) if texts else range(count))],
            "topic": [f"topic {each}" for each in random.integers(0, 40, count)],
            "grade": np.where(random.random(count) < 0.2, np.nan, random.binomial(4, 0.5, count)),
            "price": random.lognormal(10, 1, count),
            "rare": (random.permutation(count) < 10).astype(float),
        }
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("group", [None, "topic"])
@pytest.mark.parametrize("id_column", ["id", None])
def test_row_order_does_not_matter(seed, group, id_column):
    rows, data, cv = table(seed=seed, texts=300), replace(DATA, id=id_column), replace(FIVE, group=group)
    order = np.random.default_rng(seed).permutation(len(rows))
    shuffled = rows.iloc[order].reset_index(drop=True)
    if id_column is None:
        shuffled["id"] = rows["id"]  # Rows are numbered afresh.
    assert (assign_folds(shuffled, data, cv) == assign_folds(rows, data, cv)[order]).all()


def test_only_the_seed_changes_the_folds():
    rows = table()
    folds = assign_folds(rows, DATA, FIVE)
    templated = replace(DATA, text=[], template={"a": "On {topic}:", "b": "{text}"}, targets=DATA.targets[::-1])
    assert (assign_folds(rows, templated, FIVE) == folds).all()
    for cv in (FIVE, replace(FIVE, group="topic")):
        pairs = pd.crosstab(assign_folds(rows, DATA, cv), assign_folds(rows, DATA, replace(cv, seed=1)))
        assert (pairs > 0).sum().sum() > 10  # Not the same folds under other numbers.


@pytest.mark.parametrize(("count", "seed"), [(500, 0), (503, 1), (504, 2), (20_000, 3)])
def test_folds_are_balanced_over_every_target(count, seed):
    rows = table(count, seed)
    folds = assign_folds(rows, DATA, FIVE)
    assert np.ptp(np.bincount(folds)) <= 1
    assert rows["rare"].groupby(folds).sum().tolist() == [2] * 5
    for name in ("grade", "price"):
        by_chance = rows[name].std() / (count / 5) ** 0.5
        assert rows[name].groupby(folds).mean().std() < 0.3 * by_chance
    counts = pd.crosstab(folds, rows["grade"].fillna(-1))
    assert (counts.max() - counts.min()).max() <= 6


def test_groups_stay_whole_and_folds_stay_even():
    rows = table(2000)
    rows.loc[::2, "topic"] += " "
    folds = assign_folds(rows, DATA, replace(FIVE, group="topic"))
    assert pd.Series(folds).groupby(rows["topic"].str.strip()).nunique().max() == 1
    assert np.ptp(np.bincount(folds)) < 50
    assert unit_codes(rows, DATA, "topic").max() == 39


def test_no_fold_is_empty_however_uneven_the_groups():
    rows = table(200).assign(topic=["big"] * 190 + ["a", "b", "c", "d", "d"] * 2, rare=np.arange(200.0))
    assert set(assign_folds(rows, DATA, replace(FIVE, group="topic"))) == set(range(5))


def test_duplicates_share_a_fold_unless_groups_part_them():
    rows = table(texts=200)
    rows.loc[:3, ["text", "topic"]] = [["café", "p"], [" cafe\u0301 ", "q"], ["café\n", "p"], ["café", "q"]]
    folds = assign_folds(rows, DATA, FIVE)
    assert pd.Series(folds).groupby(rows["text"]).nunique().max() == len(set(folds[:4])) == 1
    assert parted_copies(unit_codes(rows, DATA, None), folds) == 0

    rows = table(6).assign(text=list("aabbcd"), topic=list("pqppqq"), grade=1.0)
    assert (
        parted_copies(unit_codes(rows, DATA, None), assign_folds(rows, DATA, CrossValidation(folds=2, group="topic")))
        == 2
    )


def test_folds_can_be_imported_or_left_out():
    rows = table(4).assign(split=["1", "2.0", "-1", "2"], grade=1.0)
    assert assign_folds(rows, DATA, CrossValidation(column="split")).tolist() == [1, 2, -1, 2]
    assert assign_folds(rows, DATA, FIVE, np.array([0, -1, -1, -1])).tolist() == [0, -1, -1, -1]
    assert assign_folds(rows, DATA, CrossValidation(folds=0)).tolist() == [-1] * 4


@pytest.mark.parametrize(
    ("columns", "cv", "message"),
    [
        ({}, {"folds": 1}, "2 or more"),
        ({"topic": list("aabb")}, {"folds": 3, "group": "topic"}, 'only 2 groups in "topic"'),
        ({"text": list("aabb")}, {"folds": 3}, "only 2 different texts"),
        ({"topic": ["a", "b", "", "a"]}, {"folds": 2, "group": "topic"}, 'empty in the row with id "r2"'),
        ({"split": ["0", "1", "dev", "1"]}, {"column": "split"}, '"dev" in the row with id "r2"'),
        ({"split": ["0", "1", "1.5", "1"]}, {"column": "split"}, "whole number"),
        ({"split": ["-1"] * 4}, {"column": "split"}, "no row would be scored"),
        ({"split": ["3"] * 4}, {"column": "split"}, "is in fold 3"),
        ({"grade": [1, np.nan, np.nan, np.nan]}, {"folds": 2}, 'Every label of "grade"'),
        ({"split": list("0101"), "topic": list("aabb")}, {"column": "split", "group": "topic"}, 'the group "a"'),
    ],
)
def test_folds_that_cannot_work_are_refused(columns, cv, message):
    with pytest.raises(UserError, match=message):
        assign_folds(table(4).assign(**{"grade": 1.0} | columns), DATA, CrossValidation(**cv))
