from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import finetune
from finetune.config.data import Data
from finetune.data.batch import Batcher
from finetune.fast import graphs, short_inputs
from finetune.fast.short_inputs import LARGEST, NAME, ReplayedStack, agrees
from finetune.model.attention.sequences import Sequences
from finetune.model.backbones.load import load_backbone
from finetune.model.backbones.source import BackboneSource
from finetune.runtime.device import Compute
from tests import tiny

CPU = Compute("fp32", device=torch.device("cpu"))


@pytest.fixture
def replayed(backbone, monkeypatch):
    """A stack whose "graphs" run again on the CPU. Like a real one, each knows only the tensors that it was given."""

    def from_bounds(bounds, lengths, fused):
        found = bounds.diff().tolist()
        assert min(found) >= 0 and max(found) <= lengths[0] == bounds[-1]
        return Sequences(bounds.unique(), [each for each in found if each], fused=False)

    monkeypatch.setattr(short_inputs, "Sequences", from_bounds)
    monkeypatch.setattr(ReplayedStack, "capture", lambda self, forward: forward)
    return lambda family: ReplayedStack(load_backbone(BackboneSource(backbone(family))), CPU, [1, 3])


@pytest.mark.parametrize("family", ["deberta-v2", "bert", "mistral"])
@torch.no_grad()
def test_padding_to_a_bucket_changes_no_text(replayed, family):
    stack, random = replayed(family), np.random.default_rng(0)
    batcher = tiny.batcher(stack.backbone.source, rows=60)
    batches = [batcher.batch(random.choice(60, count, replace=False), "cpu") for count in (9, 1, 20, 2, 1, 33, 60, 3)]
    expected = [stack.backbone(batch, [1, 3]) for batch in batches]
    assert agrees(stack) and stack.backbone.call_stack is stack
    stack.replays.clear()
    stack.hidden.fill_(torch.nan)
    torch.testing.assert_close([stack.backbone(batch, [1, 3]) for batch in batches], expected, atol=1e-4, rtol=1e-4)
    short = [len(batch.ids) for batch in batches if len(batch.ids) <= LARGEST and len(batch.lengths) <= 32]
    assert set(stack.replays) == {-(-tokens // 64) * 64 for tokens in short} and len(short) == 6


def test_a_graph_that_ignores_new_input_is_refused(replayed, monkeypatch, capsys):
    monkeypatch.setattr(ReplayedStack, "capture", lambda self, forward: forward() or (lambda: None))
    stack = replayed("bert")
    assert not agrees(stack) and stack.backbone.call_stack is None
    assert f"Not using {NAME}" in capsys.readouterr().out


@torch.no_grad()
def test_a_later_capture_that_fails_leaves_the_plain_path(replayed, monkeypatch):
    stack = replayed("bert")
    batch = tiny.batcher(stack.backbone.source).batch(np.arange(3), "cpu")
    expected = stack.backbone(batch, [1, 3])
    stack.backbone.call_stack, stack.backbone.tried[NAME] = stack, True
    monkeypatch.setattr(ReplayedStack, "capture", lambda self, forward: 1 / 0)
    torch.testing.assert_close(stack.backbone(batch, [1, 3]), expected)


@torch.no_grad()
def test_short_texts_that_share_a_template_are_replayed(replayed):
    stack, table = replayed("mistral"), tiny.table(3)
    table["text"] = " ".join(tiny.PLAIN) + " " + table["text"]
    batcher = Batcher(stack.backbone.source.encode(table, Data(text=["text"]), 60))
    batcher.shared_cost, stack.backbone.call_stack = 0.1, stack
    stack.backbone(batch := batcher.batch(np.arange(3), "cpu"), [1, 3])
    assert batch.prefixes and stack.replays


@pytest.mark.parametrize("fp8", [False, True])
def test_the_check_allows_for_8_bit_products(replayed, monkeypatch, fp8):
    stack, call = replayed("bert"), ReplayedStack.__call__
    monkeypatch.setattr(ReplayedStack, "__call__", lambda *given: [1.2 * each for each in call(*given)])
    stack.backbone.tried["fp8 products"] = fp8
    assert agrees(stack) == fp8


def test_all_models_capture_on_one_stream_after_a_warm_up(backbone, monkeypatch, request):
    stacks = [ReplayedStack(load_backbone(BackboneSource(backbone())), CPU, [3]) for _ in range(2)]
    monkeypatch.setattr(torch, "cuda", cuda := MagicMock())
    request.addfinalizer(graphs._capture_stream.cache_clear)
    graphs._capture_stream.cache_clear()
    for stack in stacks:
        stack._pool = None
        stack.capture(cuda.forward)
    steps = [name.rpartition(".")[2] for name, _, _ in cuda.mock_calls if "forward" in name or "capture" in name]
    assert steps == ["forward", "capture_begin", "forward", "capture_end"] * 2
    assert cuda.Stream.call_count == 1


@pytest.mark.cuda
@pytest.mark.parametrize(("family", "adapter"), [("deberta-v3", "none"), ("roberta", "lora"), ("qwen3", "lora")])
def test_a_loaded_run_replays_short_texts(trained, backbone, family, adapter):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs fused attention")
    wide = {"model.backbone": backbone(family, hidden_size=128, intermediate_size=256, initializer_range=0.05)}
    path = trained(f"adapter={adapter}", **wide).path
    run, texts = finetune.load(path), list(tiny.table(12, seed=1)["text"])
    expected = finetune.load(path, fast="off").predict(texts)["score"]
    for size in (1, 5, 1):
        found = [run.predict(texts[start : start + size])["score"] for start in range(0, 12, size)]
        np.testing.assert_allclose(np.concatenate(found), expected, atol=0.02)
    backbones = [each.regressor.backbone for each in run._predictor._loaded.values()]
    assert all(each.tried[NAME] and all(each.call_stack.replays.values()) for each in backbones)
