"""A Hugging Face tokenizer, made safe for users' text: no stored truncation, no control tokens, no wasted work.

Tokenised texts are remembered by content, to be shared by equal rows, a sweep's trials and a blend's members.
"""

import hashlib
import re
import threading
import uuid
from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, proxy

import numpy as np

from finetune.config.data import Cut
from finetune.data.offsets import locate
from finetune.data.template import Part
from finetune.errors import UserError

# Where a text is cut by characters it may be split differently, so this many more tokens are read and dropped.
# It is above the 100 characters at which WordPiece gives up on a word.
MARGIN = 256
CHARACTERS_PER_TOKEN = 6

MOST_TEXTS = 100_000
MOST_BYTES = 256 << 20
# Texts are read to this many tokens, or a multiple of it, so that runs at different lengths share them.
REACH = 2048

# A control token in a template's fixed text goes to the tokenizer as a mark, which no user's text can know.
_MARK = "<" + uuid.uuid4().hex + "{}>"
_MARKS = re.compile(_MARK.format(r"(\d+)"))

Cells = tuple[str, ...]


class Tokens(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]
    # The whole text's token count. It is an estimate when only the start was read.
    total: int


class Frame(NamedTuple):
    """The special tokens around an input's parts, as `(ids, types)`, and the types of its first and later parts."""

    prefix: tuple[list[int], list[int]]
    separator: tuple[list[int], list[int]]
    suffix: tuple[list[int], list[int]]
    first_type: int
    later_type: int


