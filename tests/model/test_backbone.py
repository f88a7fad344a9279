"""It is still the pretrained model: packed states and gradients against stock transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModel

from finetune.errors import UserError
from finetune.model.attention import sequences
from finetune.model.backbones import packed
from finetune.model.backbones.load import PaddedBackbone, load_backbone
from finetune.model.backbones.source import BackboneSource
from finetune.runtime.device import Compute
from finetune.training.trainable import reinitialise
from tests import tiny


def compare_with_stock(name, length=60, padded=False):
    source = BackboneSource(name)
    ours, stock = load_backbone(source), AutoModel.from_pretrained(name, attn_implementation="eager").eval()
    assert isinstance(ours, PaddedBackbone) == padded  # A wrong packed path falls back, and would match.
    batch = tiny.batcher(source, length=length).batch(np.arange(9), "cpu")
    layers = [0, 1, source.depth]
    outputs = [stock(input_ids=ids[None], output_hidden_states=True) for ids in batch.ids.split(batch.lengths)]
    expected = [torch.cat([each.hidden_states[layer][0] for each in outputs]) for layer in layers[:2]]
    expected.append(torch.cat([each.last_hidden_state[0] for each in outputs]))
    found = ours(batch, layers)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    upstream = torch.randn(expected[-1].shape, generator=torch.Generator().manual_seed(0)) / len(batch.ids)
    found[-1].backward(upstream)
    expected[-1].backward(upstream)
    theirs = {name: each.grad for name, each in stock.named_parameters() if each.grad is not None}
    mine = {name: each.grad for name, each in ours.model.named_parameters() if each.grad is not None}
    torch.testing.assert_close(mine, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_states_and_gradients_match_transformers(backbone, family):
    compare_with_stock(backbone(family), padded=family in tiny.PADDED)


@pytest.mark.parametrize("family", ["deberta-v1", "deberta-v3", "bert", "modernbert", "gemma2"])
@pytest.mark.parametrize("call_cost", [-1, 10**9])
def test_grouping_texts_changes_nothing(backbone, monkeypatch, family, call_cost):
    monkeypatch.setitem(sequences.CALL_COST, "cpu", call_cost)
    compare_with_stock(backbone(family))


@pytest.mark.parametrize("family", ["deberta-v1", "deberta-v3"])
def test_short_texts_read_the_middle_of_the_position_table(backbone, family):
    compare_with_stock(backbone(family), length=11)


@pytest.mark.pretrained
def test_pretrained_weights_match_transformers():
    compare_with_stock("sentence-transformers/all-MiniLM-L6-v2")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_trains_under_autocast(backbone, family):
    source = BackboneSource(backbone(family))
    model, batch = load_backbone(source), tiny.batcher(source).batch(np.arange(9), "cpu")
    with Compute("bf16", device=torch.device("cpu")).autocast():
        (half,) = model(batch, [source.depth])
    half.square().sum().backward()
    (full,) = model(batch, [source.depth])
    assert 0 < (half - full).norm() < 0.05 * full.norm()


@pytest.mark.parametrize("family", [*tiny.ENCODERS, "llama"])
def test_dropout_is_off_unless_asked_for(backbone, family):
    source = BackboneSource(backbone(family))
    batch = tiny.batcher(source).batch(np.arange(9), "cpu")
    for dropout in (0.0, 0.2):
        model = load_backbone(source, dropout).train()
        assert torch.equal(*(model(batch, [3])[0] for _ in range(2))) == (dropout == 0)


@pytest.mark.parametrize("family", [*tiny.ENCODERS, "llama", "gemma", "mpnet"])
def test_reinitialising_redraws_the_top_layer_only(backbone, family):
    model = load_backbone(BackboneSource(backbone(family)))
    with torch.no_grad():
        before = {each: each.add_(0.5).clone() for each in model.parameters()}
    reinitialise(model, 1)
    assert {each for each in before if not torch.equal(each, before[each])} == set(model.layers[-1].parameters())


def test_a_family_that_packs_wrongly_runs_padded(backbone, monkeypatch, capsys):
    embed = packed.Bert.embed
    monkeypatch.setattr(
        packed.Bert, "embed", lambda self, ids, positions, types: embed(self, ids, positions + 1, types)
    )
    compare_with_stock(backbone("bert"), padded=True)
    assert "runs padded" in capsys.readouterr().out


def test_a_half_precision_checkpoint_with_a_task_head_loads_in_float32(backbone, tmp_path):
    from transformers import AutoModelForQuestionAnswering

    AutoModelForQuestionAnswering.from_pretrained(backbone("deberta-v3")).half().save_pretrained(tmp_path)
    assert {each.dtype for each in load_backbone(BackboneSource(tmp_path)).parameters()} == {torch.float32}


def test_missing_weights_and_tokenizers_are_refused(backbone, tmp_path):
    model = AutoModel.from_pretrained(backbone("bert"))
    state = {name: each for name, each in model.state_dict().items() if "layer.1.output.dense" not in name}
    model.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises(UserError, match=r"no weights for encoder\.layer\.1\.output"):
        load_backbone(BackboneSource(tmp_path))
    with pytest.raises(UserError, match="tokenizer"):
        _ = BackboneSource(tmp_path).tokenizer


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_clone_without_its_large_files_is_refused(backbone, tmp_path, file):
    BackboneSource(backbone("bert")).config.save_pretrained(tmp_path)
    (tmp_path / file).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match="git lfs pull"):
        load_backbone(BackboneSource(tmp_path))


@pytest.mark.parametrize("family", tiny.PADDED)
def test_texts_share_a_call_where_padding_is_harmless(backbone, family):
    source = BackboneSource(backbone(family))
    ours, calls = load_backbone(source), []
    ours.model.register_forward_hook(lambda *arguments: calls.append(1))
    ours(tiny.batcher(source).batch(np.arange(9), "cpu"), [3])
    assert len(calls) == 1


@pytest.mark.parametrize(("family", "limit"), [("bert", 64), ("roberta", 64), ("mpnet", 64), ("deberta-v3", None)])
def test_position_limit(backbone, family, limit):
    assert BackboneSource(backbone(family)).position_limit == limit


def test_ministral_scales_queries_by_position(backbone, tmp_path):
    source = BackboneSource(backbone("ministral3"))
    model = AutoModel.from_pretrained(source.name)
    model.config.rope_parameters |= {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
    model.save_pretrained(tmp_path)
    source.tokenizer.save_pretrained(tmp_path)
    compare_with_stock(str(tmp_path))
