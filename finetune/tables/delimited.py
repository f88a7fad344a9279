"""CSV and TSV, read a piece at a time."""

import csv
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from finetune.errors import UserError
from finetune.tables.cells import MOST_CHARACTERS, TOO_LONG, Piece, pieces_of_records, quoted
from finetune.tables.header import HEADER_ROWS, Wanted
from finetune.tables.textfile import ENCODING_ADVICE, TableFile

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class Layout:
    separator: str
    # The lines, and the spreadsheet rows, that come before the data.
    lines: int
    rows: int
    header: list[str]
    spaced: bool


def read_delimited(file: TableFile, wanted: Wanted, size: int) -> Iterator[Piece]:
    # The limit is the process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    layout = find_layout(file, wanted)
    has_names = any(wanted.fit(layout.header).names)
    advice = "" if has_names else "If the file has no header, name its columns in data.columns (in predict, columns)."
    if "\0" in "".join(layout.header):
        raise UserError(f"{file} is not {wanted.encoding} text. {ENCODING_ADVICE}")
    places = wanted.locate(str(file), layout.header, advice)
    for piece in pieces_of_records(str(file), layout.header, places, _Body(file, wanted, layout, places).rows(), size):
        yield replace(piece, separator=layout.separator)


def find_layout(file: TableFile, wanted: Wanted) -> Layout:
    """The separator and the row that show the most of the wanted names."""
    lines = list(islice(file.lines(wanted.encoding, even=True), HEADER_ROWS))
    if not any(map(str.strip, lines)):
        raise UserError(f"{file} is empty. Export it again.")
    separators = list(SEPARATORS) if file.kind == ".csv" else sorted(SEPARATORS, key=lambda each: each != "\t")
    layouts = [layout for each in separators if (layout := _layout(lines, each, wanted))]
    if not layouts:
        raise UserError(f"{file}: the first row is {TOO_LONG}")
    best = max(layouts, key=lambda layout: (wanted.fit(layout.header).names, _evenness(lines, layout)))
    if wanted.names and not wanted.is_header(best.header):
        best = _headerless_layout(str(file), lines, separators, wanted)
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


def _headerless_layout(table: str, lines: list[str], separators: list[str], wanted: Wanted) -> Layout:
    """The separator under which the most rows have as many cells as data.columns allows."""
    names = list(wanted.names or ())
    allowed = {*range(wanted.fewest_cells(names), len(names) + 1), len(wanted.unlabelled)} - {1}

    def fit(reading: tuple[str, list[list[str]]]) -> tuple[bool, int, bool, int]:
        widths = [len(row) for row in reading[1]]
        if widths[0] not in allowed:
            return False, widths[0] == 1 == len(wanted.unlabelled), False, widths[0]
        return True, sum(width in allowed for width in widths), widths[0] == len(names), 0

    readings = [(each, list(csv.reader(lines, delimiter=each))) for each in separators]
    readings.insert(separators.index("\t") + 1, ("\t", [line.rstrip("\n").split("\t") for line in lines]))
    filled = [(each, [row for row in rows if any(map(str.strip, row))] or [[""]]) for each, rows in readings]
    separator, rows = max(filled, key=fit)
    return Layout(separator, 0, 0, wanted.given_names(table, rows), spaced=False)


