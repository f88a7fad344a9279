"""What makes the benchmark's figures fair."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.case import Result
from benchmarks.essays import essays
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

    def lengths(*arguments):
        return np.array([len(ids) for ids in tokenizer(essays(tokenizer, *arguments).text.tolist())["input_ids"]])

    assert set(lengths(5, 77)) == {77}
    natural = lengths(300)
    assert (natural.mean(), natural.std()) == pytest.approx((483, 219), rel=0.1)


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
