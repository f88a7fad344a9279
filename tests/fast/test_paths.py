"""The fast paths, as far as a CPU can take them. Kernels run under Triton's interpreter, in a process of their own."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from finetune.fast import paths as fast
from finetune.fast.graphs import bucket_size
from finetune.fast.paths import try_path, worst_error
from finetune.model.attention.sequences import Sequences
from finetune.model.backbones.deberta import Deberta
from finetune.model.backbones.load import load_backbone
from finetune.model.backbones.source import BackboneSource
from finetune.runtime.device import Compute
from finetune.training import optimizer
from finetune.training.engine import Engine

CPU = Compute("fp32", device=torch.device("cpu"))


def check_interpreted(*folders):
    from torch._dynamo.backends.common import aot_autograd

    steps = [optimizer.sample_steps(update, CPU) for update in (optimizer.fused_update, optimizer.plain_update)]
    assert worst_error(*steps) < 1e-4

    half = Compute("fp16", device=torch.device("cpu"))  # The interpreter does not round to bf16 as a GPU does.
    steps = [optimizer.sample_steps(update, half, True) for update in (optimizer.fused_update, optimizer.plain_update)]
    assert worst_error(*steps) < 1e-4 and steps[0][-1]

    for folder in folders:
        graphs = []

        def record(graph, inputs, graphs=graphs):
            graphs.append(graph.code)
            return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

        backbone = load_backbone(BackboneSource(folder)).train()
        samples = [partial(fast.run_sample, backbone, CPU, tokens, 0, [2], longest=30) for tokens in (45, 23)]
        expected = [sample() for sample in samples]
        backbone.fused = True
        backbone.call_layer = fast.compile_layer(
            backbone.apply_layer, aot_autograd(fw_compiler=record, bw_compiler=record)
        )
        for sample, plain in zip(samples, expected, strict=True):
            assert worst_error(sample(), plain) < 1e-4
        # One whole graph each way, for two layers and two token counts.
        assert ["finetune.disentangled_attention" in code for code in graphs] == [True, True]


def test_kernels_in_place_and_one_compilation_for_any_token_count(backbone):
    pytest.importorskip("triton")
    code = "import sys; from tests.fast.test_paths import check_interpreted; check_interpreted(*sys.argv[1:])"
    folders = [backbone(family) for family in ("deberta-v1", "deberta-v2")]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code, *folders], check=True, env=environment, cwd=Path(__file__).parents[2])


def forgets_positions(backbone):
    return lambda layer, hidden, shared, sequences: backbone.apply_layer(
        layer, hidden, (shared[0] * 0, shared[1]), sequences
    )


def has_a_wrong_gradient(backbone):
    def call(*inputs):
        output = backbone.apply_layer(*inputs)
        return 1.3 * output - 0.3 * output.detach()

    return call


def raises(backbone):
    def call(*inputs):
        raise RuntimeError("no kernel image")

    return call


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        (lambda backbone: partial(backbone.apply_layer), None),
        (forgets_positions, "differ from the plain path's"),
        (has_a_wrong_gradient, "differ from the plain path's"),
        (lambda backbone: lambda *inputs: backbone.apply_layer(*inputs) * torch.nan, "differ from the plain path's"),
        (raises, "raised RuntimeError: no kernel image"),
    ],
)
def test_the_self_check_falls_back_and_says_why(backbone, capsys, path, reason):
    model = load_backbone(BackboneSource(backbone("deberta-v3"))).train()
    sample = partial(fast.run_sample, model, CPU, 100, 0, [2], longest=40)
    assert try_path("this path", model, "call_layer", path(model), sample, torch.bfloat16) == (reason is None)
    assert (model.call_layer is model.apply_layer) == (reason is not None)
    said = capsys.readouterr().out
    assert said == "" if reason is None else said.startswith("Not using this path") and reason in said
    assert not any(each.grad.any() for each in model.parameters() if each.grad is not None)


def test_buckets_are_few_and_pad_little():
    sizes = {tokens: bucket_size(tokens) for tokens in range(1, 32769)}
    assert all(tokens <= size <= tokens + max(63, tokens / 16) for tokens, size in sizes.items())
    assert len(set(sizes.values())) <= 100


@pytest.mark.parametrize("halves", [None, "*bf16"])
def test_the_optimizer_kernel_compiles_for_a_gpu(halves):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from finetune.fast.adamw import _adamw
    from finetune.training.optimizer import CONSTANTS

    types = dict.fromkeys(_adamw.arg_names, "*fp32") | {"skip": "*i1", "rate": "fp32"}
    constants = CONSTANTS if halves else CONSTANTS | {"halves": None}
    source = triton.compiler.ASTSource(
        _adamw, types | {"halves": halves} | dict.fromkeys(constants, "constexpr"), constants
    )
    code = triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["ptx"]
    assert "sqrt" in code
    assert ("cvt.rn.bf16" in code) == bool(halves)  # To the nearest, as PyTorch rounds.


class Replayed:
    """Like a CUDA graph, it keeps the dropout rates of its first call."""

    def __init__(self, backbone, *shape):
        self.backbone, self.rates = backbone, None

    def __call__(self, *inputs):
        self.rates = self.rates or {each.p for each in self.backbone.modules() if isinstance(each, torch.nn.Dropout)}
        return self.backbone.stack(*inputs)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The engine chooses its paths as on a GPU, with stand-ins for those that need one."""
    speed_up = Engine._speed_up

    def choose(engine, tokens):
        engine.compute.on_gpu = engine.compute.ampere_or_later = True
        try:
            return speed_up(engine, tokens)
        finally:
            engine.compute.on_gpu = False

    monkeypatch.setattr(Engine, "_speed_up", choose)
    monkeypatch.setattr(Engine, "_choose_budget", lambda engine: 1000)
    monkeypatch.setattr(optimizer, "fused_update", optimizer.plain_update)
    monkeypatch.setattr(fast, "Sequences", lambda bounds, lengths, fused: Sequences(bounds, lengths, False))
    monkeypatch.setattr(fast, "compile_layer", partial)
    monkeypatch.setattr(fast, "note_compiled", lambda *_: None)
    monkeypatch.setattr(fast, "GraphedStack", Replayed)
    monkeypatch.setattr(Deberta, "why_not_fused", lambda *_: None)


