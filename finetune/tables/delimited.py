"""CSV, TSV and JSON Lines, read a piece at a time."""

import codecs
import csv
import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.tables.cells import MOST_CHARACTERS, TOO_LONG, Piece, pieces_of_records, quoted
from finetune.tables.header import HEADER_ROWS, Wanted

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"
# Room for several texts at the limit, or for one whose every character JSON has escaped.
LONGEST_LINE = 12 * MOST_CHARACTERS
ENCODING_ADVICE = (
    "Name its encoding: data.encoding=cp1252 for most files saved on Windows, or utf-16 for Excel's Unicode text "
    "(in predict, the setting is encoding)."
)


def read_lines(path: Path, encoding: str, advice: str = ENCODING_ADVICE) -> Iterator[str]:
    """The file's lines, each kind of line end read as \\n."""
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=codec) as file:
            while line := file.readline(LONGEST_LINE):
                if len(line) == LONGEST_LINE:
                    raise UserError(f"{path} has a line that is {TOO_LONG}")
                yield line
    except LookupError:
        raise UserError(f'data.encoding: "{encoding}" is not an encoding. Try utf-8, cp1252 or utf-16.') from None
    except UnicodeError:
        raise UserError(f"{path} is not {encoding} text. {advice}") from None
    except (EOFError, zlib.error):
        raise UserError(f"{path} is damaged or cut short. Copy it again.") from None


@dataclass(frozen=True)
class Layout:
    separator: str
    # The lines, and the spreadsheet rows, that come before the data.
    lines: int
    rows: int
    header: list[str]
    spaced: bool


def read_delimited(path: Path, wanted: Wanted, size: int) -> Iterator[Piece]:
    # The limit is the process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    layout = find_layout(path, wanted)
    advice = (
        "" if any(wanted.fit(layout.header)[:2]) else "If the file has no header, name its columns in data.columns."
    )
    if "\0" in "".join(layout.header):
        raise UserError(f"{path} is not {wanted.encoding} text. {ENCODING_ADVICE}")
    places = wanted.locate(str(path), layout.header, advice)
    yield from pieces_of_records(str(path), layout.header, places, _records(path, wanted.encoding, layout), size)


def find_layout(path: Path, wanted: Wanted) -> Layout:
    """The separator and the row that show the most of the wanted names."""
    lines = list(islice(read_lines(path, wanted.encoding), HEADER_ROWS))
    if not any(map(str.strip, lines)):
        raise UserError(f"{path} is empty. Export it again.")
    tabs_first = not {".csv"} & {suffix.lower() for suffix in path.suffixes}
    separators = sorted(SEPARATORS, key=lambda each: each != "\t") if tabs_first else SEPARATORS
    layouts = [layout for each in separators if (layout := _layout(lines, each, wanted))]
    if not layouts:
        raise UserError(f"{path}: the first row is {TOO_LONG}")
    best = max(layouts, key=lambda layout: (wanted.fit(layout.header)[:2], _evenness(lines, layout)))
    if wanted.names and not wanted.is_header(best.header):
        line = next(line for line in lines if line.strip())
        rows = {each: next(csv.reader(lines[lines.index(line) :], delimiter=each)) for each in separators}
        if line.count("\t") + 1 == len(wanted.names):
            rows["\t"] = line.rstrip("\n").split("\t")
        # The separator that gives as many cells as there are names, with or without the targets.
        widths = (len(wanted.names), len(wanted.names) - len(wanted.targets))
        fitting = [each for width in widths for each in separators if len(rows[each]) == width]
        separator = fitting[0] if fitting else max(separators, key=lambda each: len(rows[each]))
        best = Layout(separator, 0, 0, wanted.given_names(str(path), rows[separator]), spaced=False)
    return best if len(best.header) > 1 else replace(best, separator=NO_SEPARATOR)


def _layout(lines: list[str], separator: str, wanted: Wanted) -> Layout | None:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, ends = [], [0]
    with suppress(csv.Error):
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
    if not rows:
        return None
    index = wanted.header_row(rows)
    spaced = lines[ends[index]].count(separator + " ") >= max(1, len(rows[index]) - 1)
    return Layout(separator, ends[index + 1], index + 1, rows[index], spaced)


def _evenness(lines: list[str], layout: Layout) -> tuple[bool, int]:
    """Between separators that the names cannot tell apart: one that splits the header, and the rows like it."""
    width = len(layout.header)
    return width > 1, sum(line.count(layout.separator) + 1 >= width for line in lines)


