import numpy as np
import pandas as pd
import pytest

from finetune.config.data import CrossValidation, Data
from finetune.tables.copies import Prints
from finetune.tables.folds import assign_folds
from tests.disguises import DISGUISES, essays


def copies(**columns):
    return Prints.of(pd.DataFrame(columns), list(columns)).copies()


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguised_copy_is_known_and_other_texts_are_not(disguise):
    texts = essays(200)
    names = copies(text=[*texts, *map(DISGUISES[disguise], texts)])
    assert (names[:200] == names[200:]).all()
    assert len(set(names)) == 200


@pytest.mark.parametrize(
    ("texts", "same"),
    [
        (["Straße", "STRASSE"], True),
        (["ılık", "ILIK"], True),
        (["Ｆｕｌｌ　ｗｉｄｔｈ！", "full width"], True),
        (["it´s “so”", "it's so"], True),
        (["今天很好。", "今天，很好"], True),
        (["great 👍", "great 👎"], False),
        (["a + b", "a = b"], False),
        (["I liked this film a lot", "I hated this film a lot"], False),
        (["resume", "résumé"], False),
    ],
)
def test_short_texts_are_copies_only_with_the_same_letters(texts, same):
    assert (len(set(copies(text=texts))) == 1) == same


def test_row_order_has_no_say():
    texts = np.array([*essays(60), *map(DISGUISES["reworded"], essays(60))])
    order = np.random.default_rng(0).permutation(len(texts))
    np.testing.assert_array_equal(copies(text=texts[order]), copies(text=texts)[order])


def test_a_shared_prompt_makes_no_copies():
    prompts, answers = np.repeat(essays(4, seed=1, words=400), 25), essays(100, words=10)
    assert len(set(copies(prompt=prompts, answer=answers))) == 100
    assert len(set(copies(text=[f"{prompt} {answer}" for prompt, answer in zip(prompts, answers, strict=True)]))) == 100


def test_a_pair_in_the_other_order_is_a_copy():
    assert len(set(copies(a=["cat", "dog", "cat"], b=["dog", "cat", "cow"]))) == 2


@pytest.mark.parametrize("names", [("Bob", "BOB"), ("7", "7.0"), ("Zoë B", "zoe\u0308  b")])
def test_one_group_under_two_spellings_stays_in_one_fold(names):
    groups = [*names, "7.5", "70", "Rob"] * 4
    rows = pd.DataFrame({"id": list("abcdefghijklmnopqrst"), "text": essays(20), "y": 1.0, "who": groups})
    folds = assign_folds(rows, Data(id="id", text=["text"], targets=["y"]), CrossValidation(4, "who"))
    assert folds[0] == folds[1] and len(set(folds[1:5])) == 4
