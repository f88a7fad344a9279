"""Plain DeBERTa attention against its formula, written out for one text at a time."""

import numpy as np
import pytest
import torch

from finetune.model.attention import disentangled, sequences
from finetune.model.attention.disentangled import distance_buckets, plain_attention


def by_the_formula(query, key, value, pos_key, pos_query, buckets, lengths, scale):
    outputs, reach = [], len(buckets) // 2
    for q, k, v in zip(*(each.split(lengths) for each in (query, key, value)), strict=True):
        place = torch.arange(len(q), device=q.device)
        row = buckets[(place[:, None] - place).clamp(-reach, reach) + reach]
        scores = (q[:, None] * (k + pos_key[row]) + k * pos_query[row]).sum(-1) * scale
        outputs.append(torch.einsum("ijh,jhd->ihd", scores.softmax(1), v))
    return torch.cat(outputs)


def results(attention, lengths, dtype, device="cpu", heads=3, size=4):
    draws = torch.Generator().manual_seed(0)
    upstream, *inputs = (
        torch.randn(rows, heads, size, generator=draws).to(device, dtype).requires_grad_()
        for rows in [sum(lengths)] * 4 + [16] * 2
    )
    rest = (distance_buckets(20, 8).to(device), lengths, (3 * size) ** -0.5)
    with torch.no_grad():
        predicted = attention(*inputs, *rest)
    output = attention(*inputs, *rest)
    return [predicted, output.detach(), *torch.autograd.grad(output, inputs, upstream.detach())]


@pytest.mark.parametrize("seed", range(30))
def test_any_blocks_alignment_and_grouping_give_the_formula(monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setitem(disentangled._BLOCK, "cpu", int(random.choice([1, 3, 8, 64])))
    monkeypatch.setitem(disentangled._ALIGNMENT, "cpu", int(random.choice([1, 8])))
    monkeypatch.setattr(disentangled, "_CACHED_SCORES", int(random.choice([1, 3000, 10**9])))
    monkeypatch.setitem(sequences.CALL_COST, "cpu", int(random.choice([-1, 500, 10**9])))
    lengths = random.integers(1, random.choice([3, 50]), random.integers(1, 6)).tolist()
    torch.testing.assert_close(*(results(each, lengths, torch.float64) for each in (plain_attention, by_the_formula)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3)])
def test_several_blocks_in_working_precision(device, dtype, tolerance):
    lengths = [531, 1, 530, 257, 64] if device == "cuda" else [131, 1, 130, 64]
    found = results(plain_attention, lengths, dtype, device, 2, 16)
    for ours, exact in zip(found, results(by_the_formula, lengths, torch.float64, device, 2, 16), strict=True):
        assert (ours - exact).norm() < tolerance * exact.norm()
