"""The engine on a GPU, against its plain path and against stock transformers."""

import gc
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel

import finetune
from finetune.fast.paths import multiplies_in_fp8, speed_up
from finetune.model.backbones.load import load_backbone
from finetune.model.backbones.source import BackboneSource
from finetune.runtime.device import Compute
from finetune.training.engine import Engine
from finetune.training.train import train
from tests import tiny

pytestmark = pytest.mark.cuda

WIDE = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
LONG = {"max_position_embeddings": 512, "position_buckets": 256}
ALL_PATHS = ["fused attention", "compiled layers", "CUDA graphs", "fused optimizer"]


def wide(backbone, family):
    return {"model.backbone": backbone(family, **WIDE, **(LONG if family == "deberta-v3" else {}))}


def relative(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("family", ["deberta-v2", "deberta-v3", "roberta"])
def test_bf16_error_against_fp64_is_at_most_twice_that_of_transformers(backbone, family):
    name, compute = wide(backbone, family)["model.backbone"], Compute("bf16")
    source = BackboneSource(name)
    batch = tiny.batcher(source, length=60 if family == "roberta" else 900).batch(np.arange(9), "cuda")
    upstream = torch.randn(len(batch.ids), 128, device="cuda")
    ours = load_backbone(source, compute=compute).train()
    assert speed_up(ours, compute, 1) == ["fused attention"]

    def results(model, forward):
        with compute.autocast():
            states = forward(model)
        states.backward(upstream.to(states.dtype))
        layers = [each.grad.flatten() for name, each in model.named_parameters() if ".layer." in name]
        return states, torch.cat(layers)

    def stock(model):
        return torch.cat([model(input_ids=ids[None]).last_hidden_state[0] for ids in batch.ids.split(batch.lengths)])

    exact, theirs = (
        results(AutoModel.from_pretrained(name, dtype=dtype).cuda(), stock) for dtype in (torch.float64, torch.float32)
    )
    mine = results(ours, lambda model: model(batch, [3])[0])
    for found, reference, truth in zip(mine, theirs, exact, strict=True):
        print(f"{family}: our error {relative(found, truth):.2e}, stock {relative(reference, truth):.2e}")
        assert relative(found, truth) <= 2 * relative(reference, truth)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, []) for family in ("deberta-v1", "deberta-v2", "bert", "electra", "distilbert", "modernbert")),
        *((family, []) for family in ("llama", "qwen3", "mistral", "gemma3")),
        ("deberta-v3", ["train.precision=fp16", "pooling=layer_concat", "pooling.layers=[1,3]"]),
        ("deberta-v3", ["adapter=lora", "pooling=lstm", "loss=mcrmse", "train.token_budget=300"]),
        ("roberta", ["model.freeze_layers=1", "pooling=two_stage", "loss=arcface", "loss.arcface.classes=3"]),
    ],
)
def test_graphs_and_kernels_give_the_plain_gradient_and_never_wait_for_the_device(engine, backbone, family, overrides):
    options = {"train": tiny.table(longest=150), **wide(backbone, family)}
    fast, plain = (engine(*overrides, f"fast={setting}", **options) for setting in ("auto", "off"))
    assert {"fused attention", "CUDA graphs", "fused optimizer"} <= set(fast.fast_paths)
    assert not plain.fast_paths
    for rows in (np.arange(8), np.arange(8, 9), np.arange(9, 14), np.arange(8)):
        for each in (fast, plain):
            each.optimizer.sums.zero_()
            each.optimizer.loss_scale.clamp_(max=256)
            each.gradients(rows, (0,))
        assert relative(fast.optimizer.gradient, plain.optimizer.gradient) < 0.05
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = fast.step(np.arange(8), 0, adversarial=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize(
    ("family", "adapter"), [("deberta-v3", "none"), ("roberta", "none"), ("deberta-v3", "lora"), ("llama", "lora")]
)
def test_200_steps_follow_the_plain_paths_loss_curve(engine, backbone, family, adapter):
    options = {"train": tiny.table(400, longest=300), "adapter": adapter, "train.lr": 1e-4, **wide(backbone, family)}
    fast, plain = (engine(f"fast={setting}", **options) for setting in ("on", "off"))
    assert fast.fast_paths == ["half-precision weights" if adapter == "none" else "lean layers", *ALL_PATHS]
    steps = np.random.default_rng(0).integers(0, 400, (200, 8))
    ours, theirs = (
        torch.stack([each.step(rows, index, 1 - index / 200) for index, rows in enumerate(steps)]).view(10, 20).mean(1)
        for each in (fast, plain)
    )
    print(f"{family}, {adapter}: the curves differ by at most {((ours - theirs) / theirs).abs().max():.2%}")
    assert theirs[-1] < 0.9 * theirs[0]
    torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deberta-v3", ["train.ema=0.9", "train.evals_per_epoch=2", "train.keep=best"]),
        ("deberta-v1", ["model.dropout=0.1", "train.precision=fp16"]),
        ("roberta", ["model.gradient_checkpointing=true", "model.reinit_layers=1"]),
        ("gemma2", ["adapter=lora"]),
        ("qwen3", ["adapter=qlora"]),
        ("mpnet", []),
    ],
)
def test_a_run_resumes_and_predicts(settings, backbone, monkeypatch, family, overrides):
    test = tiny.table(9, seed=1, longest=100)
    options = {"train": tiny.table(longest=100), "test": test, "train.lr": 1e-4, **wide(backbone, family)}
    calm, config = train(settings(*overrides, **options)), settings(*overrides, **options)
    step = Engine.step
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "step", lambda *arguments: signal.raise_signal(signal.SIGTERM) or step(*arguments))
        train(config)
    run = train(config)
    np.testing.assert_allclose(tiny.predictions(run), tiny.predictions(calm), atol=0.01)
    pd.testing.assert_frame_equal(finetune.load(run.path).predict(test), run.submission, rtol=0.01)


