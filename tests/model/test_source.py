"""Checkpoints as they are really published: each opens, or its message names the cause."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForImageTextToText, T5EncoderModel

from finetune.config.data import Data
from finetune.config.probes import Embed
from finetune.errors import UserError
from finetune.model.backbones.load import PaddedBackbone, load_backbone
from finetune.model.backbones.source import BackboneSource, save_copy
from finetune.probes.embedder import Embedder
from finetune.runtime.device import Compute
from finetune.training.job import Job
from finetune.training.teachers import TrainingTables
from tests import tiny

CPU = torch.device("cpu")


def assert_matches(name, stock):
    source = BackboneSource(name)
    ours, batch = load_backbone(source), tiny.batcher(source).batch(np.arange(9), "cpu")
    with torch.no_grad():
        expected = [stock.eval()(input_ids=ids[None]).last_hidden_state[0] for ids in batch.ids.split(batch.lengths)]
        (found,) = ours(batch, [source.depth])
    torch.testing.assert_close(found[:, : source.top_width], torch.cat(expected), atol=1e-4, rtol=1e-4)
    return ours


@pytest.fixture
def one_fold(trained):
    """Trains a run, and checks that its first model, once stored, gives its OOF predictions again."""
    from finetune.inference.predictor import PredictOptions
    from finetune.training.fine_tuned import FineTunedPredictor

    def check(*overrides, **values):
        run = trained("train.batch_size=20", *overrides, **values)
        held_out = run.oof["fold"].to_numpy() == 0
        found = FineTunedPredictor(run, PredictOptions()).predict(run.rows[held_out], "fold-0")
        np.testing.assert_allclose(found, run.oof[held_out][["pred_score", "pred_size"]], rtol=1e-4)
        return run

    return check


@pytest.mark.parametrize("family", tiny.MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint_is_the_backbone(backbone, family, tmp_path):
    whole = AutoModelForImageTextToText.from_pretrained(backbone(family)).model
    ours = assert_matches(backbone(family), whole)
    assert ours.model.state_dict().keys() == whole.language_model.state_dict().keys()
    assert isinstance(ours, PaddedBackbone) == (family not in ("gemma3-vision", "mistral3-vision", "ministral3-vision"))
    assert ours.source.is_decoder
    save_copy(ours.source, tmp_path, half=False)
    assert load_file(tmp_path / "model.safetensors").keys() == ours.model.state_dict().keys()
    assert BackboneSource(tmp_path).is_decoder


@pytest.mark.parametrize(
    ("family", "adapter"),
    [
        ("gemma3-vision", "none"),
        ("mistral3-vision", "qlora"),
        ("gemma4-vision", "lora"),
        ("qwen3.5-vision", "lora"),
        ("t5", "none"),
        ("opt", "none"),
        ("t5", "fp8"),
        ("mamba", "lora"),
    ],
)
def test_unusual_backbones_train_and_predict(one_fold, family, adapter):
    run = one_fold(f"adapter={adapter}", family=family)
    assert not [name for file in run.path.glob("fold-0/*/*.safetensors") for name in load_file(file) if "rows" in name]


def test_the_encoder_of_t5_is_the_backbone(backbone):
    assert not assert_matches(backbone("t5"), T5EncoderModel.from_pretrained(backbone("t5"))).source.is_decoder


def test_a_top_layer_that_is_narrower_than_the_rest(backbone):
    assert_matches(backbone("opt"), AutoModel.from_pretrained(backbone("opt")))
    embedder = Embedder(backbone("opt"), Data(text=["text"]), Embed(layers=[1, -1], pooling=["mean"]), "off")
    assert [each.shape[2] for each in embedder.embed(embedder.batcher(tiny.table(4)))] == [32, 16]


@pytest.mark.parametrize(
    ("family", "change"),
    [("bert", {"return_dict": False}), ("mpnet", {"return_dict": False}), ("bert", {"output_attentions": True})],
)
def test_what_the_publisher_wanted_back_does_not_matter(backbone, tmp_path, family, change):
    file = Path(shutil.copytree(backbone(family), tmp_path / "model")) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    ours = assert_matches(file.parent, AutoModel.from_pretrained(backbone(family)))
    ours.model.save_pretrained(tmp_path / "saved")


def test_a_checkpoint_in_four_bits_needs_an_adapter(backbone, tmp_path, settings, one_fold):
    from transformers import BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModel.from_pretrained(backbone("llama"), quantization_config=nf4).save_pretrained(tmp_path / "nf4")
    tiny.tokenizer("llama").save_pretrained(tmp_path / "nf4")
    with pytest.raises(UserError, match=r"already quantised.*adapter=qlora"):
        Job(TrainingTables(settings(f"model.backbone={tmp_path / 'nf4'}")))
    one_fold(f"model.backbone={tmp_path / 'nf4'}", "adapter=qlora")


def test_a_peft_folder_is_told_apart(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')
    with pytest.raises(UserError, match=r'peft adapter, for the model "some/base".*merge_and_unload'):
        BackboneSource(tmp_path)


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def refuse(*arguments, **options):
        raise GatedRepoError("401 Client Error", response=Mock(status_code=401, headers={}))

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    with pytest.raises(UserError, match=r"gated.*hf auth login"):
        BackboneSource("some/gated")


def test_old_weights_start_no_second_download(backbone, tmp_path, monkeypatch):
    from transformers import modeling_utils

    torch.save(load_file(f"{backbone()}/model.safetensors"), tmp_path / "pytorch_model.bin")
    source, convert = BackboneSource(backbone()), Mock()
    source.name = "some/model"
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, stand_in in {
        "is_offline_mode": lambda: False,
        "cached_file": lambda _, file, **options: str(tmp_path / file) if (tmp_path / file).exists() else None,
        "has_file": lambda *arguments, **options: False,
        "Thread": convert,
    }.items():
        monkeypatch.setattr(modeling_utils, name, stand_in)
    load_backbone(source)
    assert not convert.called
    assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ


def test_running_out_of_memory_while_loading_says_what_to_do(backbone, monkeypatch):
    monkeypatch.setattr(AutoModel, "from_pretrained", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(UserError, match=r"out of memory while loading.*adapter=qlora"):
        load_backbone(BackboneSource(backbone()))


def test_weights_are_read_to_the_device_in_the_dtype_that_they_keep(backbone, monkeypatch):
    read, as_read = AutoModel.from_pretrained, {}

    def watch(*arguments, **options):
        assert options["device_map"] == {"": CPU}
        model, report = read(*arguments, **options)
        as_read.update({name: (each.dtype, each.data_ptr()) for name, each in model.named_parameters()})
        return model, report

    monkeypatch.setattr(AutoModel, "from_pretrained", watch)
    model = load_backbone(BackboneSource(backbone("llama")), compute=Compute("bf16", device=CPU), frozen=True).model
    assert {name: (each.dtype, each.data_ptr()) for name, each in model.named_parameters()} == as_read
    assert (model.layers[0].mlp.up_proj.weight.dtype, model.norm.weight.dtype) == (torch.bfloat16, torch.float32)


def test_reading_needs_no_hook_for_progress_bars(backbone, monkeypatch, capfd):
    folder = backbone()
    capfd.readouterr()
    monkeypatch.delattr("transformers.utils.logging.set_tqdm_hook", raising=False)  # As in transformers 5.0.
    load_backbone(BackboneSource(folder))
    assert capfd.readouterr().err == ""
