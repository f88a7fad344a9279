"""Character spans that columns give, checked against their texts and matched to tokens."""

import numpy as np
import pandas as pd

from finetune.config.data import Cut, Data, evened
from finetune.config.probes import Span
from finetune.data.encode import Encoded, kept_at_start
from finetune.data.template import input_parts
from finetune.errors import UserError
from finetune.tables.cells import MOST_CHARACTERS, first, quoted


def span_offsets(rows: pd.DataFrame, data: Data, spans: dict[str, Span]) -> np.ndarray | None:
    """[rows, spans, 2]: each span's first character and the one after its last. None if there are no spans."""
    return np.stack([_offsets(rows, data, name, span) for name, span in spans.items()], axis=1) if spans else None


def _offsets(rows: pd.DataFrame, data: Data, name: str, span: Span) -> np.ndarray:
    texts = rows[_column(span, data)]
    starts, lengths = rows[span.start].to_numpy(float), texts.str.len().to_numpy(float)
    ends = rows[span.end].to_numpy(float) if span.end else starts + rows[span.text].str.len().to_numpy(float)
    fix = "Offsets count characters from 0, and an end is the offset after the span's last character."
    whole = (starts == starts.round()) & (ends == ends.round())
    if (row := first(~(whole & (starts >= 0) & (starts < ends) & (ends <= lengths)))) is not None:
        empty = np.isnan(starts[row] + ends[row]) or starts[row] == ends[row]
        found = "is empty" if empty else f"runs from {starts[row]:g} to {ends[row]:g}"
        raise UserError(f"{_place(rows, data, row, name)} {found}, in a text of {lengths[row]:.0f} characters. {fix}")
    offsets = np.stack([starts, ends], axis=1).astype(np.int64)
    if span.text:
        for row, (text, mention, (start, end)) in enumerate(zip(texts, rows[span.text], offsets, strict=True)):
            if text[start:end] != mention:
                if evened(text)[start:].startswith(evened(mention)):
                    fix = (
                        "The offsets would fit if each line end and each accented letter were one character, and here "
                        "some are two. Save the texts as they were when the offsets were counted."
                    )
                raise UserError(
                    f'{_place(rows, data, row, name)} should be {quoted(mention)}, but at "{span.start}" {start} '
                    f"the text has {quoted(text[start:end])}. {fix}"
                )
    return offsets


def span_tokens(encoded: Encoded, rows: pd.DataFrame, data: Data, spans: dict[str, Span]) -> np.ndarray:
    """[rows, spans, 2]: the first token in its row that overlaps each span, and how many do."""
    offsets, firsts = span_offsets(rows, data, spans), encoded.offsets[:-1]
    assert offsets is not None
    token_starts, token_ends = encoded.arrays["span"].T
    found = np.empty_like(offsets)
    for index, (name, span) in enumerate(spans.items()):
        part = _part(name, span, data)
        starts, ends = offsets[:, index].repeat(encoded.lengths, axis=0).T
        in_part = encoded.arrays["part"] == part
        for long in np.flatnonzero(encoded.lost[:, part]).tolist():
            tokens = slice(*encoded.offsets[long : long + 2])
            low, high = _unread(encoded.arrays["span"][tokens][in_part[tokens]], data.cut)
            if offsets[long, index, 1] > low and offsets[long, index, 0] < high:
                raise UserError(
                    f"{_place(rows, data, long, name)} lies {'past' if data.cut == 'start' else 'outside'} the "
                    f"{encoded.lengths[long]:,} tokens that are read. Make the probe with a larger embed.max_length, "
                    "or shorten the text."
                )
        inside = np.flatnonzero(in_part & (token_starts < ends) & (token_ends > starts))
        edges = np.searchsorted(inside, encoded.offsets)
        if (row := first(edges[1:] == edges[:-1])) is not None:
            raise UserError(
                f"{_place(rows, data, row, name)} holds no token: it is only white space, or data.replace removes "
                "it. Correct its offsets."
            )
        found[:, index, 0] = inside[edges[:-1]] - firsts
        found[:, index, 1] = inside[edges[1:] - 1] - inside[edges[:-1]] + 1
    return found


def _unread(spans: np.ndarray, cut: Cut) -> tuple[int, int]:
    """The characters that were cut out of a part whose tokens have these spans."""
    before, after = np.split(spans, [kept_at_start(len(spans), cut)])
    return before[:, 1].max(initial=0), after[after[:, 0] >= 0, 0].min(initial=MOST_CHARACTERS)


def _column(span: Span, data: Data) -> str:
    return span.within or data.text_columns[0]


def _part(name: str, span: Span, data: Data) -> int:
    """Tokens know their part and their place in a column, so the column must be the only one in its part."""
    column = _column(span, data)
    for number, part in enumerate(input_parts(data)):
        if part.columns == (column,):
            return number
    raise UserError(
        f'embed.spans.{name} needs "{column}" to be the only column in its part of data.template. Split it.'
    )


def _place(rows: pd.DataFrame, data: Data, row: int, name: str) -> str:
    return f'In the row with id {quoted(rows[data.id_column].iloc[row])}, the span "{name}"'
