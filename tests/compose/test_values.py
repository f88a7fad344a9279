import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune import api
from finetune.errors import UserError

DATA = ["data.train=a.csv", "data.text=text", "data.targets=[x,y]"]
AWKWARD = [
    *["my essays (2024).csv", "a,b", "score [0-5]", "[old] a.csv", "a=b", "~a", "a~b", "${HOME}", "a ${b", r"a\${b}"],
    *["评分", "Größe", "1e5", "007", "1_000", "true", "nan", "???", "it's", r"C:\new\a.csv", "a:b", "{a}", "range(3)"],
]


def compose(*arguments):
    return api.compose("train", [*DATA, *arguments])


@pytest.mark.parametrize("name", AWKWARD)
def test_names_and_paths_are_taken_letter_for_letter(name):
    # The reference sends every value through OmegaConf, which must leave the others alone.
    keys = ("data.train", "data.text", "cv.group", "out")
    config = compose(*(f"{key}={name}" for key in keys), "infer.max_length=${train.max_length}")
    assert (config.data.train, config.data.text, config.cv.group, config.out) == (name, [name], name, name)
    assert config.infer.max_length == 512


def test_items_of_lists_and_mappings_need_quotes_only_for_a_comma():
    names = ["score [0-5]", "size (cm, in)", "评分", "1e5", "it's", "a, b"]
    listed = "[score [0-5], size (cm, in),评分,1e5,it's,'a, b']"
    config = compose(f"data.targets={listed}", "loss.weights={评分: 2, 'a, b':3}", "loss.weights.no. 1=4")
    assert config.data.targets == names
    assert config.loss.weights == {"评分": 2, "a, b": 3, "no. 1": 4}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.text("ab ,[]{}()'\":=$é", min_size=1), min_size=1, max_size=4))
def test_any_quoted_names_come_back(names):
    listed = ",".join("'" + name.replace("'", "\\'") + "'" for name in names)
    assert api.compose("blend", [f"runs=[{listed}]"]).runs == names


def test_a_file_named_like_a_list_is_that_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert compose("data.train=[a,b]").data.train == ["a", "b"]
    (tmp_path / "[a,b]").touch()
    assert compose("data.train=[a,b]").data.train == "[a,b]"


def test_nested_values():
    config = compose(
        "~data.text",
        "data.template={a:'Rate: {text}',b:{title}}",
        "data.template.c={x1}, {x2}",
        r"data.replace=[['\n\n',' | '],[',',', ']]",
        "train={epochs:7,awp:{rate:1e-5}}",
        "+pooling.sizes=[1,2.5,true,null,a]",
        "++cv.only=1",
    )
    assert config.data.template == {"a": "Rate: {text}", "b": "{title}", "c": "{x1}, {x2}"}
    assert config.data.replace == [[r"\n\n", " | "], [",", ", "]]
    assert (config.train.epochs, config.train.awp.rate, config.train.batch_size) == (7, 1e-5, 8)
    assert (config.pooling.options, config.cv.only) == ({"sizes": [1, 2.5, True, None, "a"]}, [1])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.lr=1e-5,2e-5", "Add -m"),
        ("train.lr=interval(0,1)", "Add -m"),
        ("pooling=mean,max", "Add -m"),
        ("hydra/sweeper=optuna", "without -m"),
        ("essays.csv", "is not key=value"),
        ("out=", "has no value"),
        ("train.lr.x=1", 'no setting "train.lr.x"'),
        ("=3", "no setting"),
        ("train.lr=${nothing}", "'nothing' not found"),
        ("train.lr=${", "train.lr"),
    ],
)
def test_mistakes_are_named(argument, message):
    with pytest.raises(UserError, match=re.escape(message)):
        compose(argument)
