import re

import pytest
from hydra import compose as hydra_compose
from hydra import initialize_config_dir

from finetune import api
from finetune.commands import COMMANDS, SHIPPED
from finetune.compose.arguments import group_options
from finetune.config.parse import to_dict
from finetune.config.training import Train
from finetune.errors import UserError

DATA = ["data.train=a.csv", "data.text=text", "data.targets=[x,y]"]
GLOBAL = "# @package _global_\n"
CHOICES = [
    (command.name, key, option)
    for command in COMMANDS.values()
    if command.name != "refit"  # Its groups are those of train, and describe a student.
    for key, folder in command.groups.items()
    for option in group_options(folder, [])
]


def compose(*arguments, **keywords):
    return api.compose("train", [*DATA, *arguments], **keywords)


@pytest.fixture
def own(tmp_path):
    """`own({"recipe/a": text})` writes a config folder, and gives a `compose` that uses it."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / f"{name}.yaml").write_text(text)
        return lambda *arguments: compose(*arguments, config_dir=tmp_path)

    return write


@pytest.mark.parametrize(("command", "key", "option"), CHOICES)
def test_every_shipped_choice_builds(command, key, option):
    missing = {"data.train": "a.csv", "data.text": "text", "data.targets": "[x,y]"}
    arguments = [f"{key}={option}"]
    while True:  # A recipe names some of its columns itself.
        try:
            config = api.compose(command, arguments)
            break
        except UserError as error:
            needed = str(error).partition(" is not set")[0]
            assert needed in missing, error
            arguments.append(f"{needed}={missing.pop(needed)}")
    defaults = [("model", "deberta-v3-base"), ("pooling", "mean"), ("loss", "mse")]
    is_default = option == "none" or (key, option) in defaults
    assert (to_dict(config) == to_dict(api.compose(command, DATA))) == is_default


def test_every_shipped_folder_belongs_to_a_command():
    folders = {each.name for each in SHIPPED.iterdir() if each.is_dir()}
    used = {folder for command in COMMANDS.values() for folder in command.groups.values()}
    assert folders == used | {"accelerate", "hydra"}


def test_order_is_preset_adapter_recipe_command_line(own):
    compose = own({"recipe/mine": GLOBAL + "train: {lr: 0.5}"})
    preset, adapter = compose("model=minilm").train.lr, compose("adapter=lora", "model=minilm").train.lr
    assert Train.lr < preset < adapter
    assert compose("recipe=mine", "adapter=lora", "model=minilm").train.lr == 0.5
    assert compose("train.lr=0.25", "recipe=mine", "adapter=lora").train.lr == 0.25


def test_a_large_presets_rate_follows_the_adapter(own):
    compose = own({"recipe/mine": GLOBAL + "train: {lr: 0.5}"})
    found = [compose("model=qwen3-32b", *more.split()) for more in ("", "adapter=lora", "adapter=none", "recipe=mine")]
    expected = [("qlora", 1e-4), ("lora", 1e-4), ("none", 5e-6), ("qlora", 0.5)]
    assert [(each.adapter.kind, each.train.lr) for each in found] == expected
    assert api.compose("probe", [*DATA, "model=qwen3-32b"]).model.backbone == [found[0].model.backbone]


@pytest.mark.parametrize("how", ["defaults: [override /pooling: two_stage]", "pooling: {_target_: a.B, unit: word}"])
def test_a_preset_may_choose_the_pooling_and_lose_to_the_command_line(own, how):
    compose = own({"model/mine": GLOBAL + how})
    assert "unit" in compose("model=mine").pooling.options
    assert compose("model=mine", "pooling=mean").pooling == compose().pooling


RECIPE = """
defaults: [override /pooling: two_stage, override /adapter: lora, override /model: roberta-base]
pooling: {unit: word, part: text}
adapter: {rank: 4}
"""


def test_a_replaced_choice_leaves_its_own_options_behind(own):
    compose = own({"recipe/mine": GLOBAL + RECIPE})
    assert compose("recipe=mine", "pooling=two_stage").pooling.options["unit"] == "word"
    for replacement in ("pooling=max", "pooling._target_=finetune.model.pooling.MaxPooling"):
        pooling = compose("recipe=mine", replacement).pooling
        assert (pooling._target_, pooling.options, pooling.part) == (
            compose("pooling=max").pooling._target_,
            {},
            "text",
        )
    assert compose("recipe=mine", "pooling=lstm").pooling.options == compose("pooling=lstm").pooling.options
    assert compose("recipe=mine", "adapter=none").adapter == compose().adapter
    assert compose("recipe=mine", "adapter=qlora").adapter.rank == 4
    assert compose("recipe=mine", "model=minilm").model == compose("model=minilm").model


def test_a_typed_choice_beats_a_recipe_that_sets_the_keys_itself(own):
    compose = own({"recipe/mine": GLOBAL + "model: {backbone: b, dropout: 0.1}\nloss: {_target_: a.B, gamma: 2}"})
    config = compose("recipe=mine", "model=minilm", "loss=l1")
    assert (config.model.backbone, config.model.dropout) == (compose("model=minilm").model.backbone, 0.1)
    assert config.loss == compose("loss=l1").loss


def test_a_recipe_builds_on_another(own):
    second = "defaults: [mine, override /pooling: cls, _self_]\ninfer: {max_length: '${train.max_length}'}"
    config = own({"recipe/mine": GLOBAL + RECIPE, "recipe/second": GLOBAL + second})(
        "recipe=second", "train.max_length=9"
    )
    assert (config.adapter.rank, config.pooling.options, config.infer.max_length) == (4, {}, 9)


def test_a_typed_mapping_or_list_replaces_the_recipes():
    assert compose("recipe=essays", "loss.weights=[1,2]").loss.weights == [1, 2]
    assert compose("recipe=essays", "loss.weights={x:3}").loss.weights == {"x": 3}
    assert compose("recipe=essays", "~loss.weights").loss.weights is None


def test_own_groups_and_files_that_share_a_shipped_name(own, tmp_path):
    compose = own({"box/big": GLOBAL + "seed: 7", "pooling/max": "_target_: mine.py:Max", "out/x": ""})
    assert compose("box=big").seed == compose("+box=big").seed == 7
    assert compose("pooling=max").pooling._target_ == "mine.py:Max"
    assert compose("out=x").out == "x"


def test_a_probe_takes_only_a_presets_backbone():
    config = api.compose("probe", [*DATA, "model=smollm2-135m", "recipe=svr"])
    assert (config.model.backbone, config.head.kind) == ([compose("model=smollm2-135m").model.backbone], "svr")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GLOBAL + "train: {epoch: 1}", 'recipe/mine.yaml: There is no setting "train.epoch"'),
        (GLOBAL + "train: {power: 2}", "train.power does nothing"),
        (GLOBAL + "train: {epochs: [", "mine.yaml"),
        (GLOBAL + "train: 3", "train is a section"),
        (GLOBAL + "- 1", "not a list"),
        (GLOBAL + "seed: ???", "seed"),
        (GLOBAL + "1: 2", 'no setting "1"'),
        (GLOBAL + "defaults: [override /pooling: nope]", "pooling/nope"),
        (GLOBAL + "defaults: 3", "defaults must be a list"),
        ("train: {epochs: 1}", "@package _global_"),
    ],
)
def test_a_fault_in_ones_own_file_is_named(own, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        own({"recipe/mine": text})("recipe=mine")


def test_a_mistyped_choice_gets_the_nearest():
    with pytest.raises(UserError, match='Did you mean "attention"'):
        compose("pooling=atention")
    with pytest.raises(UserError, match=r"model\.backbone=org/name"):
        compose("model=org/name")


def test_the_callers_own_hydra_is_left_alone(tmp_path):
    (tmp_path / "theirs.yaml").write_text("a: 1")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose("pooling=max") == compose("pooling=max") != compose()
        assert hydra_compose("theirs", ["a=2"]) == {"a": 2}
