from dataclasses import replace

import pytest

from finetune.config.data import CrossValidation, Data
from finetune.errors import UserError
from finetune.runs.identity import start_run
from finetune.runs.splits import Tables
from tests.runs import made

ROWS = made.labelled(30, folds=3)
DATA = Data(train=ROWS, id="id", text=["text"], targets=["a", "b"])


def prepare_rows(data, cv):
    tables = Tables(data, cv, "mcrmse")
    return tables.rows, tables.test


def test_only_the_training_table_needs_groups():
    data = replace(DATA, train=ROWS.assign(topic=list("xyz") * 10), test=ROWS[["id", "text"]])
    rows, test = prepare_rows(data, CrossValidation(folds=3, group="topic"))
    assert rows.groupby("topic")["fold"].nunique().eq(1).all()
    assert list(test) == ["id", "text"]


def test_folds_come_from_another_run_by_id(tmp_path):
    cv = CrossValidation(from_run=made.foreign(tmp_path, ROWS, made.noisy(ROWS, 1, 0)))
    some = ROWS.sample(20, random_state=0)
    rows, _ = prepare_rows(replace(DATA, train=some.drop(columns="fold")), cv)
    assert rows["fold"].tolist() == some["fold"].tolist()
    with pytest.raises(UserError, match='no fold for 30 of the rows, such as id "1-00000"'):
        prepare_rows(replace(DATA, train=made.labelled(30, seed=1)), cv)


def test_numbered_rows_must_be_the_same_texts(tmp_path):
    data = replace(DATA, id=None, train=ROWS.drop(columns="id"))
    rows, _ = prepare_rows(data, CrossValidation(folds=3))
    start_run("train", replace(made.config_for(tmp_path, ROWS), data=data), rows, None, name="a")
    cv = CrossValidation(from_run=str(tmp_path))
    assert prepare_rows(data, cv)[0].equals(rows)
    with pytest.raises(UserError, match="matched by number"):
        prepare_rows(replace(data, train=data.train[::-1]), cv)


def test_a_group_named_fold_is_not_overwritten():
    with pytest.raises(UserError, match=r"cv\.column"):
        prepare_rows(DATA, CrossValidation(folds=2, group="fold"))
