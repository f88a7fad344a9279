"""What makes the benchmark's figures fair."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.case import Result, Texts
from benchmarks.contenders import choose
from benchmarks.essays import SHORT_TOKENS, essays
from benchmarks.sampling import sample
from benchmarks.shapes import SHAPES
from benchmarks.table import judge
from finetune.errors import UserError
from tests import tiny

LENGTHS = np.random.default_rng(1).gamma(4.9, 99, 1800).astype(int)


def padding(batches):
    return LENGTHS[batches].max(axis=1).sum() * batches.shape[1] / LENGTHS[batches].sum()


@pytest.mark.parametrize("steps", [2, 8, 24])
def test_a_sample_pads_like_a_whole_epoch(steps):
    found = sample(LENGTHS, 8, steps)
    assert padding(found.shuffled) == pytest.approx(padding(np.arange(1800).reshape(-1, 8)), rel=0.12)
    assert padding(found.grouped) < 1.04
    for batches in (found.shuffled, found.grouped):
        assert len(set(batches.ravel())) == 8 * steps
        assert LENGTHS[batches].mean() == pytest.approx(LENGTHS.mean(), rel=0.08)
    assert steps < 8 or set(found.shuffled.ravel()) == set(found.grouped.ravel())


def test_too_small_a_table_is_refused():
    with pytest.raises(UserError, match="need 64 rows"):
        sample(LENGTHS[:60], 8, 8)


def test_generated_essays_have_the_lengths_asked_for():
    tokenizer = tiny.tokenizer()

    def lengths(count, length=None):
        table = essays(tokenizer, Texts(count), length)
        return np.array([len(ids) for ids in tokenizer(table.text.tolist())["input_ids"]])

    assert set(lengths(5, 77)) == {77}
    natural = lengths(300)
    assert (natural.mean(), natural.std()) == pytest.approx((483, 219), rel=0.1)


def test_short_texts_follow_a_prefix_of_the_length_asked_for():
    tokenizer = tiny.tokenizer()
    texts = tokenizer(essays(tokenizer, Texts(300, short=True, prefix=40)).text.tolist())["input_ids"]
    assert len({tuple(ids[:41]) for ids in texts}) == 1 < len({tuple(ids[:42]) for ids in texts})  # After [CLS].
    assert np.mean([len(ids) for ids in texts]) == pytest.approx(40 + SHORT_TOKENS, abs=2)


@pytest.mark.parametrize(
    ("shape", "millions"), [("qwen3-8b", 7568), ("qwen3-0.6b", 596), ("modernbert-large", 395), ("smollm2-135m", 135)]
)
def test_a_shape_has_the_published_number_of_parameters(shape, millions):
    """That of Qwen3-8B, 8,191 million, includes 622 for an output layer that is not used."""
    import torch
    from transformers import AutoConfig, AutoModel

    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(**SHAPES[shape]))
    assert round(model.num_parameters() / 1e6) == millions


def test_the_operation_count_is_pytorch_s_own():
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoConfig, AutoModel

    from benchmarks.flops import forward_flops

    for shape, length in [("toy-roberta", 40), ("toy-deberta", 40)]:
        config = AutoConfig.for_model(**SHAPES[shape])
        model = AutoModel.from_config(config, attn_implementation="eager")
        model.pooler = None
        with FlopCounterMode(display=False) as counter:
            model(torch.full((1, length), 5))
        # Each DeBERTa layer also projects its 32 position rows twice, which is not work for a token.
        table = 3 * 2 * 2 * 32 * 64 * 64 * (shape == "toy-deberta")
        assert forward_flops(config, np.array([length])) == counter.get_total_flops() - table
    assert forward_flops(SimpleNamespace(model_type="llama"), LENGTHS) is None


def test_a_target_is_judged_against_the_fastest_peer_that_finished():
    results = {
        "ours": Result(900, [1.0, 3.0, 9.0]),
        "stock": Result(50, [1.0]),
        "tuned-grouped": Result(100, [1.0]),
        "disentangled-flash-grouped": Result(200, [1.0]),
        "flashdeberta": Result(note="failed"),
    }
    assert judge("stock", 4, results, None) == "6.00 x stock (target 4 x stock): met"
    assert judge("fastest peer", 2, results, None) == (
        "1.50 x disentangled-flash-grouped (target 2 x fastest peer): MISSED, without flashdeberta"
    )
    assert judge("stock", 4, {"ours": results["ours"]}, None) == "stock: not measured"


@pytest.mark.parametrize(
    ("ours", "ran_out", "verdict"), [(20, True, "met"), (30, True, "undecided"), (30, False, "MISSED")]
)
def test_running_out_of_memory_is_only_a_bound(ours, ran_out, verdict):
    results = {"ours": Result(1, [1.0], memory=ours), "stock": Result(memory=75, out_of_memory=ran_out)}
    assert judge("memory", 1 / 3, results, None).endswith(verdict)


def test_speed_memory_and_liger_targets():
    results = {
        "ours": Result(900, [1.0], memory=27 * 2**30),
        "liger": Result(400, [1.0]),
        "unsloth": Result(800, [1.0]),
    }
    assert judge("tokens a second", 1000, results, None) == "900 tokens a second (target 1,000): MISSED"
    assert judge("GiB", 26, results, None) == "27.0 GiB (target 26): MISSED"
    assert judge("liger", 2, results, None) == "2.25 x liger (target 2 x liger): met"
    assert judge("liger", 2, results | {"liger": Result(note="missing")}, None) == "liger: not measured"


def test_a_peer_that_is_not_installed_is_named_as_missing(monkeypatch):
    monkeypatch.setattr("benchmarks.contenders.find_spec", lambda name: name == "unsloth")
    liger, unsloth = choose(["liger", "unsloth"])
    assert liger.obstacle(gpu=True) == "missing; pip install liger-kernel to time it"
    assert (unsloth.obstacle(gpu=True), unsloth.obstacle(gpu=False)) == (None, "needs a GPU")
