"""Made-up essays with many different words, and the ways in which a copy of one gets past a check for equal texts."""

import unicodedata
import zlib

import numpy as np

_SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in "aeioué"]


def essays(count, seed=0, words=120):
    random = np.random.default_rng(seed)
    return [
        " ".join("".join(random.choice(_SYLLABLES, 3)).title() + ", " * (place % 9 == 8) for place in range(words))
        for _ in range(count)
    ]


def reworded(text):
    """One word in thirty replaced, and a sentence added."""
    words = text.split()
    for place in np.random.default_rng(zlib.crc32(text.encode())).choice(len(words), len(words) // 30):
        words[place] = "other"
    return " ".join(words) + " Thank you for reading."


DISGUISES = {
    "case": str.upper,
    "spacing": lambda text: text.replace(" ", "\r\n\u00a0"),
    "punctuation": lambda text: f"“{text.replace(',', ' –')}”!",
    "Unicode form": lambda text: unicodedata.normalize("NFD", text).replace("a", "ａ"),
    "reworded": reworded,
}
