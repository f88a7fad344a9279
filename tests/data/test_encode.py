import string
import unicodedata

import numpy as np
import pandas as pd
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from finetune.config.data import Data
from finetune.data import encode as encoding
from finetune.data import tokenizer as token_cache
from finetune.data.encode import encode
from finetune.data.tokenizer import Reader
from finetune.errors import UserError
from tests import tiny

TEXT, PAIR = Data(text=["a"]), Data(text=["a", "b"])


def unigram():
    """As DeBERTa-v3's: its offsets include the space before a word, and "[SEP]" is also an ordinary piece."""
    specials = ["[PAD]", "[CLS]", "[SEP]", "[UNK]"]
    pieces = [f"▁{word}" for word in tiny.GOOD + tiny.BAD + tiny.PLAIN] + ["▁", *string.ascii_letters, *"[].|"]
    core = Tokenizer(models.Unigram([(each, 0.0) for each in specials] + [(each, -3.0) for each in pieces], 3))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    names = dict(zip(["pad_token", "cls_token", "sep_token", "unk_token"], specials, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=core, **names)


def byte_level():
    """As RoBERTa's: white space is tokens, and a pair has two separators."""
    vocab = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġt", "he"]
    core = Tokenizer(models.BPE({each: number for number, each in enumerate(vocab)}, [("Ġ", "t"), ("h", "e")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0), add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=core, cls_token="<s>", sep_token="</s>")


MADE = {"wordpiece": tiny.tokenizer, "unigram": unigram, "bytes": byte_level}
REAL = ["FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"]


@pytest.fixture(scope="module", params=[*MADE, *(pytest.param(name, marks=pytest.mark.pretrained) for name in REAL)])
def tokenizer(request):
    return MADE[request.param]() if request.param in MADE else AutoTokenizer.from_pretrained(request.param)


@pytest.fixture
def tokenised(monkeypatch):
    """The texts that reach the tokenizer, starting from an empty cache."""
    seen, split = [], Reader._split
    monkeypatch.setattr(token_cache, "CACHE", token_cache.TokenCache())
    monkeypatch.setattr(Reader, "_split", lambda self, texts, *rest: seen.extend(texts) or split(self, texts, *rest))
    return seen


def per_row(encoded, values=None):
    return [each.tolist() for each in np.split(encoded.ids if values is None else values, encoded.offsets[1:-1])]


def pairs():
    a, b = list(tiny.table(40, seed=1).text), list(tiny.table(40, seed=2).text)
    return pd.DataFrame({"a": [*a, "", "", "the", " é 漢字 🙂\r\n", a[0]], "b": [*b, "", "the", "", "\t", a[0]]})


@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
@pytest.mark.parametrize("max_length", [5, 24, 25, 512])
def test_a_text_or_a_pair_gives_the_tokenizers_own_ids_and_types(tokenizer, columns, max_length):
    rows = pairs()
    texts = [list(rows[name]) for name in columns]
    stock = tokenizer(*texts, truncation=True, max_length=max_length)
    whole = np.array([len(ids) for ids in tokenizer(*texts)["input_ids"]])
    encoded = encode(rows, Data(text=columns, normalize=False), tokenizer, max_length)
    assert per_row(encoded) == stock["input_ids"]
    zeros = [[0] * len(ids) for ids in stock["input_ids"]]
    assert per_row(encoded, encoded.arrays["type"]) == stock.get("token_type_ids", zeros)
    assert encoded.cut.tolist() == (whole > max_length).tolist()
    assert (encoded.lengths + encoded.lost.sum(axis=1)).tolist() == whole.tolist()


def test_control_tokens_in_a_text_stay_text(tokenizer):
    rows = pd.DataFrame({"a": [f"the {tokenizer.sep_token} a{tokenizer.cls_token}"]})
    for arrays in ((), ["span"]):
        inside = encode(rows, TEXT, tokenizer, 64, arrays=arrays).ids[1:-1].tolist()
        assert not {tokenizer.sep_token_id, tokenizer.cls_token_id} & set(inside)
        assert tokenizer.sep_token.lower() in tokenizer.decode(inside).lower().replace(" ", "").replace("#", "")


@pytest.mark.parametrize("make", [*MADE.values(), ByT5Tokenizer])
def test_a_control_token_in_fixed_text_is_one_token_and_in_a_column_stays_text(make):
    tokenizer = make()
    tokenizer.add_tokens([AddedToken("[TGT]", lstrip=True, normalized=False, special=True)], special_tokens=True)
    target, template = tokenizer.convert_tokens_to_ids("[TGT]"), {"all": "the [TGT] {a} [TGT]{b}"}
    rows = pd.DataFrame({"a": ["idea", "[TGT]", "[TG"], "b": ["weak", "[TGT] a", "T]"]})
    found = per_row(encode(rows, Data(template=template), tokenizer, 99))
    assert found[0] == tokenizer("the [TGT] idea [TGT]weak")["input_ids"]
    assert [ids.count(target) for ids in found] == [2, 2, 2]
    assert target not in encode(rows, Data(template={"all": "{a}{b}"}), tokenizer, 99).ids
    assert target not in encode(rows, Data(template=template, normalize=False), tokenizer, 99).ids
    if make is not ByT5Tokenizer:
        encoded = encode(rows[:1], Data(template=template), tokenizer, 99, arrays=["span"])
        assert encoded.arrays["span"][encoded.ids == target].tolist() == [[-1, -1]] * 2
        assert encoded.arrays["span"].max() == 4


def stored_otherwise(text):
    decomposed = unicodedata.normalize("NFD", text).replace(" ", "\u00a0", 1)
    return [text.replace("\n", "\r\n"), text.replace("\n", "\r"), decomposed, f" \t{decomposed}\u00a0\r\n"]


@pytest.mark.parametrize("replace", [[], [["\n\n", " | "], ["e\u0301", "e"]]])
def test_line_ends_accents_and_outer_spaces_do_not_matter(tokenizer, replace):
    text = "The café.\n\nTiếng Việt\nshows 한국어. A point"
    rows, arrays = pd.DataFrame({"a": [text, *stored_otherwise(text)]}), ["word", "sentence", "paragraph"]
    encoded = encode(rows, Data(text=["a"], replace=replace), tokenizer, 512, arrays=arrays)
    for values in (encoded.ids, *(encoded.arrays[name] for name in arrays)):
        assert per_row(encoded, values) == per_row(encoded, values)[:1] * 5
    assert (
        per_row(encoded)[0] == tokenizer(text.replace("\n\n", " | ").replace("é", "e") if replace else text).input_ids
    )


def test_spans_count_in_the_text_however_it_is_stored():
    random, tokenizer = np.random.default_rng(0), byte_level()
    letters = [*"ab \n\r\u00a0", "\r\n", "e\u0301", "e\u0302\u0301", "\u1112\u1161\u11ab", "\u212b", "\u0958", "🙂"]
    texts = ["".join(random.choice(letters, 12)) + "q" + "".join(random.choice(letters, 4)) for _ in range(200)]
    encoded = encode(pd.DataFrame({"a": texts}), Data(template={"a": "x {a}"}), tokenizer, 512, arrays=["span"])
    assert "\r" not in tokenizer.decode(encoded.ids)
    found = encoded.arrays["span"][encoded.ids == tokenizer.convert_tokens_to_ids("q")]
    assert found.tolist() == [[text.index("q"), text.index("q") + 1] for text in texts]


def test_truncation_and_padding_stored_in_a_tokenizer_are_ignored():
    tokenizer, rows = tiny.tokenizer(), pd.DataFrame({"a": ["the " * 20, "a"]})
    encode(rows, TEXT, tokenizer, 64)
    tokenizer.backend_tokenizer.enable_truncation(8)
    tokenizer.backend_tokenizer.enable_padding(length=8)
    assert encode(rows, TEXT, tokenizer, 64).lengths.tolist() == [22, 3]


def test_a_decoders_parts_are_kept_apart_and_an_empty_text_has_a_token():
    tokenizer, rows = tiny.tokenizer("llama"), pd.DataFrame({"a": ["the idea", ""], "b": ["weak", ""]})
    single = encode(rows, TEXT, tokenizer, 8, arrays=["word", "span"])
    assert per_row(single) == [tokenizer("the idea")["input_ids"], [tokenizer.eos_token_id]]
    assert not single.cut.any()
    assert encode(rows, PAIR, tokenizer, 8).decode(0, tokenizer) == "the idea [SEP] weak"


@pytest.mark.pretrained
def test_a_real_decoders_parts_are_joined_by_a_blank_line():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = pd.DataFrame({"a": ["One <|im_end|>.", ""], "b": ["Two", ""]})
    stock = tokenizer(rows.a[0], split_special_tokens=True)["input_ids"]
    assert per_row(encode(rows, TEXT, tokenizer, 64)) == [stock, [tokenizer.eos_token_id]]
    assert encode(rows, PAIR, tokenizer, 64).decode(0, tokenizer) == "One <|im_end|>.\n\nTwo"


def test_a_tokenizer_written_in_python_works_but_has_no_spans():
    tokenizer, rows = ByT5Tokenizer(), pd.DataFrame({"a": ["the idea"], "b": ["weak"]})
    assert per_row(encode(rows, PAIR, tokenizer, 64)) == [tokenizer("the idea", "weak")["input_ids"]]
    with pytest.raises(UserError, match="another pooling"):
        encode(rows, TEXT, tokenizer, 64, arrays=["word"])


@pytest.mark.parametrize(
    ("cut_order", "max_length", "expected"),
    [
        (["source"], 99, "[CLS] the point [SEP] weak weak weak weak [SEP] story : a a a a a a [SEP]"),
        (["source"], 13, "[CLS] the point [SEP] weak weak weak weak [SEP] story : a [SEP]"),
        (["source"], 9, "[CLS] the point [SEP] weak weak weak [SEP] [SEP]"),
        (["task", "answer"], 13, "[CLS] [SEP] weak [SEP] story : a a a a a a [SEP]"),
        ([], 12, "[CLS] the point [SEP] weak weak weak [SEP] story : a [SEP]"),
    ],
)
def test_a_templates_parts_are_cut_in_order(cut_order, max_length, expected):
    tokenizer = tiny.tokenizer()
    rows = pd.DataFrame({"my text": ["weak " * 4], "title": ["story"], "body.0": ["a " * 6]})
    template = {"task": "the point", "answer": "{my text}", "source": "{title}: {body.0}"}
    encoded = encode(rows, Data(template=template, cut_order=cut_order), tokenizer, max_length)
    assert encoded.decode(0, tokenizer) == expected
    assert set(tokenizer.decode(encoded.ids[encoded.arrays["part"] == 1]).split()) == {"weak"}


def test_replacements_act_in_order_on_columns_only_and_braces_in_a_text_stay_text():
    tokenizer, rows = byte_level(), pd.DataFrame({"a": ["x.y {a} \\1"]})
    data = Data(template={"all": "x.{{{a}}}"}, replace=[[r"\.", ". "], ["x. ", "z "]])
    assert encode(rows, data, tokenizer, 64).decode(0, tokenizer) == "<s>x.{z y {a} \\1}</s>"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": {"p": "{a"}}, "data.template.p"),
        ({"template": {"p": "{a:>4}"}}, "data.template.p"),
        ({"template": {"p": "{}"}}, "data.template.p"),
        ({"template": {"p": "fixed"}}, "no text column"),
        ({"template": {"source": "{a}"}, "cut_order": ["sorce"]}, 'Did you mean "source"'),
        ({"text": ["a"], "replace": [["(", ""]]}, "data.replace"),
        ({"text": ["a"], "replace": [["a", r"\2"]]}, "data.replace"),
        ({"text": ["a"], "replace": [["a", r"\g<x>"]]}, "data.replace"),
        ({"text": ["a"], "replace": [["a"]]}, "not a pair"),
        ({"text": ["a", "b", "a"]}, "no room"),
    ],
)
def test_bad_inputs_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        encode(pairs(), Data(**settings), tiny.tokenizer(), 4)


def units(encoded, name, tokenizer):
    numbers = encoded.arrays[name]
    return ["".join(tokenizer.decode(encoded.ids[numbers == each]).split()) for each in range(numbers.max() + 1)]


def test_units_come_from_the_original_text(tokenizer):
    rows = pd.DataFrame({"a": ["the idea.weak story.\n\nthe point. a word"]})
    data = Data(text=["a"], replace=[[r"\n\n", " | "], [r"\.(\w)", r". \1"]])
    encoded = encode(rows, data, tokenizer, 64, arrays=["word", "sentence", "paragraph"])
    assert units(encoded, "paragraph", tokenizer) == ["theidea.weakstory.|", "thepoint.aword"]
    assert units(encoded, "sentence", tokenizer) == ["theidea.weakstory.|", "thepoint.", "aword"]
    assert units(encoded, "word", tokenizer) == ["the", "idea.weak", "story.|", "the", "point.", "a", "word"]


@pytest.mark.parametrize(
    ("unit", "pieces"),
    [
        ("sentence", ['\n\n He said "Go!" ', "It cost 3.5 or\nso... ", "A title\r\n \r\n", "你好。", "再见？ \n\n"]),
        ("paragraph", ["\n\nOne.\nStill one.\r\n\r\n", "Two.\n \n\n ", "Three.\n\n"]),
        ("word", ["  no ", "end,here\n", "é🙂 "]),
    ],
)
def test_where_units_end(unit, pieces):
    tokenizer = byte_level()
    encoded = encode(pd.DataFrame({"a": ["".join(pieces)]}), TEXT, tokenizer, 512, arrays=[unit])
    assert units(encoded, unit, tokenizer) == ["".join(each.split()) for each in pieces]


def test_spans_point_into_the_column_as_it_was_written(tokenizer):
    rows = tiny.table(20)
    rows["text"] = "zz " + rows.text
    replace = [[r"\n\n", " | "], ["zz ", ""], [r"(\w)\.", r"\1 ."], [" ", "  "]]
    data = Data(template={"all": "word {topic} and {text}"}, replace=replace)
    encoded = encode(rows, data, tokenizer, 512, arrays=["span"])
    checked = 0
    for row, ids, spans in zip(
        rows.itertuples(), per_row(encoded), per_row(encoded, encoded.arrays["span"]), strict=True
    ):
        assert spans[0] == spans[1] == spans[-1] == [-1, -1]
        for token, (start, end) in zip(ids, spans, strict=True):
            if start >= 0 and (piece := tokenizer.decode([token]).strip(" #")).isalpha():
                assert piece in (row.text[start:end], row.topic[start:end])
                checked += 1
    assert checked > 300


@pytest.mark.parametrize("filler", [" ", " " * 40])
def test_a_huge_text_gives_the_same_ids_without_being_tokenised_in_full(tokenizer, tokenised, filler):
    text = filler.join(np.random.default_rng(0).choice([*tiny.PLAIN, "unheard"], 50_000 if filler == " " else 15_000))
    encoded = encode(pd.DataFrame({"a": [text]}), TEXT, tokenizer, 2048, arrays=["sentence"])
    assert per_row(encoded) == [tokenizer(text, truncation=True, max_length=2048)["input_ids"]]
    assert encoded.cut[0]
    assert sum(map(len, tokenised)) < len(text) / 2


@pytest.mark.parametrize(("cut", "first"), [("end", 0), ("both", 11)])
@pytest.mark.parametrize("words", [3, 40, 2500, 40_000])
def test_the_end_of_a_text_or_both_ends_are_kept(tokenizer, tokenised, cut, first, words):
    text = " ".join(np.random.default_rng(0).choice([*tiny.PLAIN, "idea.", "a.\r\n"], words))
    encoded = encode(pd.DataFrame({"a": [text]}), Data(text=["a"], cut=cut), tokenizer, 23, arrays=["span", "word"])
    assert sum(map(len, tokenised)) < 60_000
    ids = tokenizer(text.strip().replace("\r", ""), add_special_tokens=False, verbose=False)["input_ids"]
    assert encoded.ids[1:-1].tolist() == (ids if len(ids) <= 21 else ids[:first] + ids[first - 21 :])
    assert encoded.cut[0] == (len(ids) > 21)
    for token, (start, end), word in zip(encoded.ids, encoded.arrays["span"], encoded.arrays["word"], strict=True):
        if start >= 0 and (piece := tokenizer.decode([token]).strip(" #")).isalpha():
            assert (text[start:end], word) == (piece, len(text[:end].split()) - 1)


def test_repeated_texts_and_later_runs_are_tokenised_once(tokenised):
    rows, data = tiny.table(40), Data(text=["text", "topic"])
    first = encode(rows, data, tiny.tokenizer(), 16)
    assert sorted(tokenised) == sorted({*rows.text, *rows.topic})
    tokenised.clear()
    assert per_row(encode(rows, data, tiny.tokenizer(), 16)) == per_row(first)
    longer = encode(rows, data, tiny.tokenizer(), 99)
    assert not tokenised
    assert per_row(longer) == tiny.tokenizer()(list(rows.text), list(rows.topic))["input_ids"]


def test_the_cache_never_answers_for_other_settings():
    rows, tokenizer = tiny.table(20), tiny.tokenizer()
    rows["text"] += "\r\nthe"
    rows.loc[0, "text"] += " the" * 2100 + " end"
    for data, words, arrays in [
        (Data(text=["text"]), tokenizer, []),
        (Data(text=["text"]), byte_level(), []),
        (Data(text=["text"], normalize=False), byte_level(), []),
        (Data(text=["text"], cut="end"), tokenizer, []),
        (Data(text=["text"]), tokenizer, ["word"]),
        (Data(text=["text"]), tokenizer, ["sentence"]),
        (Data(text=["text"], replace=[["e", "a"]]), tokenizer, []),
        (Data(template={"text": "a {text}"}), tokenizer, []),
    ]:
        cached, fresh = (encode(each, data, words, 512, arrays=arrays) for each in (rows, rows[:3]))
        assert per_row(cached)[:3] == per_row(fresh)
        assert all(per_row(cached, cached.arrays[name])[:3] == per_row(fresh, fresh.arrays[name]) for name in arrays)


def test_chunks_and_a_full_cache_change_nothing(monkeypatch, tokenised):
    rows, tokenizer = pairs(), tiny.tokenizer()
    monkeypatch.setattr(encoding, "CHUNK_ROWS", 7)
    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(token_cache, "MOST_BYTES", 400)
    for _ in range(2):
        tokenised.clear()
        assert per_row(encode(rows, PAIR, tokenizer, 512)) == tokenizer(list(rows.a), list(rows.b))["input_ids"]
        assert len(tokenised) > 80


def test_an_empty_table_is_encoded():
    encoded = encode(pairs()[:0], PAIR, tiny.tokenizer(), 16, arrays=["span"])
    assert len(encoded) == len(encoded.ids) == len(encoded.cut) == 0
