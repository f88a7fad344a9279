"""Generated essays. The words are random, but the token counts are those of real essays."""

from typing import Any

import numpy as np
import pandas as pd

from benchmarks.case import TARGETS
from benchmarks.shapes import WORDS

# Measured on 1,800 ELLIPSE essays with DeBERTa-v3's tokenizer. A gamma distribution fits them, padding included.
MEAN_TOKENS, DEVIATION = 483, 219
SENTENCE_WORDS, PARAGRAPH_SENTENCES = 22, 4


def essays(tokenizer: Any, count: int, length: int | None = None) -> pd.DataFrame:
    """A table of `text` and `TARGETS`. With `length`, every text has that many tokens."""
    random = np.random.default_rng(0)
    lengths = random.gamma((MEAN_TOKENS / DEVIATION) ** 2, DEVIATION**2 / MEAN_TOKENS, count).astype(int)
    if length:
        lengths[:] = length
    lengths = np.maximum(lengths - tokenizer.num_special_tokens_to_add(), 1)

    words = _one_token_words(tokenizer)
    zipf = 1 / np.arange(1, len(words) + 1)
    tokens = random.choice(np.array([f" {word}" for word in words], object), lengths.sum(), p=zipf / zipf.sum())
    # Only at even places, since two full stops in a row may be one token.
    stops = 2 * np.flatnonzero(random.random(len(tokens) // 2) < 2 / SENTENCE_WORDS)
    tokens[stops] = "."
    tokens[stops[::PARAGRAPH_SENTENCES]] = ".\n\n"

    table = pd.DataFrame(random.normal(3, 0.6, (count, len(TARGETS))), columns=TARGETS)
    return table.assign(text=["".join(text).strip() for text in np.split(tokens, lengths.cumsum()[:-1])])


def _one_token_words(tokenizer: Any) -> list[str]:
    pieces = tokenizer.batch_decode([[index] for index in range(min(len(tokenizer), 4 * WORDS))])
    words = [word for word in dict.fromkeys(map(str.strip, pieces)) if word.isascii() and word.isalpha()]
    encoded = tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
    return [word for word, ids in zip(words, encoded, strict=True) if len(ids) == 1][:WORDS]