GPU_PATHS = ["fused attention", "compiled layers", "CUDA graphs", "fused optimizer"]


@pytest.mark.parametrize(
    ("family", "overrides", "first"),
    [
        ("deberta-v3", ["model.dropout=0.1", "model.attention_dropout=0"], "half-precision weights"),
        ("modernbert", ["model.dropout=0.1", "model.attention_dropout=0"], "half-precision weights"),
        ("qwen3", ["adapter=qlora", "adapter.dropout=0.1"], "lean layers"),
    ],
)
def test_dropout_outside_attention_keeps_every_path_and_is_not_lost_in_them(
    engine, as_on_a_gpu, family, overrides, first
):
    made = engine(*overrides, "fast=on", "train.precision=bf16", family=family)
    assert made.fast_paths == [first, *GPU_PATHS]
    assert 0.1 in made.regressor.backbone.call_stack.rates


@pytest.mark.parametrize(
    ("overrides", "lost"),
    [
        (["model.gradient_checkpointing=true"], []),
        (["model.gradient_checkpointing=true", "adapter.dropout=0.1"], ["CUDA graphs"]),
        (["model.dropout=0.1"], GPU_PATHS[:3]),
    ],
)
def test_what_checkpointing_and_attention_dropout_turn_off(engine, as_on_a_gpu, overrides, lost):
    made = engine(*overrides, "adapter=lora", "fast=on", "train.precision=bf16")
    assert [each for each in GPU_PATHS if each not in made.fast_paths] == lost
