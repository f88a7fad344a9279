"""Lean layers, 8-bit products and half-precision weights, each against its plain twin."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from finetune.config.training import Adapter
from finetune.fast import lean, paths, products
from finetune.fast.graphs import add_gradients
from finetune.fast.lean import LeanLayers, adapters_in, gradient_sources
from finetune.fast.paths import run_sample, speed_up, worst_error
from finetune.model.adapters import Lora
from finetune.model.attention import standard
from finetune.model.attention.sequences import Sequences
from finetune.model.backbones.load import load_backbone
from finetune.model.backbones.source import BackboneSource
from finetune.runtime.device import Compute
from tests import tiny

KINDS = ["lora", "qlora", "fp8"]
DECODERS = ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3"]
ENCODERS = ["deberta-v1", "deberta-v2", "deberta-v3", "bert", "roberta", "electra", "distilbert", "modernbert"]


def cpu(precision):
    return Compute(precision, device=torch.device("cpu"))


def adapted(folder, kind, compute, **settings):
    """A backbone in training whose adapters, biases and norms are all away from their first values."""
    source = BackboneSource(folder)
    model = load_backbone(source, adapter=kind, compute=compute, frozen=True)
    Lora(model.model, source, Adapter(kind=kind, rank=4, alpha=6.0, **settings), 0)
    generator = torch.Generator().manual_seed(0)
    for name, each in model.named_parameters():
        if "lora_A" in name:
            each.data.normal_(0, 0.1, generator=generator)
        elif "lora_B" in name or each.dim() == 1:
            each.data += 0.1 * torch.randn(each.shape, generator=generator)
    return model.train()


def sample(model, compute, tokens=60, **options):
    torch.manual_seed(0)
    return run_sample(model, compute, tokens, 0, [2], longest=25, **options)


@pytest.mark.parametrize(
    ("family", "kind"),
    [*((family, kind) for family in DECODERS for kind in KINDS), *zip(ENCODERS, KINDS * 3, strict=False)],
)
def test_lean_layers_give_the_plain_states_and_gradients(backbone, family, kind):
    # In float32, which leaves no rounding for a fault to hide in.
    compute = cpu("fp32")
    model = adapted(backbone(family), kind, compute)
    expected, switch = sample(model, compute), LeanLayers(model, compute.dtype)
    switch.on = True
    assert switch.linears == adapters_in(model)
    assert worst_error(sample(model, compute), expected) < 1e-4
    switch.on = False
    assert worst_error(sample(model, compute), expected) == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", [{"dropout": 0.3}, {"modules": ["v_proj"]}])
def test_adapter_dropout_and_layers_with_no_adapter(backbone, kind, settings):
    compute = cpu("fp32")
    model = adapted(backbone("qwen2"), kind, compute, **settings)
    calm, expected = sample(model, compute), sample(model, compute, dropout=True)
    LeanLayers(model, compute.dtype).on = True
    assert worst_error(sample(model, compute, dropout=True), expected) < 1e-4
    assert (worst_error(calm, expected) > 0.1) == ("dropout" in settings)


@pytest.mark.parametrize(
    ("family", "kind", "precision"),
    [
        *((family, kind, "bf16") for family, kind in zip([*DECODERS, *ENCODERS[:4]], KINDS * 4, strict=False)),
        *((family, kind, "fp16") for family, kind in zip(["qwen3", "gemma3", "deberta-v3"], KINDS, strict=True)),
    ],
)
def test_half_precision_turns_them_on_and_only_bf16_lowers_the_stream(backbone, family, kind, precision):
    compute = cpu(precision)
    model = adapted(backbone(family), kind, compute)
    expected = sample(model, compute)
    assert speed_up(model, compute, 1) == ["lean layers"]
    found = sample(model, compute)
    assert worst_error(found, expected) < {"bf16": 0.1, "fp16": 0.015}[precision]
    assert found[0].dtype == (torch.bfloat16 if precision == "bf16" else torch.float32)
    assert model.model.get_input_embeddings().weight.dtype == compute.dtype


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e4])
def test_a_product_in_8_bits_is_close_at_any_scale(backbone, transposed, size):
    compute = cpu("fp32")
    model = adapted(backbone("qwen2"), "fp8", compute)
    frozen = LeanLayers(model, compute.dtype).linears[-1].frozen
    fast = frozen._replace(eight_bit=True, transposed=frozen.weight.T.contiguous() if transposed else None)
    torch.manual_seed(0)
    inputs = [(torch.randn(9, 48) * size), torch.randn(4, 48) / 20, torch.randn(32, 4) / 20]
    inputs[0][3] = 0  # As a graph's filler tokens are.
    rows, down, up = (each.requires_grad_() for each in inputs)
    upstream = torch.randn(9, 32) * size
    outputs = [products.adapted_product(rows, each, down, up) for each in (fast, frozen)]
    for found, expected in zip(
        *([each, *torch.autograd.grad(each, inputs, upstream)] for each in outputs), strict=True
    ):
        assert (found - expected).norm() < 0.04 * expected.norm()
    assert not torch.equal(*outputs)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma3"])
def test_8_bit_products_pass_their_check_and_stay_near_the_restored_weights_results(backbone, monkeypatch, family):
    monkeypatch.setattr(paths, "multiplies_in_fp8", lambda compute: True)
    compute = cpu("bf16")
    model = adapted(backbone(family), "fp8", compute)
    expected = sample(model, compute)
    assert speed_up(model, compute, 1) == ["lean layers", "fp8 products"]
    # All gradients together: one of these tiny matrices alone is too few values to judge such coarse rounding by.
    found, expected = (
        [states, torch.cat([each.flatten() for each in rest])] for states, *rest in (sample(model, compute), expected)
    )
    assert 0.02 < worst_error(found, expected) < 0.3


def test_a_wrong_path_is_caught_though_a_new_adapter_adds_nothing(engine, monkeypatch, capsys):
    right = products.adapted_product
    monkeypatch.setattr(
        lean, "adapted_product", lambda x, frozen, down, up, _: right(x, frozen, down, up + 2 * up.detach())
    )
    made = engine("adapter=lora", "train.precision=bf16", family="llama")
    assert made.fast_paths == [] and made.regressor.backbone.stream == torch.float32
    assert "Not using lean layers: its results differ" in capsys.readouterr().out


@pytest.mark.parametrize("alpha", [1, 64])
def test_every_later_check_sees_a_path_that_loses_a_new_adapter(engine, monkeypatch, alpha):
    made = engine("adapter=lora", f"adapter.alpha={alpha}", "train.precision=bf16", family="qwen3")
    model, right = made.regressor.backbone, products._frozen_product

    def without_adapter(*inputs):
        with monkeypatch.context() as patch:
            patch.setattr(products, "_frozen_product", lambda *given: right(*given[:4], None, None, *given[6:]))
            return model.apply_layer(*inputs)

    check = partial(sample, model, made.compute)
    assert made.fast_paths == ["lean layers"]
    assert not paths.try_path("this path", model, "call_layer", without_adapter, check, torch.bfloat16)
    assert not any(each.lora_B["default"].weight.any() for each in adapters_in(model))


@pytest.mark.parametrize("family", ["qwen3", "modernbert"])
@pytest.mark.parametrize(("adapter", "path"), [("lora", "lean layers"), ("none", "half-precision weights")])
def test_attention_dropout_fails_no_check_and_stays_on(engine, family, adapter, path):
    made = engine(f"adapter={adapter}", "model.dropout=0.1", "train.precision=bf16", family=family)
    assert made.fast_paths == [path]
    assert {getattr(each, "attention_dropout", 0.1) for each in made.regressor.backbone.modules()} == {0.1}


def test_a_card_that_cannot_multiply_in_8_bits_restores_the_weights(engine, monkeypatch, capsys):
    monkeypatch.setattr(paths, "multiplies_in_fp8", lambda compute: True)
    monkeypatch.setattr(torch, "_scaled_mm", None)
    made = engine("adapter=fp8", "train.precision=bf16", family="llama")
    assert made.fast_paths == ["lean layers"] and "Not using fp8 products" in capsys.readouterr().out
    assert made.step(np.arange(8), 0).isfinite()


@pytest.fixture
def traceable_attention(monkeypatch):
    """The fused kernels need a GPU. These stand-ins mix the same tensors, so that the rest of a layer is traced."""
    from finetune.model.attention import fused

    monkeypatch.setattr(standard, "varlen_attn", lambda query, key, value, *_, **__: query * key + value)
    monkeypatch.setattr(fused, "fused_attention", lambda q, k, v, pk, pq, *_: q * k + v + (pk + pq).mean(0))


@pytest.mark.parametrize(("family", "kind"), [("qwen3", "qlora"), ("distilbert", "fp8 products")])
def test_a_layer_traces_as_one_graph_that_keeps_no_weight(engine, traceable_attention, monkeypatch, family, kind):
    monkeypatch.setattr(paths, "multiplies_in_fp8", lambda compute: kind == "fp8 products")
    made = engine(f"adapter={kind.split()[0]}", "train.precision=bf16", family=family)
    model, compute, graphs = made.regressor.backbone, made.compute, []

    def record(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    model.fused = True
    samples = [partial(run_sample, model, compute, tokens, 1, [2], longest=25) for tokens in (45, 23)]
    expected = [each() for each in samples]
    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    model.call_layer = paths.compile_layer(model.apply_layer, backend)
    model.enable_checkpointing()
    assert all(worst_error(each(), plain) < 0.1 for each, plain in zip(samples, expected, strict=True))
    torch._dynamo.reset()
    forward, _ = graphs  # One for each token count would be more. The second is the backward pass.
    kept = [each.meta["val"] for each in forward.graph.output_node().args[0] if each.op != "placeholder"]
    shapes = {str(tuple(each.shape)) for each in kept if torch.is_tensor(each)}
    assert shapes and not shapes & {"(32, 48)", "(48, 32)"}


def kept_for_backward(model, compute, tokens):
    """Bytes a token that the second layer keeps. Differences cancel the weights, and what all layers share."""

    def kept(count, depth):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        hidden, sequences = torch.randn(count, model.source.width), Sequences(torch.tensor([0, count]), [count], False)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda each: each), compute.autocast():
            states = model.stack(hidden.requires_grad_(), torch.arange(count), sequences, 0, [depth])
        assert states[0].requires_grad
        return sum(storages.values())

    return (kept(2 * tokens, 2) - kept(tokens, 2) - kept(2 * tokens, 1) + kept(tokens, 1)) / tokens


def test_a_qlora_layer_keeps_little_for_its_backward_pass(backbone):
    """Qwen3-8B's layer at a 32nd of each width, with the limit of 200 KiB a token scaled to match."""
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 32}
    compute = cpu("bf16")
    model = adapted(backbone("qwen3", **shape), "qlora", compute)
    plain = kept_for_backward(model, compute, 16)
    speed_up(model, compute, 1)
    assert kept_for_backward(model, compute, 16) <= 200 * 1024 / 32 < 0.75 * plain


