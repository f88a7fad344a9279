import pandas as pd
import pytest

from finetune.config.data import Data
from finetune.config.probes import Span
from finetune.data.encode import encode
from finetune.errors import UserError
from finetune.probes.spans import span_tokens
from finetune.tables.rows import load_rows
from tests import tiny

SPANS = {"it": Span("at", text="word")}


def words_at(rows, data, length=64):
    encoded = encode(rows, data, tokenizer := tiny.tokenizer(), length, arrays=["span"])
    ((first, count),) = span_tokens(encoded, rows, data, SPANS)[0]
    return tokenizer.decode(encoded.ids[first : first + count])


def test_offsets_count_each_character_of_a_line_end_in_a_csv_cell(tmp_path):
    (file := tmp_path / "a.csv").write_bytes(b'text,word,at\r\n"the\r\n\r\nvivid a",vivid,7\r\n')
    rows = load_rows(file, data := Data(text=["text"]), labels="none", extra=["word"], numeric=["at"])
    assert words_at(rows, data) == "vivid"
    with pytest.raises(UserError, match="if each line end"):
        words_at(rows.assign(at=5), data)


@pytest.mark.parametrize(("cut", "kept"), [("end", "idea and weak point"), ("both", "the vivid weak point")])
def test_a_span_must_lie_in_what_is_kept(cut, kept):
    text, data = "the vivid story idea and weak point", Data(text=["text"], cut=cut)
    for word in [*text.split(), "vivid story idea and weak"]:
        rows = pd.DataFrame({"id": ["0"], "text": text, "word": word, "at": text.index(word)})
        if word in kept:
            assert words_at(rows, data, 6) == word
        else:
            with pytest.raises(UserError, match="lies outside the 6 tokens"):
                words_at(rows, data, 6)