def gradient(made, rows, seed=0):
    made.optimizer.discard_gradient()
    made.optimizer.loss_scale.clamp_(max=256)
    made.gradients(rows, (seed,))
    return made.optimizer.gradient.clone()


@pytest.mark.parametrize(
    ("family", "adapter", "overrides"),
    [
        *(("qwen3", adapter, []) for adapter in ("lora", "qlora", "fp8")),
        ("qwen2", "qlora", ["train.precision=fp16"]),
        ("gemma3", "fp8", ["train.precision=fp16"]),
        ("deberta-v3", "qlora", []),
        ("llama", "qlora", ["model.gradient_checkpointing=true"]),
        ("roberta", "none", ["model.gradient_checkpointing=true"]),
    ],
)
def test_lean_and_checkpointed_layers_compile_replay_and_give_the_plain_gradient(
    engine, backbone, family, adapter, overrides
):
    options = {"train": tiny.table(longest=150), "adapter": adapter, **wide(backbone, family)}
    fast, plain = (engine(*overrides, f"fast={setting}", **options) for setting in ("on", "off"))
    eight_bit = adapter == "fp8" and multiplies_in_fp8(fast.compute)
    first = ["half-precision weights" if adapter == "none" else "lean layers", *["fp8 products"] * eight_bit]
    assert fast.fast_paths == first + ALL_PATHS
    for index in range(3):  # A new adapter adds nothing, and half of it has no gradient.
        fast.step(np.arange(8), index)
    plain.optimizer.weights.copy_(fast.optimizer.weights)
    for rows in (np.arange(8), np.arange(9, 14)):
        assert relative(gradient(fast, rows), gradient(plain, rows)) < (0.25 if eight_bit else 0.06)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deberta-v3", ["model.dropout=0.1", "model.attention_dropout=0"]),
        ("roberta", ["model.dropout=0.1", "model.attention_dropout=0"]),
        ("qwen3", ["adapter=qlora", "adapter.dropout=0.3"]),
    ],
)
def test_graphs_draw_dropout_from_the_seed(engine, backbone, family, overrides):
    made = engine(*overrides, "fast=on", train=tiny.table(longest=150), **wide(backbone, family))
    assert made.fast_paths[1:] == ALL_PATHS
    # With the embeddings' dropout off, only the graphs can make two seeds differ.
    getattr(made.regressor.backbone.model, "embeddings", torch.nn.Identity()).eval()
    first, again, other = (gradient(made, np.arange(8), seed) for seed in (0, 0, 1))
    assert 5 * relative(again, first) < relative(other, first) > 0.02


def test_fp8_never_has_the_whole_half_precision_model_on_the_card(backbone):
    source = BackboneSource(backbone("llama", hidden_size=1024, intermediate_size=4096, num_hidden_layers=16))
    in_half = 2 * sum(each.numel() for each in source.skeleton.parameters())
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    load_backbone(source, adapter="fp8", compute=Compute())
    assert torch.cuda.max_memory_allocated() - held < 0.8 * in_half


def test_a_finished_run_leaves_nothing_on_the_card(settings, backbone):
    held = []
    for _ in range(3):
        train(settings("fast=on", "cv.only=[0]", **wide(backbone, "deberta-v3")))
        gc.collect()
        held.append(torch.cuda.memory_allocated())
    assert held[2] <= held[1]


def test_in_fp32_the_token_budget_does_not_change_predictions(trained):
    whole, split = (
        trained("train.precision=fp32", *more, family="deberta-v3") for more in ([], ["train.token_budget=30"])
    )
    np.testing.assert_allclose(tiny.predictions(split), tiny.predictions(whole), atol=1e-4)


@pytest.mark.parametrize("overrides", [[], ["train.token_budget=10000000"]])
def test_a_batch_far_larger_than_memory_still_trains(engine, backbone, overrides):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 600e6
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        made = engine(
            "train.batch_size=600", *overrides, train=tiny.table(600, longest=400), **wide(backbone, "deberta-v3")
        )
        assert made.step(np.arange(600), 0).isfinite()
        assert made.gradients.budget < made.batcher.costs.sum()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
