"""When `fast=auto` compiles."""

import pytest

from finetune.fast.payback import note_compiled, repays_compiling
from finetune.launcher import later_trials


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiler"))


def least_tokens(made):
    """The smallest job that compiles, to within a tenth."""
    sizes = (int(1.1**power) for power in range(400))
    return next(size for size in sizes if repays_compiling(made.regressor.backbone, made.compute, size))


def test_decoders_and_adapters_compile_sooner_and_prediction_later(engine):
    engines = [engine(f"adapter={kind}", family=family) for family in ("bert", "llama") for kind in ("none", "lora")]
    encoder, adapted_encoder, decoder, adapted_decoder = map(least_tokens, engines)
    assert encoder > adapted_encoder > decoder > adapted_decoder
    engines[0].regressor.eval()
    assert least_tokens(engines[0]) > encoder


def test_later_trials_share_the_cost(engine):
    made = engine()
    alone, before = least_tokens(made), later_trials.set(9)
    try:
        assert least_tokens(made) == pytest.approx(alone / 10, rel=0.1)
    finally:
        later_trials.reset(before)


def test_a_warm_cache_counts_only_for_the_same_layer(engine, monkeypatch, tmp_path):
    first, again, other = (engine("adapter=lora", f"adapter.rank={rank}") for rank in (2, 2, 4))
    cold = least_tokens(first)
    note_compiled(first.regressor.backbone, first.compute)
    assert least_tokens(again) < cold / 2
    assert least_tokens(other) == cold
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cleared"))
    assert least_tokens(again) == cold
