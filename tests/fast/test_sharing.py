"""Shared prefixes, against the plain path that computes every token of every text."""

import numpy as np
import pytest
import torch

from finetune.config.data import Data
from finetune.config.probes import Embed
from finetune.data.batch import Batcher
from finetune.fast.graphs import GraphedStack
from finetune.fast.paths import compile_layer, speed_up, worst_error
from finetune.fast.sharing import NAME, share_prefixes, tokens_to_capture
from finetune.inference.predictor import PredictOptions
from finetune.model.attention import sequences, standard
from finetune.model.backbones.load import load_backbone
from finetune.model.backbones.packed import PackedBackbone, Stored
from finetune.model.backbones.source import BackboneSource
from finetune.probes.embedder import Embedder
from finetune.runtime.device import Compute
from finetune.training.fine_tuned import FineTunedPredictor
from tests import tiny

CPU = Compute("fp32", device=torch.device("cpu"))
DECODERS = [*tiny.DECODERS, "ministral3"]
RUBRIC = " ".join(tiny.PLAIN)


def graded(rows=10):
    """A rubric, one of two sources and an answer; with a copy, a text that is another's start, and strangers."""
    table, sources = tiny.table(rows, longest=14), [" ".join(tiny.GOOD * 2), " ".join(tiny.BAD * 3)]
    texts = [f"{RUBRIC} {sources[row % 2]} {text}" for row, text in enumerate(table["text"])]
    texts[-4:] = [texts[0], f"{RUBRIC} {sources[0]}", "", table["text"][0]]
    return table.assign(text=texts)


def prepare(name, compute=CPU, window=None, **options):
    source = BackboneSource(name)
    batcher = Batcher(source.encode(graded(), Data(text=["text"]), 60), window=window)
    return load_backbone(source, compute=compute, **options).train(), batcher


def results(model, batch, stored=None):
    states = model(batch, [1, 3], stored)
    upstream = torch.randn(2, *states[0].shape, generator=torch.Generator().manual_seed(0)) / len(batch.ids)
    (torch.stack(states) * upstream.to(batch.ids.device)).sum().backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None and each.grad.any()]
    model.zero_grad()
    return [*states, *gradients]


def plain_and_shared(model, batcher, compute=CPU):
    rows = np.arange(len(batcher.costs))
    plain = batcher.batch(rows, compute.device)
    assert share_prefixes(model, batcher, compute, [3]) == [NAME]
    return plain, batcher.batch(rows, compute.device)


def assert_agree(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", DECODERS)
def test_states_and_gradients_match_the_plain_path(backbone, monkeypatch, family):
    model, batcher = prepare(backbone(family))
    plain, shared = plain_and_shared(model, batcher)
    expected, read = results(model, plain), []
    model.layers[0].register_forward_hook(lambda layer, inputs, output: read.append(inputs[0].shape[1]))
    for call_cost in (-(10**9), 100, 10**9):  # A call for each text, for a few, and for all.
        monkeypatch.setitem(sequences.CALL_COST, "cpu", call_cost)
        assert_agree(results(model, shared), expected)
    assert max(read) < 0.5 * len(plain.ids)


@pytest.mark.parametrize("window", [None, 16])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_with_windows_checkpointing_and_stored_states(backbone, window, checkpointing):
    model, batcher = prepare(backbone("gemma3"), window=window)
    plain, shared = plain_and_shared(model, batcher)
    stored = Stored(1, model(plain, [1])[0].detach())
    expected = [results(model, plain), results(model, plain, stored)]
    model.checkpointing = checkpointing
    assert_agree([results(model, shared), results(model, shared, stored)], expected)


def flash_on_a_cpu(query, key, value, bounds, key_bounds, *_, scale, window_size, aligned=1):
    """What `varlen_attn` computes: each sequence's last query is lined up with its last key."""
    places = [torch.arange(each.shape[0]) for each in (query, key)]
    asks, owns = ((place[:, None] >= ends[1:]).sum(1) for place, ends in zip(places, (bounds, key_bounds), strict=True))
    distance = (places[0] - bounds[asks + aligned])[:, None] - (places[1] - key_bounds[owns + aligned])
    seen = (asks[:, None] == owns) & (distance >= 0)
    if window_size[0] >= 0:
        seen = seen & (distance <= window_size[0])
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value)


@pytest.mark.parametrize("family", [name for name in DECODERS if name != "gemma2"])
def test_the_fused_path_agrees_and_a_layer_is_one_graph_for_any_tree(backbone, monkeypatch, family):
    model, batcher = prepare(backbone(family))
    choices = [np.arange(10), np.arange(5), np.arange(2, 9)]
    expected = [results(model, batcher.batch(rows, "cpu")) for rows in choices]
    monkeypatch.setattr(standard, "varlen_attn", flash_on_a_cpu)
    model.fused, graphs, counts = True, [], []
    assert share_prefixes(model, batcher, CPU, [3]) == [NAME]
    if family in ("ministral3", "gemma3"):  # Tracing is slow, and the attention is the same function in all.
        torch._dynamo.reset()
        model.call_layer = compile_layer(model.apply_layer, lambda graph, inputs: graphs.append(graph) or graph.forward)
    for rows, plain in zip(choices, expected, strict=True):
        assert_agree(results(model, batcher.batch(rows, "cpu")), plain)
        counts.append(len(graphs))
    assert set(counts) == {{"ministral3": 1, "gemma3": 2}.get(family, 0)}  # Gemma 3 has two kinds of layer.


