from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from finetune.config.data import CrossValidation, Data
from finetune.errors import UserError
from finetune.runs.identity import start_run
from finetune.runs.splits import Tables
from tests import tiny
from tests.runs import made

DATA = Data(id="id", text=["text"], targets=["score"])


def folds_after(folder, old, rows, data=DATA, task="regression", metric="mcrmse", **cv):
    """The folds of `old`, and those of `rows` when they are imported, both by id."""
    before = Tables(replace(data, train=old), CrossValidation(folds=4, **cv), metric, task)
    config = replace(made.config_for(folder, old), data=before.data, cv=before.cv)
    start_run("train", config, before.rows, None, name="a", task=before.task)
    after = Tables(replace(data, train=rows), CrossValidation(from_run=str(folder), **cv), metric, task)
    return (each.rows.set_index("id")["fold"] for each in (before, after))


@pytest.mark.parametrize("added", [1, 3, 9, 200])
def test_old_rows_stay_and_new_ones_keep_the_folds_even_in_any_order(tmp_path, added):
    old, new = tiny.table(81), tiny.table(added, seed=1)
    rows = pd.concat([old, new])
    before, after = folds_after(tmp_path, old, rows)
    assert after[before.index].equals(before) and np.ptp(after.value_counts()) <= 1
    assert np.ptp(rows.set_index("id")["score"].groupby(after).mean()) < 0.15
    assert list(folds_after(tmp_path, old, rows[::-1]))[1][after.index].equals(after)


def test_a_copy_joins_its_original_even_where_that_was_dropped(tmp_path):
    old = tiny.table(40)
    copies = old[:20].assign(id="copy " + old["id"], text=old["text"].str.upper())
    before, after = folds_after(tmp_path, old, pd.concat([old[10:], copies]))
    assert list(after[copies["id"]]) == list(before[:20])


def test_groups_stay_whole(tmp_path):
    old, new = (
        tiny.table(40, seed).assign(topic=[f"g{each % (8 + 4 * seed)}" for each in range(40)]) for seed in (0, 1)
    )
    rows = pd.concat([old, new])
    before, after = folds_after(tmp_path, old, rows, group="topic")
    assert after[before.index].equals(before) and after.groupby(rows["topic"].array).nunique().eq(1).all()
    assert after[new["id"][8:12]].nunique() == 4
    with pytest.raises(UserError, match=r"cv\.group=topic"):
        Tables(replace(DATA, train=rows), CrossValidation(from_run=str(tmp_path)), "mcrmse")


@pytest.mark.parametrize("texts", [60, 3000])
def test_no_text_of_a_comparison_is_scored_in_two_folds(tmp_path, texts):
    ends = np.random.default_rng(0).integers(texts, size=(400, 2))
    rows = pd.DataFrame({"id": map(str, range(400)), "a": ends[:, 0].astype(str), "b": ends[:, 1].astype(str)})
    before, after = folds_after(tmp_path, rows[:300], rows, Data(id="id", text=["a", "b"]), "comparisons", "accuracy")
    assert after[before.index].equals(before) and (after[300:] >= 0).sum() > 10
    scored = after.to_numpy() >= 0
    assert pd.Series(after[scored].repeat(2).array).groupby(ends[scored].ravel()).nunique().eq(1).all()
