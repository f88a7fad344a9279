"""Excel workbooks. The wanted columns pick out the sheet and its header row."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from finetune.errors import UserError, suggest
from finetune.tables.cells import Piece, as_text, first, is_blank, pieces_of_records
from finetune.tables.header import HEADER_ROWS, Wanted


def read_workbook(path: Path, sheet: str | None, wanted: Wanted, size: int) -> Iterator[Piece]:
    with closing(_open(path, values=True)) as book:
        sheets = {each.title: each for each in book.worksheets if each.sheet_state == "visible" or each.title == sheet}
        if sheet is not None and sheet not in sheets:
            raise UserError(f'{path} has no sheet "{sheet}". {suggest(sheet, sheets)}')
        tops = {
            title: list(islice(_rows(path, each, even=True), HEADER_ROWS))
            for title, each in sheets.items()
            if sheet in (None, title)
        }
        title, start, header = _find_header(path, {title: top for title, top in tops.items() if any(top)}, wanted)
        table = f'{path}, sheet "{title}"' if len(sheets) > 1 else str(path)
        others = ", ".join(f'"{each}"' for each in sheets if each != title)
        advice = f'To read one of the other sheets, {others}, name it as in "{path}#Sheet".' if others else ""
        places = wanted.locate(table, header, advice)
        records = (
            (number, row + [""] * (len(header) - len(row)))
            for number, row in islice(enumerate(_rows(path, sheets[title], wanted.even_line_ends), 1), start, None)
            if _is_record(row, places)
        )
        gaps = False
        for piece in pieces_of_records(table, header, places, records, size):
            gaps = gaps or any(first(is_blank(cells)) is not None for cells in piece.columns.values())
            yield piece
        if gaps:
            _check_formulas(path, sheets[title], table, places)


def _is_record(row: list[str], places: dict[str, int]) -> bool:
    """As against an empty row: it has a cell that is not blank, or at least spaces in every wanted column."""
    if any(map(str.strip, row)):
        return True
    return bool(row) and all(place < len(row) and row[place] for place in places.values())


def _check_formulas(path: Path, sheet: Any, table: str, places: dict[str, int]) -> None:
    """A formula that a program wrote has no value until a spreadsheet saves it, and reads as an empty cell."""
    with closing(_open(path, values=False)) as book:
        book[sheet.title].reset_dimensions()
        for values, formulas in zip(sheet.iter_rows(), book[sheet.title].iter_rows(), strict=True):
            for name, place in places.items():
                is_formula = place < len(formulas) and formulas[place].data_type == "f"
                if is_formula and values[place].value is None and values[place].data_type == "n":
                    raise UserError(
                        f'{table}, row {formulas[place].row}: "{name}" is a formula that has never been calculated. '
                        "Open the workbook in a spreadsheet program and save it."
                    )


def _open(path: Path, *, values: bool) -> Any:
    from openpyxl import load_workbook

    if not path.stat().st_size:
        raise UserError(f"{path} is empty. Export it again.")
    try:
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which are not read.
            return load_workbook(path, read_only=True, data_only=values)
    except (BadZipFile, KeyError, ValueError, TypeError, ParseError):
        raise _unreadable(path) from None


def _unreadable(path: Path) -> UserError:
    return UserError(f"{path} is damaged, has a password or is not a workbook. Save it again as .xlsx or as CSV.")


def _rows(path: Path, sheet: Any, even: bool) -> Iterator[list[str]]:
    """Every row as text, without the empty cells at its end. With `even`, line ends are \\n."""
    sheet.reset_dimensions()  # Some programs state too small a size, and rows would be dropped.
    try:
        for cells in sheet.iter_rows():
            row = [_shown(cell).replace("\r\n", "\n") if even else _shown(cell) for cell in cells]
            has_words = any(map(str.strip, row))  # If not, a text of spaces is all that shows a record.
            while row and not (row[-1].strip() if has_words else row[-1]):
                row.pop()
            yield row
    except (BadZipFile, ValueError, ParseError):
        raise _unreadable(path) from None


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        # A workbook stores control characters, such as a carriage return, as _x000D_.
        return re.sub(r"_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
    text = as_text(value)
    # The number 7 with the format 000 is the id 007.
    return text.zfill(len(cell.number_format)) if text.isdigit() and not cell.number_format.strip("0") else text


def _find_header(path: Path, tops: dict[str, list[list[str]]], wanted: Wanted) -> tuple[str, int, list[str]]:
    """The sheet, the count of rows above its data, and its column names."""
    if not tops:
        raise UserError(f"{path} is empty. Export it again.")
    rows = {title: wanted.header_row(top) for title, top in tops.items()}
    # Optional columns do not settle it: the sheet with labels is not the likelier one to predict.
    fits = {title: wanted.fit(tops[title][row]) for title, row in rows.items()}
    found = {title: fit.required if wanted.required else fit.optional for title, fit in fits.items()}
    best = [title for title in tops if found[title] == max(found.values())]
    title, header = best[0], tops[best[0]][rows[best[0]]]
    if len(best) > 1 and (wanted.is_header(header) or wanted.names):
        raise UserError(
            f'{path}: the sheets "{best[0]}" and "{best[1]}" could both be meant. Name one, as in "{path}#{best[0]}".'
        )
    if wanted.names and not wanted.is_header(header):
        return title, 0, wanted.given_names(str(path), [max(tops[title], key=len)])
    return title, rows[title] + 1, header
