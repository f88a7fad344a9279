"""Finding the configured columns among a table's own. Their names also pick out the header row."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from finetune.config.data import Quoting
from finetune.errors import UserError, suggest

HEADER_ROWS = 100
"""How far down a file the header may be."""


class MissingColumn(UserError):
    def __init__(self, table: str, column: str, header: Iterable[str], advice: str = "") -> None:
        self.column, self.header = column, [name.strip()[:80] for name in header if name.strip()]
        hint = suggest(column, self.header)
        if "," in column and all(name.strip() in self.header for name in column.split(",")):
            hint = f"To name several, put them in brackets: [{column}]."
        super().__init__(f'{table} has no column "{column}". {hint} {advice}'.strip())


def plain_name(name: str) -> str:
    """A column's name without what people do not see as a difference: case, stray spaces, a byte-order mark."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split()).lstrip("'")


class HeaderFit(NamedTuple):
    """How much a row looks like the header: the wanted names that it has, and its cells with words."""

    required: int
    optional: int
    worded: int

    @property
    def names(self) -> tuple[int, int]:
        return self.required, self.optional


@dataclass(frozen=True)
class Wanted:
    """The columns to read, and the settings that say how."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    # Columns that a record may leave out, and a file with no header too.
    targets: Sequence[str] = ()
    # Names for a file with no header.
    names: Sequence[str] | None = None
    encoding: str = "utf-8"
    quoting: Quoting = "auto"
    # Columns that a record may leave out, since it must get a score all the same.
    inputs: Sequence[str] = ()
    # Whether a line end inside a cell is read as \n, as it was in run format 1.
    even_line_ends: bool = False

    @property
    def columns(self) -> list[str]:
        return [*self.required, *self.optional]

    @property
    def depth(self) -> int:
        """How far inside nested records a column may lie."""
        return max((name.count(".") for name in self.columns), default=0)

    @property
    def unlabelled(self) -> list[str]:
        """data.columns, in a file that lacks the targets."""
        if set(self.targets) & set(self.required):
            return list(self.names or ())
        targets = {plain_name(target) for target in self.targets}
        return [name for name in self.names or () if plain_name(name) not in targets]

    def locate(self, table: str, header: Sequence[str], advice: str = "") -> dict[str, int]:
        """Where each wanted column is. An exact name goes before one that differs in case or spaces."""
        found = {}
        for name in self.columns:
            places = [place for place, cell in enumerate(header) if cell == name] or [
                place
                for place, cell in enumerate(header)
                if cell not in self.columns and plain_name(cell) == plain_name(name)
            ]
            if len(places) > 1:
                raise UserError(
                    f'{table}: columns {places[0] + 1} and {places[1] + 1} are both named "{name}". Rename one.'
                )
            if places:
                found[name] = places[0]
            elif name in self.required:
                raise MissingColumn(table, name, header, advice)
        return found

    def fit(self, row: Sequence[str]) -> HeaderFit:
        cells = {plain_name(cell[:200]) for cell in row}
        return HeaderFit(
            required=sum(plain_name(name) in cells for name in self.required),
            optional=sum(plain_name(name) in cells for name in self.optional),
            worded=sum(any(map(str.isalpha, cell)) for cell in cells),
        )

    def header_row(self, rows: Sequence[Sequence[str]]) -> int:
        """The likeliest header among a table's first rows. With no name to go by, the first of the widest."""
        fits = [self.fit(row) for row in rows]
        if not any(most := max(fits).names):
            widths = [len(row) if any(row) else 0 for row in rows]
            return widths.index(max(widths))
        header, *others = (index for index, fit in enumerate(fits) if fit.names == most)
        if self.names and sum(most) == 1:  # Where there may be no header, one word further down is a text.
            return next(index for index, row in enumerate(rows) if any(map(str.strip, row)))
        for other in others:
            if fits[other] > fits[header] and self._heads(rows[header:other], rows[other], rows[other + 1 :]):
                header = other
        return header

    def _heads(self, above: Sequence[Sequence[str]], row: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
        """Whether `row` is the header although the first of the rows `above` has the same names.

        That must be a title or the top of a two-row header. Otherwise `row` is data that reads like a column's name.
        """
        names = {plain_name(name) for name in self.columns}
        first, own = ([plain_name(cell[:200]) in names for cell in each] for each in (above[0], row))
        titles = [not "".join(each[1:]).strip() for each in above]
        moved = any(ours != theirs for ours, theirs in zip(first, own, strict=False))
        widths = [len(each) for each in below if any(each)]
        is_table = 2 * sum(width > 1 for width in widths) > len(widths)
        return is_table and all(titles[1:]) and (titles[0] or moved)

    def is_header(self, row: Sequence[str]) -> bool:
        required, optional, _ = self.fit(row)
        return required == len(self.required) and required + optional > 0

    def fewest_cells(self, header: Sequence[str]) -> int:
        """How short a row may be where data.columns names the columns. It must reach every input and one target.

        Anything shorter is more likely a piece of a row, broken off at a line end.
        """
        all_optional = replace(self, required=(), optional=list({*self.columns, *self.targets}))
        places = all_optional.locate("data.columns", header)
        inputs = [place for name, place in places.items() if name not in self.targets]
        target = min((place for name, place in places.items() if name in self.targets), default=0)
        return min(len(header), max(1, target, *inputs) + 1)

    def given_names(self, table: str, rows: Sequence[Sequence[str]]) -> list[str]:
        """data.columns, for a file that starts with these rows. A file to predict may lack the targets."""
        names, width = list(self.names or ()), len(rows[0])
        fewest = self.fewest_cells(names)
        if width == len(self.unlabelled) and (width < fewest or max(map(len, rows)) == width):
            return self.unlabelled
        if width < fewest or "".join(rows[0][len(names) :]).strip():
            raise UserError(
                f"{table}: data.columns has {len(names)} names, but the first row has {width} cells. "
                "Name every column, in order."
            )
        return names
