"""Generated essays. The words are random, but the token counts are those of real essays."""

from typing import Any

import numpy as np
import pandas as pd

from benchmarks.case import TARGETS, Texts
from benchmarks.shapes import WORDS

# Measured on 1,800 ELLIPSE essays with DeBERTa-v3's tokenizer. A gamma distribution fits them, padding included.
MEAN_TOKENS, DEVIATION = 483, 219
SHORT_TOKENS, SHORT_DEVIATION = 27, 14  # Likewise, on the sentence pairs of STS-B.
SENTENCE_WORDS, PARAGRAPH_SENTENCES = 22, 4


def essays(tokenizer: Any, texts: Texts, length: int | None = None) -> pd.DataFrame:
    """A table of `text` and `TARGETS`. With `length`, every text has that many tokens."""
    random, count = np.random.default_rng(0), texts.count
    mean, deviation = (SHORT_TOKENS, SHORT_DEVIATION) if texts.short else (MEAN_TOKENS, DEVIATION)
    lengths = random.gamma((mean / deviation) ** 2, deviation**2 / mean, count).astype(int)
    if length:
        lengths[:] = length - texts.prefix
    lengths = np.maximum(lengths - tokenizer.num_special_tokens_to_add(), 1)

    words = _one_token_words(tokenizer)
    zipf = 1 / np.arange(1, len(words) + 1)
    tokens = random.choice(np.array([f" {word}" for word in words], object), lengths.sum(), p=zipf / zipf.sum())
    # Only at even places, since two full stops in a row may be one token.
    stops = 2 * np.flatnonzero(random.random(len(tokens) // 2) < 2 / SENTENCE_WORDS)
    tokens[stops] = "."
    tokens[stops[::PARAGRAPH_SENTENCES]] = ".\n\n"

    table = pd.DataFrame(random.normal(3, 0.6, (count, len(TARGETS))), columns=TARGETS)
    prefix = "".join(f" {word}" for word in random.choice(words, texts.prefix))
    return table.assign(text=[(prefix + "".join(text)).strip() for text in np.split(tokens, lengths.cumsum()[:-1])])


def _one_token_words(tokenizer: Any) -> list[str]:
    pieces = tokenizer.batch_decode([[index] for index in range(min(len(tokenizer), 4 * WORDS))])
    words = [word for word in dict.fromkeys(map(str.strip, pieces)) if word.isascii() and word.isalpha()]
    encoded = tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
    return [word for word, ids in zip(words, encoded, strict=True) if len(ids) == 1][:WORDS]