TECHNIQUES = ["train.ema=0.9", "train.awp.rate=0.1", "train.awp.from_epoch=1", "model.reinit_layers=1"]


@pytest.mark.parametrize(
    ("family", "precision", "overrides"),
    [
        ("deberta-v3", "bf16", [*TECHNIQUES, "train.evals_per_epoch=2", "train.keep=best", "train.token_budget=40"]),
        ("qwen2", "fp16", ["model.gradient_checkpointing=true", "train.ema=0.9"]),
    ],
)
def test_half_precision_weights_give_exactly_what_autocast_gives(trained, family, precision, overrides):
    fast, plain = (
        trained(
            f"train.precision={precision}", f"fast={each}", *overrides, family=family, train=tiny.table(24, longest=12)
        )
        for each in ("auto", "off")
    )
    assert fast.metrics["models"]["fold-0"]["fast_paths"] == ["half-precision weights"]
    np.testing.assert_array_equal(tiny.predictions(fast), tiny.predictions(plain))


def test_a_pass_casts_no_weight_and_a_graphs_sums_reach_every_parameter(engine):
    made = engine("train.precision=bf16", family="qwen2")
    model, cast = made.regressor.backbone, []

    class Casts(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            if operation is torch.ops.aten._to_copy.default:
                cast.append(tuple(arguments[0].shape))
            return operation(*arguments, **options or {})

    def loss():
        with made.compute.autocast():
            return model(made.batcher.batch(np.arange(3), "cpu"), [3])[0].sin().sum()

    with Casts():
        loss().backward()
    assert cast and not {(32, 48), (48, 32)} & set(cast)
    expected = made.optimizer.gradient.clone()
    made.optimizer.discard_gradient()
    sources, parameters = zip(*gradient_sources(model), strict=True)
    add_gradients(parameters, torch.autograd.grad(loss(), sources, allow_unused=True))
    assert torch.equal(made.optimizer.gradient, expected)
