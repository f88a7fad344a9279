import re

import pytest

from finetune.commands import COMMANDS
from finetune.compose.multirun import split_swept
from finetune.errors import UserError
from finetune.sweep.space import Numbers, grid


def space(*arguments):
    return split_swept(COMMANDS["train"], arguments, [])[1]


@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ("train.lr=1e-5,2e-5", ["1e-5", "2e-5"]),
        ("seed=range(3)", ["0", "1", "2"]),
        ("seed=range(6,0,-3)", ["3", "6"]),
        ("train.warmup=range(0,0.3,0.1)", ["0", "0.1", "0.2"]),
        ("seed=sort(3,1)", ["1", "3"]),
        ("pooling=glob(layer_*)", ["layer_concat", "layer_mix"]),
        ("pooling=choice(mean, max)", ["mean", "max"]),
        ("data.text=größe (a, b),1e5,'c, d',[e,f]", ["größe (a, b)", "1e5", "'c, d'", "[e,f]"]),
        ("loss.weights=[1,2],{a:1,b:2},null", ["[1,2]", "{a:1,b:2}", "null"]),
    ],
)
def test_grid_values(argument, values):
    assert [next(iter(point.values())) for point in grid(space(argument))] == values


def test_lists_quoted_names_existing_files_and_out_are_not_swept(tmp_path):
    (tmp_path / "a,b.csv").touch()
    fixed = [f"data.train={tmp_path}/a,b.csv", "data.targets=[a,b]", "data.text='a,b'", "data.id=range(3)", "out=a,b"]
    assert split_swept(COMMANDS["train"], fixed, []) == (fixed, {})


def test_intervals():
    assert space("train.lr=tag(log,interval(1e-5,1e-3))") == {"train.lr": Numbers(1e-5, 1e-3, log=True)}
    assert space("adapter.rank=interval(2,8)") == space("adapter.rank=int(interval(2,8))")
    assert space("adapter.rank=interval(2,8)")["adapter.rank"].whole


def test_sampled_numbers_are_short_but_still_differ():
    assert Numbers(1e-5, 1e-3, log=True).typed(3.14159265e-5) == "3.142e-05"
    assert Numbers(0.999, 0.9999).typed(0.99912345678) == "0.9991235"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.lr=interval(0,1)", "hydra/sweeper=optuna"),
        ("train.lr=interval(1,0)", "from a lower number"),
        ("train.lr=tag(log,interval(0,1))", "above 0"),
        ("train.lr=interval(a)", "cannot be read"),
        ("seed=range(0)", "value missing"),
        ("seed=1,,2", "value missing"),
        ("seed=range(1000000000)", "limit is 10,000"),
    ],
)
def test_mistakes_are_named(argument, message):
    with pytest.raises(UserError, match=re.escape(message)):
        grid(space(argument))
