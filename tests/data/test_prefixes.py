"""Prefixes and the passes formed around them, on random tables of rubrics, sources and answers."""

import numpy as np
import pytest

from finetune.data.batch import Batcher
from finetune.data.encode import Encoded


def draw(seed, window=None):
    """Truncation has cut each row's source to a length of its own."""
    random = np.random.default_rng(seed)
    rubric, sources = random.integers(1000, size=20), random.integers(1000, size=(3, 40))
    texts = [
        np.concatenate([rubric, sources[random.integers(3), : random.integers(25, 41)], random.integers(3, size=size)])
        for size in random.integers(0, 9, 40)
    ]
    ids, offsets = np.concatenate(texts).astype(np.int32), np.cumsum([0, *map(len, texts)])
    batcher = Batcher(Encoded(ids, offsets, {"type": ids * 0}, ("text",), np.zeros((40, 1)), 0, 0), window=window)
    batcher.shared_cost = 1 / 8
    return batcher, random.permutation(40)


@pytest.mark.parametrize("window", [None, 32])
@pytest.mark.parametrize("seed", range(5))
def test_tokens_share_a_node_only_if_all_before_them_are_alike(seed, window):
    batcher, rows = draw(seed, window)
    batch = batcher.batch(rows, "cpu")
    texts, tree = [tuple(each.tolist()) for each in batch.ids.split(batch.lengths)], batch.prefixes
    histories = [text[: place + 1] for text in texts for place in range(len(text))]
    assert [histories[token] for token in tree.token_of[tree.node_of]] == histories
    if window is None:  # Only a text's last token is ever computed again.
        assert len(tree.token_of) <= len(set(histories)) + len(texts)


@pytest.mark.parametrize("window", [None, 32])
@pytest.mark.parametrize("seed", range(5))
def test_passes_fit_the_budget_by_what_they_compute(seed, window):
    batcher, rows = draw(seed, window)
    passes = batcher.passes(rows, 300)
    assert np.concatenate(passes).tolist() == rows[batcher.order(rows)].tolist()
    assert all(map(np.array_equal, batcher.passes(np.concatenate(passes), 300), passes))
    for batch in (batcher.batch(part, "cpu") for part in passes):
        computed = len(batch.prefixes.token_of if batch.prefixes else batch.ids)
        assert computed + (len(batch.ids) - computed) / 8 <= 300
    assert batcher.passes(rows[:0], 300) == []

    batcher.shared_cost = None
    plain = batcher.passes(rows, 300)
    assert np.concatenate(plain).tolist() == rows.tolist()
    assert len(plain) >= len(passes) * (1 if window else 2)
