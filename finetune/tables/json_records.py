"""JSON Lines, read a piece at a time, or a file that is one JSON list of records."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from finetune.errors import UserError
from finetune.tables.cells import Piece, pieces_of_records, with_inner_fields
from finetune.tables.header import Wanted
from finetune.tables.textfile import TableFile

# Numbers stay as they are written, since an id such as 1.50 is one.
_decode = json.JSONDecoder(parse_float=str, parse_int=str, strict=False).decode


def read_json(file: TableFile, wanted: Wanted, size: int) -> Iterator[Piece]:
    table, names = str(file), wanted.columns
    each_record = replace(wanted, required=(), optional=names)
    seen: dict[str, None] = {}
    found: set[str] = set()
    is_list = next((line.lstrip() for line in _lines(file) if line.strip()), "").startswith("[")
    unit, depth = "record" if is_list else "line", wanted.depth

    @lru_cache(maxsize=256)
    def keys_for(keys: tuple[str, ...]) -> Sequence[str | None]:
        places = each_record.locate(table, keys)
        seen.update(dict.fromkeys(keys[:1000] if len(seen) < 1000 else ()))
        found.update(places)
        return [keys[places[name]] if name in places else None for name in names]

    needed = [place for place, name in enumerate(wanted.required) if name not in (*wanted.targets, *wanted.inputs)]

    def records() -> Iterator[tuple[int, list[Any]]]:
        for number, record in _listed(file) if is_list else _by_line(file):
            if not isinstance(record, dict):
                raise UserError(f'{table}, {unit} {number}: each record must be an object, such as {{"text": "..."}}.')
            record = with_inner_fields(record, depth) if depth else record
            keys = keys_for(tuple(record))
            if None in keys and (missing := [names[place] for place in needed if keys[place] is None]):
                _require(missing, f"{table}, {unit} {number}", list(record))
            yield number, [None if key is None else record[key] for key in keys]

    def require_in_some_record(required: Sequence[str]) -> None:
        _require([name for name in required if name not in found], table, list(seen))

    places = {name: place for place, name in enumerate(names)}
    for piece in pieces_of_records(table, (), places, records(), size, unit):
        # A key that no record of a whole piece has is a wrong name, and must not cost a long job.
        require_in_some_record([name for name in wanted.required if name in wanted.inputs])
        kept = {name: cells for name, cells in piece.columns.items() if name in found or name in wanted.required}
        yield replace(piece, header=list(seen), columns=kept)
    if seen:
        require_in_some_record(wanted.required)


def _require(names: Sequence[str], place: str, keys: Sequence[str]) -> None:
    """Raises MissingColumn for the first of `names` that is not among `keys`."""
    Wanted(names).locate(place, keys)


def _lines(file: TableFile) -> Iterator[str]:
    return file.lines("utf-8", even=True, advice="JSON is always UTF-8: save it so.")


def _by_line(file: TableFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            yield number, _parse(file, line.rstrip(), number)


def _listed(file: TableFile) -> Iterator[tuple[int, Any]]:
    return enumerate(_parse(file, "".join(_lines(file)), 1), 1)


def _parse(file: TableFile, text: str, line: int) -> Any:
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        problem = f"line {line + error.lineno - 1}: not valid JSON ({error.msg}, at character {error.colno})"
    except RecursionError:
        problem = f"line {line}: the JSON is nested too deeply"
    raise UserError(f"{file}, {problem}. Each line must hold one whole object.")
