"""The arithmetic of memory, against what real tensors take, and the dry run that reports it."""

import re
import shutil

import pytest
from transformers import AutoConfig

from finetune.config.training import TrainConfig
from finetune.errors import UserError
from finetune.model.backbones.source import BackboneSource
from finetune.training.memory import Footprint
from finetune.training.train import train

QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151_936}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


@pytest.fixture(scope="module")
def large(backbone, tmp_path_factory):
    """A config and a tokenizer, with no weights."""
    folder = tmp_path_factory.mktemp("large") / "model"
    shutil.copytree(backbone("qwen3"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    AutoConfig.for_model("qwen3", **QWEN3_8B).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "overrides", ["adapter=none train.precision=fp32", "adapter=lora train.precision=bf16 train.ema=0.9"]
)
def test_what_is_held_at_rest_is_what_an_engine_holds(engine, backbone, overrides):
    made = engine(f"model.backbone={backbone('llama', hidden_size=256, intermediate_size=512)}", *overrides.split())
    tensors = [*made.regressor.parameters(), *made.optimizer.state().values(), made.optimizer.sums]
    held = sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())
    words = len(set(made.batcher.encoded.ids))
    assert Footprint(made.config, made.source, made.config.adapter.kind, words).held == pytest.approx(held, rel=0.03)


def test_a_step_of_a_large_model_is_near_what_a_card_measured(large):
    peak = Footprint(TrainConfig(), BackboneSource(large), "lora", 10_000).peak(4096, 512)
    assert peak / 2**30 == pytest.approx(40.9, rel=0.1)


@pytest.mark.parametrize(
    ("overrides", "conclusion"),
    [
        ("adapter=lora train.card_gb=80", r"adapter=lora fits\."),
        (
            "adapter=none train.card_gb=80",
            r"does not fit\. It would with adapter=lora or adapter=fp8 or adapter=qlora\.",
        ),
        ("adapter=lora train.card_gb=16", r"does not fit\. It would with adapter=fp8 or adapter=qlora\."),
        ("adapter=qlora train.card_gb=7", r"adapter=qlora fits, with gradient checkpointing"),
        ("adapter=qlora train.card_gb=4", r"a larger card"),
    ],
)
def test_a_dry_run_says_what_fits_with_no_weights_and_no_card(settings, large, tmp_path, capsys, overrides, conclusion):
    assert train(settings(f"model.backbone={large}", "dry_run=true", *overrides.split())) is None
    assert re.search(conclusion, capsys.readouterr().out)
    assert not list(tmp_path.iterdir())


def test_the_longest_text_that_is_offered_just_fits(large):
    needs = Footprint(TrainConfig(), BackboneSource(large), "qlora", 10_000)
    length = needs.longest_text(16e9, 100_000)
    assert needs.verdict(16e9, length, length)
    assert needs.verdict(16e9, length + 1, length + 1) is None


def test_a_cards_size_is_for_dry_runs(settings):
    with pytest.raises(UserError, match="without dry_run=true"):
        settings("train.card_gb=24")
