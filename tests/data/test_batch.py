from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch

from finetune.config.data import Data
from finetune.data.batch import Batcher, _send_together, split_passes
from finetune.data.encode import encode
from finetune.errors import UserError
from tests import tiny


def encoded_words(lengths, family="bert"):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"text": [" ".join(random.choice(tiny.PLAIN, length)) for length in lengths]})
    return encode(rows, Data(text=["text"]), tiny.tokenizer(family), 4096)


def row_ids(encoded, row):
    return encoded.ids[encoded.offsets[row] : encoded.offsets[row + 1]].tolist()


def test_a_batch_lays_its_rows_end_to_end():
    encoded, features = encoded_words([3, 0, 5]), np.arange(6.0).reshape(3, 2)
    batch = Batcher(encoded, features=features, window=64).batch(np.array([2, 1, 2]), "cpu")
    assert batch.ids.tolist() == row_ids(encoded, 2) + row_ids(encoded, 1) + row_ids(encoded, 2)
    assert batch.positions.tolist() == [*range(7), *range(2), *range(7)]
    assert (batch.lengths, batch.bounds.tolist(), batch.bounds.dtype) == ((7, 2, 7), [0, 7, 9, 16], torch.int32)
    assert batch.keep is None
    assert batch.features.tolist() == features[[2, 1, 2]].tolist()


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("window", [4, 13, 16])
def test_windows_fit_have_their_own_special_tokens_and_count_each_token_once(family, window):
    encoded = encoded_words(range(60), family)
    batcher = Batcher(encoded, window=window)
    rows = np.random.default_rng(0).permutation(60)
    batch = batcher.batch(rows, "cpu")
    assert batch.ids[batch.keep].tolist() == [token for row in rows for token in row_ids(encoded, row)]
    assert batch.texts.sizes.tolist() == encoded.lengths[rows].tolist()
    assert max(batch.lengths) == window
    assert batcher.costs.tolist() == [len(batcher.batch(np.array([row]), "cpu").ids) for row in range(60)]
    if family == "bert":
        assert all(each[0] == 0 and each[-1] == 2 for each in batch.ids.split(batch.lengths))


def test_windows_of_512_step_by_384_and_meet_in_the_middle_of_their_overlap():
    encoded = encoded_words([1022])
    batch = Batcher(encoded, window=512).batch(np.array([0]), "cpu")
    body = row_ids(encoded, 0)[1:-1]
    windows = [each.tolist() for each in batch.ids.split(batch.lengths)]
    assert windows == [[0, *body[start : start + 510], 2] for start in (0, 384, 768)]
    assert batch.positions[batch.keep].tolist() == [*range(448), *range(64, 448), *range(64, 256)]


def test_an_unknown_part_is_refused():
    with pytest.raises(UserError, match=r'pooling\.part.*Did you mean "text"'):
        Batcher(encoded_words([1]), part="txt")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_arrays_of_any_type_survive_travelling_as_one(device):
    arrays = {
        "a": np.arange(3, dtype=np.int32),
        "b": np.arange(6.0).reshape(2, 3).T,
        "c": np.arange(5),
        "d": np.float32([0.5]),
    }
    for name, tensor in _send_together(arrays, device).items():
        torch.testing.assert_close(tensor.cpu(), torch.tensor(arrays[name]), rtol=0, atol=0)
        assert tensor.data_ptr() % 16 == 0


@pytest.mark.parametrize("budget", [1, 20, 45, 10_000])
def test_passes_keep_the_order_and_are_as_full_as_the_budget_allows(budget):
    random = np.random.default_rng(budget)
    costs, rows = random.integers(1, 30, 100), random.permutation(100)[:60]
    passes = split_passes(rows, costs, budget)
    assert np.concatenate(passes).tolist() == rows.tolist()
    assert all(len(each) == 1 or 0 < costs[each].sum() <= budget for each in passes)
    assert all(costs[each].sum() + costs[later[0]] > budget for each, later in pairwise(passes))
    assert split_passes(rows[:0], costs, budget) == []