class Reader:
    """Splits texts into tokens, and knows the special tokens that go around them. Get one with `reader_for`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = proxy(tokenizer)  # A strong reference would keep its entry in `_READERS` for ever.
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        marked = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._control = frozenset(marked | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id}
        stand_ins = (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id, 0)
        # The token for an input that would have none.
        self.stand_in: int = next(each for each in stand_ins if each is not None)

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal for tokenizers that split text alike. Worked out once, since it serialises the vocabulary."""
        if self._backend is None:
            return uuid.uuid4().bytes
        self._reset()
        return hashlib.sha256(f"{self._backend.to_str()}{sorted(self._control)}".encode()).digest()

    @cached_property
    def single(self) -> Frame:
        return self._frame("a")

    @cached_property
    def pair(self) -> Frame:
        frame = self._frame("a", "b")
        if frame.separator[0]:
            return frame
        # Most decoders' tokenizers run a pair together, which hides where the first text ends.
        ids = self.read(["\n\n"], MARGIN)[0].ids or [self.stand_in]
        return frame._replace(separator=(ids, [frame.first_type] * len(ids)))

    def mark_controls(self, fixed: str) -> str:
        """A template's fixed text, in which `read` will take control tokens for what they are."""
        if not (fixed and self._control):
            return fixed
        pattern, numbers = self._spellings
        return pattern.sub(lambda found: _MARK.format(numbers[found[0]]), fixed)

    @cached_property
    def _spellings(self) -> tuple[re.Pattern[str], dict[str, int]]:
        numbers = {self._tokenizer.convert_ids_to_tokens(number): number for number in self._control}
        return re.compile("|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))), numbers

    @cached_property
    def _marking(self) -> tuple[Any, dict[int, int]]:
        """A copy of the backend that has a token for each mark, and the control token that each of those stands for."""
        if self._backend is None:
            return None, {~number: number for number in self._control}
        from tokenizers import AddedToken

        self._reset()
        backend, added = deepcopy(self._backend), self._backend.get_added_tokens_decoder()
        backend.encode_special_tokens = True
        marks = {number: _MARK.format(number) for number in self._control}
        for number, mark in marks.items():
            like = added.get(number, AddedToken(mark, normalized=False))
            backend.add_tokens([AddedToken(mark, lstrip=like.lstrip, rstrip=like.rstrip, normalized=like.normalized)])
        return backend, {backend.token_to_id(mark): number for number, mark in marks.items()}

    def read(
        self, texts: Sequence[str], limit: int, offsets: bool = False, marked: bool = False, cut: Cut = "start"
    ) -> list[Tokens]:
        """Each text's first `limit` tokens, its last, or those one after the other. None is special unless `marked`."""
        found = self._read_edge(texts, limit, offsets, marked, at_end=cut == "end")
        if cut == "both":
            long = [index for index, tokens in enumerate(found) if tokens.total > limit]
            ends = self._read_edge([texts[index] for index in long], limit, offsets, marked, at_end=True)
            for index, end in zip(long, ends, strict=True):
                start = found[index]
                found[index] = Tokens(start.ids + end.ids, start.offsets + end.offsets, start.total)
        return found

    def _read_edge(self, texts: Sequence[str], limit: int, offsets: bool, marked: bool, at_end: bool) -> list[Tokens]:
        """Of a long text, only that edge is tokenised."""
        backend, controls = self._marking if marked and texts else (self._backend, {})
        found: dict[int, Tokens] = {}
        waiting, size = list(range(len(texts))), (limit + MARGIN) * CHARACTERS_PER_TOKEN
        kept = slice(-limit, None) if at_end else slice(limit)
        while waiting:
            edges = [texts[index][-size:] if at_end else texts[index][:size] for index in waiting]
            for index, edge, (ids, spans) in zip(waiting, edges, self._split(edges, offsets, backend), strict=True):
                if not self._control.isdisjoint(ids):
                    ids, spans = self._spell_out(ids, spans)
                if controls:
                    ids = [controls.get(each, each) for each in ids]
                if not (unread := len(texts[index]) - len(edge)):
                    found[index] = Tokens(ids[kept], spans[kept], len(ids))
                elif len(ids) >= limit + MARGIN:
                    spans = [(start + unread, end + unread) for start, end in spans] if at_end else spans
                    found[index] = Tokens(ids[kept], spans[kept], len(ids) * len(texts[index]) // size)
            waiting, size = [index for index in waiting if index not in found], size * 4
        return [found[index] for index in range(len(texts))]

    def _split(self, texts: list[str], offsets: bool, backend: Any) -> list[tuple[list[int], list[tuple[int, int]]]]:
        if backend is None:
            if offsets:
                raise UserError(
                    "This backbone's tokenizer does not say where its tokens lie in the text, so it cannot pool over "
                    "words, sentences, paragraphs or spans. Choose another pooling or backbone."
                )
            return [(self._split_in_python(text), []) for text in texts]
        self._reset()
        if len(texts) == 1:  # The batch calls wake a thread pool, which costs more than a short text.
            encodings = [backend.encode(texts[0], add_special_tokens=False)]
        else:
            encode = backend.encode_batch if offsets else backend.encode_batch_fast
            encodings = encode(texts, add_special_tokens=False)
        return [(each.ids, each.offsets if offsets else []) for each in encodings]

    def _split_in_python(self, text: str) -> list[int]:
        ids: list[int] = []
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        pieces = _MARKS.split(text)
        for place in range(1, len(pieces), 2):
            token = self._tokenizer.added_tokens_decoder.get(int(pieces[place]))
            if token and token.lstrip:
                pieces[place - 1] = pieces[place - 1].rstrip()
            if token and token.rstrip:
                pieces[place + 1] = pieces[place + 1].lstrip()
        for place, piece in enumerate(pieces):
            ids += [~int(piece)] if place % 2 else self._tokenizer(piece, **options)["input_ids"]
        return ids

    def _reset(self) -> None:
        """Undo what the tokenizer's file or its last caller left set. MiniLM's file cuts and pads to 128 tokens."""
        backend: Any = self._backend
        if backend.truncation or backend.padding or not backend.encode_special_tokens:
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = True

    def _spell_out(self, ids: list[int], spans: list[tuple[int, int]]) -> tuple[list[int], list[tuple[int, int]]]:
        """Swap control tokens for their characters.

        DeBERTa-v3 has "[SEP]" in its ordinary vocabulary too, so splitting special tokens does not keep it out.
        """
        spellings = {}
        for control in self._control.intersection(ids):
            letters = self._tokenizer.convert_tokens_to_ids(list(self._tokenizer.convert_ids_to_tokens(control)))
            spellings[control] = [each for each in letters if each is not None and each not in self._control]
        spelled = [spellings.get(each, [each]) for each in ids]
        spans = [span for span, tokens in zip(spans, spelled, strict=False) for _ in tokens]
        return [each for tokens in spelled for each in tokens], spans

    def _frame(self, *texts: str) -> Frame:
        """Learn the frame from how the tokenizer itself wraps one or two short texts."""
        sample = self._tokenizer(*texts, return_special_tokens_mask=True)
        ids = sample["input_ids"]
        types = sample.get("token_type_ids") or [0] * len(ids)
        words = [place for place, special in enumerate(sample["special_tokens_mask"]) if not special]
        first, last = words[0], words[-1]
        between = [place for place in range(first, last) if place not in words]
        return Frame(
            (ids[:first], types[:first]),
            ([ids[place] for place in between], [types[place] for place in between]),
            (ids[last + 1 :], types[last + 1 :]),
            types[first],
            types[last],
        )


_READERS: WeakKeyDictionary[Any, Reader] = WeakKeyDictionary()


def reader_for(tokenizer: Any) -> Reader:
    if (reader := _READERS.get(tokenizer)) is None:
        reader = _READERS[tokenizer] = Reader(tokenizer)
    return reader


class Passage(NamedTuple):
    """One part of one row. `table` is [fields, tokens]: the ids, then the arrays that were asked for."""

    table: np.ndarray
    total: int


class TokenCache:
    """Drops the passage that was used longest ago once it is full."""

    def __init__(self) -> None:
        self._passages: OrderedDict[bytes, Passage] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Passage | None:
        with self._lock:
            if key in self._passages:
                self._passages.move_to_end(key)
            return self._passages.get(key)

    def put(self, key: bytes, passage: Passage) -> None:
        with self._lock:
            if self._passages.setdefault(key, passage) is passage:
                self._bytes += passage.table.nbytes
            while len(self._passages) > MOST_TEXTS or self._bytes > MOST_BYTES:
                self._bytes -= self._passages.popitem(last=False)[1].table.nbytes


CACHE = TokenCache()


def read_passages(
    rows: Sequence[Cells], part: Part, reader: Reader, max_length: int, arrays: Sequence[str], remember: bool
) -> list[Passage]:
    """One part of each row, with `max_length` tokens or more at each kept end. Equal rows are tokenised once."""
    limit = -(-max_length // REACH) * REACH
    fixed = tuple(map(reader.mark_controls, part.fixed)) if part.normalize else part.fixed
    if marked := fixed != part.fixed:
        part = replace(part, fixed=fixed)
    found: dict[Cells, Passage] = {}
    keys: dict[Cells, bytes] = {}
    distinct = dict.fromkeys(rows)
    if remember:
        replacements = [(pattern.pattern, text) for pattern, text in part.replacements]
        settings = repr((reader.fingerprint, part.fixed, replacements, part.normalize, part.cut, limit, arrays))
        start = hashlib.sha256(settings.encode())
        for cells in distinct:
            digest = start.copy()
            for cell in cells:
                digest.update(cell.encode() + b"\xff")  # No UTF-8 text holds this byte.
            keys[cells] = digest.digest()
            if (passage := CACHE.get(keys[cells])) is not None:
                found[cells] = passage
    new = [cells for cells in distinct if cells not in found]
    texts = [part.render(cells) for cells in new]
    for cells, tokens in zip(new, reader.read(texts, limit, bool(arrays), marked, part.cut), strict=True):
        fields = locate(part, cells, tokens.offsets, arrays) if arrays else []
        found[cells] = Passage(np.array([tokens.ids, *fields], dtype=np.int32), tokens.total)
        if remember:
            CACHE.put(keys[cells], found[cells])
    return [found[cells] for cells in rows]