class _Body:
    """The rows under the header."""

    def __init__(self, file: TableFile, wanted: Wanted, layout: Layout, places: dict[str, int]) -> None:
        self.file, self.wanted, self.layout = file, wanted, layout
        self.width = len(layout.header)
        self.named = max((place + 1 for place, name in enumerate(layout.header) if name.strip()), default=0)
        self.fewest = wanted.fewest_cells(layout.header) if wanted.names else self.named
        self.required = [places[name] for name in wanted.required] or list(places.values())

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each record, after its number in a spreadsheet."""
        number, width = self.layout.rows, self.width
        try:
            for number, row in enumerate(self._reading(), self.layout.rows + 1):
                if not any(map(str.strip, row)) and not self._is_record(row):
                    continue
                if len(row) != width:
                    if not self._fits(row):
                        raise self._misfit(number, row)
                    row += [""] * (width - len(row))
                yield number, row
        except csv.Error as error:
            place = f"{self.file}, row {number + 1}"
            if "field limit" in str(error):
                raise UserError(f"{place}: a quote is never closed, or a cell is {TOO_LONG}") from None
            fix = 'Put quotes around the whole cell and double those inside it ("").'
            if self.layout.separator == "\t":
                fix += " If the file uses no quoting, set data.quoting=off (in predict, quoting)."
            raise UserError(f'{place}: a cell opens with a quote (") that does not close at its end. {fix}') from None

    def _reading(self) -> Iterator[list[str]]:
        """Commas and semicolons are in any text, so only files that need neither may do without quoting."""
        quoting = self.wanted.quoting if self.layout.separator in ("\t", NO_SEPARATOR) else "on"
        if quoting == "auto" and self.layout.separator == NO_SEPARATOR:
            return self._one_column()
        return self._split(quotes=self._is_quoted() if quoting == "auto" else quoting == "on")

    def _lines(self) -> Iterator[str]:
        lines = self.file.lines(self.wanted.encoding, even=self.wanted.even_line_ends)
        return islice(lines, self.layout.lines, None)

    def _split(self, *, quotes: bool) -> Iterator[list[str]]:
        return csv.reader(
            self._lines(),
            delimiter=self.layout.separator,
            quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
            skipinitialspace=self.layout.spaced,
            strict=True,
        )

    def _is_quoted(self) -> bool:
        """Read the file both ways, and take the way that gives a table. Where both do, their rows must be the same."""
        if not any('"' in line for line in self._lines()):
            return True
        with suppress(csv.Error):
            if all(map(self._fits, self._split(quotes=False))):
                return self._fits_quoted()
        return True

    def _fits_quoted(self) -> bool:
        merged = None
        try:
            for number, row in enumerate(self._split(quotes=True), self.layout.rows + 1):
                if not self._fits(row):
                    return False
                if merged is None and any("\n" in cell or "\r" in cell for cell in row):
                    merged = number
        except csv.Error:
            return False
        if merged is not None:
            raise self._two_readings(merged)
        return True

    def _one_column(self) -> Iterator[list[str]]:
        """Any line is a valid row here, so each is judged alone: quotes that wrap a whole cell are taken off."""
        lines, number = self._lines(), self.layout.rows
        ahead: deque[str] = deque()  # Read in search of a closing quote that never came, and so read again.

        def next_line() -> str:
            return ahead.popleft() if ahead else next(lines, "")

        def following(taken: list[str]) -> Iterator[str]:
            yield taken[0]
            while line := next_line():
                taken.append(line)
                yield line

        while line := next_line():
            number += 1
            row = [text] if (text := line.rstrip("\r\n")) else []
            if line.startswith('"'):
                taken = [line]
                try:
                    row = next(csv.reader(following(taken), delimiter=NO_SEPARATOR, strict=True))
                except csv.Error as error:
                    if "field limit" in str(error):
                        raise
                    ahead.extendleft(reversed(taken[1:]))
                else:
                    if len(taken) > 1 and self.file.kind != ".csv":
                        raise self._two_readings(number)
            yield row

    def _fits(self, row: list[str]) -> bool:
        """Whether a row is long enough, with only blank cells past the last column, or else is all blank."""
        surplus = row[self.width :] if len(row) >= self.fewest else row
        return not "".join(surplus).strip()

    def _is_record(self, blank: list[str]) -> bool:
        """As against an empty line or a spreadsheet's empty row: "" in a file of one column, or a text of spaces."""
        if self.width == 1:
            return bool(blank)
        return len(blank) >= self.fewest and all(place < len(blank) and blank[place] for place in self.required)

    def _misfit(self, number: int, row: list[str]) -> UserError:
        return UserError(
            f"{self.file}, row {number}: the row that starts {quoted(self.layout.separator.join(row))} has {len(row)} "
            f"cell{'s' * (len(row) > 1)}, but the table has {self.named} columns. Put quotes around a text that "
            "holds the separator or a line break, and delete any notes around the table."
        )

    def _two_readings(self, number: int) -> UserError:
        return UserError(
            f'{self.file}, row {number}: a cell opens with a quote (") that closes on a later line, so the file can be '
            "read in two ways. Set data.quoting=off if each line is a row, or data.quoting=on if quoted texts run over "
            "several lines (in predict, the setting is quoting)."
        )
