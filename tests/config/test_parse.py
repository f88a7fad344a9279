import re
from dataclasses import field, fields, make_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from finetune.commands import COMMANDS
from finetune.config.deciding import deciding_settings
from finetune.config.parse import dotted_keys, parse, to_dict
from finetune.config.probes import ProbeConfig, Span
from finetune.config.training import Train, TrainConfig
from finetune.errors import UserError


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_defaults_survive_yaml(command):
    defaults = command.settings()
    stored = yaml.safe_load(yaml.safe_dump(to_dict(defaults), sort_keys=False))
    assert parse(command.settings, stored) == defaults
    assert list(stored) == [each.name for each in fields(defaults)]


def test_values_become_plain_ones_of_the_right_type():
    values = {
        "data": {"train": (Path("a.csv"), "b.csv"), "text": 2024, "targets": pd.Index(["x", "y"])},
        "train": {"lr": np.float32(0.5), "epochs": 2.0, "clip_norm": 10},
        "cv": {"only": np.int64(1)},
        "fast": False,  # YAML's reading of `off`.
        "out": "~/runs",
    }
    config = parse(TrainConfig, values)
    assert (config.data.train, config.data.text, config.data.targets) == (["a.csv", "b.csv"], ["2024"], ["x", "y"])
    assert [type(each) for each in (config.train.lr, config.train.epochs, config.train.clip_norm)] == [
        float,
        int,
        float,
    ]
    assert (config.cv.only, config.fast, config.out) == ([1], "off", str(Path.home() / "runs"))


def test_mappings_of_sections_and_lists_of_choices():
    config = parse(ProbeConfig, {"embed": {"pooling": "last", "spans": {"a": {"start": "from"}}}})
    assert (config.embed.pooling, config.embed.spans) == (["last"], {"a": Span(start="from")})


def test_class_arguments_are_collected_and_flattened_again():
    config = parse(TrainConfig, {"pooling": {"hidden": 8, "layers": "all"}})
    assert (config.pooling.options, config.pooling.layers) == ({"hidden": 8}, "all")
    assert parse(TrainConfig, to_dict(config)) == config


def test_identity_leaves_out_what_does_not_change_results():
    moved = {"data": {"train": "elsewhere.csv"}, "train": {"token_budget": 9}, "tracking": {"kind": "wandb"}}
    plain = deciding_settings(TrainConfig())
    assert deciding_settings(parse(TrainConfig, moved)) == plain
    assert deciding_settings(parse(TrainConfig, {"seed": 1})) != plain


def test_a_table_in_memory_is_kept_but_only_named():
    frame = pd.DataFrame({"text": ["private"]})
    config = parse(TrainConfig, {"data": {"train": [frame, "a.csv"]}})
    assert config.data.train[0] is frame
    assert to_dict(config)["data"]["train"] == ["<DataFrame in memory>", "a.csv"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"train": {"epoch": 2}}, 'no setting "train.epoch". Did you mean "train.epochs"'),
        ({"train": {"dropout": 0.1}}, 'Did you mean "model.dropout" or "adapter.dropout"'),
        ({"trian": {}}, 'Did you mean "train"'),
        ({"infer": {"zzz": 1}}, 'Choose from "infer.max_length"'),
        ({"train": 3}, "train is a section"),
        ({"train": {"epochs": 1.5}}, "train.epochs is 1.5, but it must be a whole number"),
        ({"train": {"epochs": True}}, "must be a whole number"),
        ({"train": {"epochs": None}}, "train.epochs is null"),
        ({"train": {"epochs": 0}}, "must be at least 1"),
        ({"train": {"lr": 0}}, "must be above 0"),
        ({"train": {"lr": float("nan")}}, "must be a number"),
        ({"train": {"warmup": 100}}, "must be at most 1"),
        ({"train": {"schedule": "cos"}}, "must be linear, cosine or polynomial"),
        ({"loss": {"weights": [1, "a"]}}, "loss.weights[1] is 'a'"),
        ({"loss": {"weights": {"x": None}}}, "loss.weights.x is null"),
        ({"data": {"id": 1.5}}, "must be text or null"),
    ],
)
def test_mistakes_are_named(values, message):
    with pytest.raises(UserError, match=re.escape(message)):
        parse(TrainConfig, values)


def test_the_settings_page_names_every_train_key():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert [key for key in dotted_keys(TrainConfig) if f"`{key}`" not in page] == []


def test_an_added_setting_counts_only_once_it_is_changed():
    section = make_dataclass("Added", [("rate", float, 0.0), ("steps", int, 3)])
    added = [("mix_up", float, 0.0), ("noise", section, field(default_factory=section))]
    later = make_dataclass("Train", added, bases=(Train,))
    before = deciding_settings(Train())
    assert list(deciding_settings(later()).items()) == list(before.items())
    assert deciding_settings(later(mix_up=0.1, noise=section(steps=4))) == before | {
        "mix_up": 0.1,
        "noise": {"steps": 4},
    }


def test_the_home_folder_is_expanded_in_paths_only():
    data = {"train": ["~/a.csv"], "template": {"a": "~/{text}"}, "replace": [["~/", "~/x"]], "targets": "~/day"}
    found = parse(TrainConfig, {"data": data}).data
    assert found.train == [str(Path.home() / "a.csv")]
    assert (found.template, found.replace, found.targets) == (data["template"], data["replace"], ["~/day"])
