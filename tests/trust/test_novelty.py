import unicodedata

import numpy as np
import pandas as pd
import pytest

from finetune.config.data import Data
from finetune.trust.novelty import FEWEST_TEXTS, Novelty

DATA = Data(text=["text"])


def texts(count, seed, topics=None):
    """A made-up language, in which a word has a few likely successors. A topic has words of its own."""
    language, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    words = ["".join(language.choice(list("abcdeéfghiklmnoprstu"), language.integers(2, 8))) for _ in range(400)]
    successors = language.zipf(1.3, (400, 6)) % 400
    found = []
    for row in range(count):
        place, own, text = 1, [f"topic{topics[row]}x{each}" for each in range(20)] if topics is not None else [], []
        for _ in range(random.integers(60, 160)):
            place = successors[place, random.integers(6)] if random.random() < 0.8 else random.integers(400)
            text.append(random.choice(own) if own and random.random() < 0.2 else words[place])
        found.append(" ".join(text) + ".")
    return found


def table(cells, **more):
    return pd.DataFrame({"id": np.arange(len(cells)).astype(str), "text": cells, **more})


@pytest.fixture(scope="module")
def novelty():
    return Novelty.fit(table(texts(600, 0)), DATA, None, False)


def test_texts_from_the_same_source_have_even_percentiles(novelty):
    found = novelty.percentiles(table(texts(1000, 1)))
    assert np.quantile(found, [0.1, 0.5, 0.95]) == pytest.approx([0.1, 0.5, 0.95], abs=0.05)
    assert (novelty.percentiles(table(texts(600, 0))) >= 0.95).mean() <= 0.06


def test_odd_texts_are_novel(novelty):
    random, usual = np.random.default_rng(0), texts(2, 1)[1]
    shuffled = " ".join(random.permutation(usual.split()))
    odd = ["", " \n", "Furthermore, " * 80, usual[:200] * 4, usual[::-1], shuffled, "短い文です。" * 3, usual * 3000]
    assert novelty.percentiles(table(odd)).min() >= 0.99


def test_neighbours_row_order_and_invisible_differences_change_nothing(novelty):
    new = texts(40, 1)
    found = novelty.percentiles(table(new))
    assert found.tolist() == [novelty.percentiles(table([text]))[0] for text in new]
    untidy = [unicodedata.normalize("NFD", f" {text}\r\n").replace(" ", "\u00a0", 3) for text in new]
    assert novelty.percentiles(table(untidy)).tolist() == found.tolist()
    turned = Novelty.fit(table(texts(600, 0)[::-1]), DATA, None, False)
    assert turned.percentiles(table(new)).tolist() == found.tolist()


def test_with_groups_a_new_group_is_usual():
    topics = np.arange(600) % 12
    rows, new = table(texts(600, 0, topics), topic=topics), table(texts(300, 1, 12 + np.arange(300) % 6))
    grouped, plain = (
        (Novelty.fit(rows, DATA, each, False).percentiles(new) >= 0.95).mean() for each in ("topic", None)
    )
    assert grouped < 0.1 and plain > 0.5


def test_a_group_that_is_most_of_the_table_does_not_skew_the_percentiles():
    found = Novelty.fit(table(texts(600, 0), topic=np.arange(600) < 570), DATA, "topic", False)
    assert (found.percentiles(table(texts(500, 1))) >= 0.95).mean() == pytest.approx(0.05, abs=0.03)


def test_a_rare_word_leaves_no_trace():
    def known_words(times):
        cells = [text + " Rumpelstiltskin" * (row < times) for row, text in enumerate(texts(50, 0))]
        return Novelty.fit(table(cells), DATA, None, False).profiles[0].words

    assert known_words(FEWEST_TEXTS - 1).tolist() == known_words(0).tolist() != known_words(FEWEST_TEXTS).tolist()


def test_an_answer_is_judged_beside_a_long_shared_prompt_and_a_pair_in_either_order():
    prompts = np.array([" ".join(texts(5, seed)) for seed in range(3)])[np.arange(300) % 3]
    found = Novelty.fit(table(texts(300, 0), prompt=prompts), Data(text=["prompt", "text"]), None, False)
    assert found.percentiles(table(["", texts(1, 1)[0]], prompt=prompts[:2])).round(2).tolist()[0] == 1

    found = Novelty.fit(table(texts(300, 0), other=texts(300, 2)), Data(text=["text", "other"]), None, True)
    first, second = texts(400, 3), texts(400, 4)
    pairs = found.percentiles(table(first, other=second))
    assert pairs.tolist() == found.percentiles(table(second, other=first)).tolist()
    assert [np.median(pairs), np.median(found.percentiles(table(first)))] == pytest.approx([0.5, 0.5], abs=0.1)
