import sys

import numpy as np
import pandas as pd
import pytest

from finetune import api
from finetune.config.ensemble import Features, LightGBM
from finetune.ensemble.combiner import Combiner
from finetune.ensemble.features import compute_features, feature_names
from finetune.ensemble.stack import fit_ridge, fit_trees
from finetune.errors import UserError
from tests.runs import made


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def problem(weights):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(300, len(weights))) * 10 + 5
    return inputs, inputs @ weights + random.normal(size=300)


@pytest.mark.parametrize("members", [0, 4])
def test_ridge_matches_scikit_learn(members):
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    inputs, labels = problem([0.5, -0.3, 0.2, 0.0])
    theirs = make_pipeline(StandardScaler(), Ridge(0.1 * 300, positive=bool(members), tol=1e-12)).fit(inputs, labels)
    ours = fit_ridge(inputs, labels, members, [], [0.1], inputs.std(0))
    np.testing.assert_allclose(inputs @ ours.weights + ours.intercept, theirs.predict(inputs), atol=1e-5)


def test_only_members_are_held_to_be_non_negative():
    inputs, labels = problem([0.5, -0.3, -0.2, 0.0])
    inputs[:, 3] = 7.1
    weights = fit_ridge(inputs, labels, 2, [], [1e-4], inputs.std(0)).weights
    assert weights[0] > 0 and weights[2] < 0 and weights[1] == weights[3] == 0


def test_stored_trees_predict_as_lightgbm_does(tmp_path, monkeypatch):
    import lightgbm

    boosters, train = [], lightgbm.train
    monkeypatch.setattr(lightgbm, "train", lambda *given: boosters.append(train(*given)) or boosters[0])
    inputs, labels = problem([0.0, 0.5, -0.3])
    inputs[:, 0] = 1
    learned = fit_trees(inputs, labels, 2, [], LightGBM(trees=40))
    whole = Combiner([0, 1], learned.weights[:, None], np.array([learned.intercept]), np.zeros(1), [learned.trees])
    whole.pruned().save(tmp_path)
    stored = Combiner.load(tmp_path)
    assert stored.members == [1]
    ours = stored.apply(inputs.T[1:2, :, None], inputs[:, 2:])[:, 0]
    np.testing.assert_allclose(ours, boosters[0].predict(inputs) * labels.std() + labels.mean())


def test_text_features():
    rows = pd.DataFrame({"a": ["The cat sat, the cat ran.", ""], "b": ["the CAT sat", ""], "n": [2.0, np.nan]})
    features = Features(lengths=["a"], overlap=["a", "b"], columns=["n"])
    values = compute_features(rows, features)
    assert len(feature_names(features)) == values.shape[1]
    np.testing.assert_allclose(values, [[np.log(7), np.log(26), 2, 3 / 4, 2 / 4, 1 / 4, 2], [0] * 6 + [np.nan]])


@pytest.mark.parametrize("method", ["ridge", "lightgbm"])
def test_features_from_the_users_table_add_what_the_members_miss(method, capsys):
    rows, test = made.labelled(500, targets=["a"]), made.labelled(50, targets=["a"], seed=1)
    member = [made.noisy(each, 0.3, 0) for each in (rows, test)]
    tables = []
    for each in (rows, test):
        age = np.random.default_rng(5).normal(size=len(each))
        each["a"] += np.log1p(each["text"].str.len()) - age
        tables.append(pd.DataFrame({"key": each["id"], "age": np.where(each.index % 50, age, np.nan)})[::-1])
    made.ours("member", rows, member[0], test.drop(columns="fold"), member[1])
    settings = {"method": method, "features": {"columns": ["age"]}}
    run = api.stack("member", data={"train": tables[0], "test": tables[1], "id": "key"}, **settings)
    lengths, bare = api.stack("member", method=method), api.stack("member", method=method, features={"lengths": []})
    assert run.metrics["cv"] < 0.6 * lengths.metrics["cv"] < 0.55 * bare.metrics["cv"]
    assert run.metrics["test"] < 0.7 * lengths.metrics["test"]
    assert run.data.features == ["age"] and "age" in run.rows

    assert api.stack("member", data={"train": tables[0], "id": "key"}, **settings).submission is None
    assert 'test rows have no "age"' in capsys.readouterr().out
    with pytest.raises(UserError, match='lacks 1 of the runs\' ids, such as "0-00499"'):
        api.stack("member", data={"train": tables[0][1:], "id": "key"}, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": {"columns": ["a"]}}, "is a label"),
        ({"features": {"columns": ["age"]}}, r'No member read the column "age".*data\.train'),
        ({"features": {"columns": ["text"], "lengths": []}}, "holds text"),
        ({"features": {"overlap": ["text"]}}, "two different"),
        ({"lightgbm": {"lr": 0.1}}, "does nothing with method=ridge"),
        ({"data": {"train": "more.csv"}}, "does nothing without features"),
        ({"data": {"test": "more.csv"}}, r"does nothing without data\.train"),
        ({"method": "lightgbm"}, "pip install lightgbm"),
    ],
)
def test_refusals(settings, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    rows = made.labelled(20)
    with pytest.raises(UserError, match=message):
        api.stack(made.ours("member", rows, made.noisy(rows, 1, 0)), **settings)


def test_without_ids_a_feature_table_must_hold_the_same_rows_in_order():
    rows = made.labelled(50).assign(id=[str(row) for row in range(50)])
    made.ours("member", rows, made.noisy(rows, 1, 0), id=None)
    table = rows[["text"]].assign(hint=rows["a"])

    def stack(table, out):
        return api.stack("member", train=table, features={"columns": ["hint"]}, out=out)

    assert stack(table, "same").metrics["targets"]["a"] < 0.05
    assert stack(table[["hint"]], "no-texts").metrics["targets"]["a"] < 0.05
    for other, message in ((table[::-1], 'row 0 .* another "text"'), (pd.concat([table] * 2), "100 rows, not 50")):
        with pytest.raises(UserError, match=message):
            stack(other, "refused")


def test_a_table_that_no_feature_needs_is_refused():
    rows = made.labelled(50)
    made.ours("member", rows, made.noisy(rows, 1, 0))
    with pytest.raises(UserError, match=r"data\.train does nothing"):
        api.stack("member", train="unread.csv", features={"lengths": ["text"]})
    with pytest.raises(UserError, match="in brackets"):
        api.stack(overrides=["runs=member,other"])