def test_a_kernel_that_lines_up_first_tokens_fails_the_self_check(backbone, monkeypatch, capsys):
    model, batcher = prepare(backbone("llama"))
    monkeypatch.setattr(standard, "varlen_attn", lambda *given, **named: flash_on_a_cpu(*given, **named, aligned=0))
    assert share_prefixes(model, batcher, CPU, [3]) == [NAME]
    model.fused = True
    assert share_prefixes(model, batcher, CPU, [3]) == []
    assert "Not using shared prefixes: its results differ" in capsys.readouterr().out
    assert batcher.batch(np.arange(10), "cpu").prefixes is None
    assert model.call_stack is None


def test_nothing_is_shared_or_checked_where_it_would_be_wrong_or_useless(backbone):
    decoder, batcher = prepare(backbone("llama"))
    unlike = Batcher(decoder.source.encode(tiny.table(), Data(text=["text"]), 60))
    encoder, alike = prepare(backbone("modernbert"))
    off = Compute("fp32", "off", CPU.device)
    for model, texts, compute in [(decoder, batcher, off), (decoder, unlike, CPU), (encoder, alike, CPU)]:
        assert share_prefixes(model, texts, compute, [3]) == []
        assert texts.batch(np.arange(10), "cpu").prefixes is None
        assert not model.shares_with


def test_dropout_stays_on_and_draws_one_mask_for_a_prefix(backbone):
    model, batcher = prepare(backbone("llama"), dropout=0.3)
    _, shared = plain_and_shared(model, batcher)
    first, second = (model(shared, [3])[0].split(shared.lengths) for _ in range(2))
    assert torch.equal(first[0][:13], first[1][:13])
    assert not torch.allclose(first[0][:13], second[0][:13])


@pytest.mark.parametrize(
    ("largest", "width", "rows", "gradients", "replays"),
    [
        (4096, 32, range(10), True, True),
        (4096, 32, range(10), False, False),
        (64, 32, range(10), True, False),
        (4096, 10**5, range(10), True, False),
        (4096, 10**5, [0, 1, *[9] * 40], True, True),
    ],
)
def test_a_pass_that_fits_prefers_a_graph_if_it_is_small_or_shares_little(
    backbone, monkeypatch, largest, width, rows, gradients, replays
):
    model, _ = prepare(backbone("llama"))
    table, calls = graded(), []
    table.loc[9, "text"] = "a clear essay"  # Too short to share.
    batcher = Batcher(model.source.encode(table, Data(text=["text"]), 60))
    plain_and_shared(model, batcher)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(GraphedStack, "__call__", lambda self, *inputs: calls.append(1) or model.stack(*inputs))
    model.call_stack, model.source.width = GraphedStack(model, CPU, 0, [3], largest, 64, 64), width
    batch = batcher.batch(np.array(rows), "cpu")
    with torch.set_grad_enabled(gradients):
        model(batch, [3])
    assert batch.prefixes and bool(calls) == replays


def test_graphs_leave_the_memory_to_large_passes_that_run_as_trees(backbone):
    model, batcher = prepare(backbone("llama"))
    assert tokens_to_capture(model, batcher, 8, 400, 400) == 400
    plain_and_shared(model, batcher)
    assert tokens_to_capture(model, batcher, 8, 400, 400) == 400
    model.source.width = 10**5
    assert tokens_to_capture(model, batcher, 8, 400, 400) == model.launch_tokens == 40
    assert tokens_to_capture(model, batcher, 1, 400, 400) == 400  # A text alone shares nothing.


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma2", "gemma3"])
@pytest.mark.parametrize(("precision", "fast"), [("fp32", "auto"), ("bf16", "auto"), ("bf16", "on")])
def test_on_a_gpu(backbone, family, precision, fast):
    compute = Compute(precision, fast)
    model, batcher = prepare(backbone(family), compute)
    with compute.autocast():
        expected = results(model, batcher.batch(np.arange(10), "cuda"))
    speed_up(model, compute, 1)
    _, shared = plain_and_shared(model, batcher, compute)
    with compute.autocast():
        assert worst_error(results(model, shared), expected) < (1e-4 if precision == "fp32" else 0.05)


@pytest.mark.parametrize(
    "overrides",
    [
        ["pooling=last", "adapter=lora"],
        ["pooling=layer_mix", "train.token_budget=70"],
        ["pooling=two_stage", "model.freeze_layers=1"],
    ],
)
def test_a_run_trains_and_predicts_as_it_does_with_fast_off(trained, monkeypatch, overrides):
    trees, stack_tree = [], PackedBackbone.stack_tree
    monkeypatch.setattr(PackedBackbone, "stack_tree", lambda *given: trees.append(1) or stack_tree(*given))
    table = graded(24).query("text != ''")
    plain = trained(*overrides, "fast=off", family="qwen3", train=table)
    assert not trees
    shared = trained(*overrides, family="qwen3", train=table)
    assert len(trees) > 2  # The self-check makes one.
    np.testing.assert_allclose(tiny.predictions(shared), tiny.predictions(plain), atol=1e-3)
    trees.clear()
    found = FineTunedPredictor(plain, PredictOptions()).predict(plain.rows)
    assert len(trees) > 1
    np.testing.assert_allclose(found, FineTunedPredictor(plain, PredictOptions(fast="off")).predict(plain.rows), 1e-5)


def test_a_probe_pools_the_same_states(backbone):
    found = {}
    for fast in ("auto", "off"):
        embedder = Embedder(backbone("mistral"), Data(text=["text"]), Embed(pooling=["mean", "max", "last"]), fast)
        batcher = embedder.batcher(graded())
        found[fast] = np.stack(embedder.embed(batcher))
        assert (batcher.shared_cost is None) == (fast == "off")
    np.testing.assert_allclose(found["auto"], found["off"], atol=1e-5)