def _records(path: Path, encoding: str, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    literal = layout.separator == "\t" and _quotes_are_text(path, encoding, layout)
    reader = csv.reader(
        islice(read_lines(path, encoding), layout.lines, None),
        delimiter=layout.separator,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=layout.spaced,
        strict=True,
    )
    width = len(layout.header)
    named = max((place + 1 for place, name in enumerate(layout.header) if name.strip()), default=0)
    number = layout.rows
    try:
        for number, row in enumerate(reader, layout.rows + 1):
            # In a file of one column, "" is an empty text, as against an empty line.
            if not any(map(str.strip, row)) and not (width == 1 and row == [""]):
                continue
            if len(row) != width and (len(row) < named or "".join(row[width:]).strip()):
                raise UserError(
                    f"{path}, row {number}: the row that starts {quoted(layout.separator.join(row))} has {len(row)} "
                    f"cell{'s' * (len(row) > 1)}, but the table has {named} columns. Put quotes around a text that "
                    "holds the separator or a line break, and delete any notes around the table."
                )
            yield number, row
    except csv.Error as error:
        if "field limit" in str(error):
            raise UserError(f"{path}, row {number + 1}: a quote is never closed, or a cell is {TOO_LONG}") from None
        raise UserError(
            f'{path}, row {number + 1}: a cell opens with a quote (") that does not close at its end. '
            'Put quotes around the whole cell and double those inside it ("").'
        ) from None


def _quotes_are_text(path: Path, encoding: str, layout: Layout) -> bool:
    """Many tab-separated files use no quoting: each line is a whole row, and some would not parse as quoted."""
    unparsed, quotes = False, 0
    for line in islice(read_lines(path, encoding), layout.lines, None):
        indented_paragraph = quotes % 2 and line.startswith("\t")
        if line.strip() and (indented_paragraph or line.count("\t") + 1 < len(layout.header)):
            return False
        quotes += line.count('"')
        if not unparsed and '"' in line:
            try:
                next(csv.reader([line], delimiter="\t", strict=True))
            except csv.Error:
                unparsed = True
                if line.count("\t") + 1 > len(layout.header) and not line.endswith("\t\n"):
                    return False
    return unparsed


def read_json(path: Path, wanted: Wanted, size: int) -> Iterator[Piece]:
    """JSON Lines, or a file that is one JSON list of records."""
    table, names = str(path), wanted.columns
    each_record = replace(wanted, required=(), optional=names)
    seen: dict[str, None] = {}
    found: set[str] = set()
    is_list = next((line.lstrip() for line in _json_lines(path) if line.strip()), "").startswith("[")
    unit = "record" if is_list else "line"

    @lru_cache(maxsize=256)
    def keys_for(keys: tuple[str, ...]) -> Sequence[str | None]:
        places = each_record.locate(table, keys)
        seen.update(dict.fromkeys(keys[:1000] if len(seen) < 1000 else ()))
        found.update(places)
        return [keys[places[name]] if name in places else None for name in names]

    needed = [place for place, name in enumerate(wanted.required) if name not in wanted.targets]

    def records() -> Iterator[tuple[int, list[Any]]]:
        for number, record in _json_list(path) if is_list else _json_records(path):
            if not isinstance(record, dict):
                raise UserError(f'{table}, {unit} {number}: each record must be an object, such as {{"text": "..."}}.')
            keys = keys_for(tuple(record))
            if None in keys and (missing := [names[place] for place in needed if keys[place] is None]):
                Wanted(missing).locate(f"{table}, {unit} {number}", list(record))
            yield number, [record.get(key) for key in keys]

    places = {name: place for place, name in enumerate(names)}
    for piece in pieces_of_records(table, (), places, records(), size, unit):
        kept = {name: cells for name, cells in piece.columns.items() if name in found or name in wanted.required}
        yield replace(piece, header=list(seen), columns=kept)
    if seen:
        Wanted([name for name in wanted.required if name not in found]).locate(table, list(seen))


# Numbers stay as they are written, since an id such as 1.50 is one.
_decode = json.JSONDecoder(parse_float=str, parse_int=str, strict=False).decode


def _json_lines(path: Path) -> Iterator[str]:
    return read_lines(path, "utf-8", "JSON is always UTF-8: save it so.")


def _json_records(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_json_lines(path), 1):
        if line.strip():
            yield number, _parse(path, line.rstrip(), number)


def _json_list(path: Path) -> Iterator[tuple[int, Any]]:
    return enumerate(_parse(path, "".join(_json_lines(path)), 1), 1)


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        problem = f"line {line + error.lineno - 1}: not valid JSON ({error.msg}, at character {error.colno})"
    except RecursionError:
        problem = f"line {line}: the JSON is nested too deeply"
    raise UserError(f"{path}, {problem}. Each line must hold one whole object.")
