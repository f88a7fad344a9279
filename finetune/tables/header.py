"""Finding the configured columns among a table's own. Their names also pick out the header row."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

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

    @property
    def columns(self) -> list[str]:
        return [*self.required, *self.optional]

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

    def fit(self, row: Sequence[str]) -> tuple[int, int, int]:
        """How much a row looks like the header: its required names, its optional names, its cells with words."""
        cells = {plain_name(cell[:200]) for cell in row}
        return (
            sum(plain_name(name) in cells for name in self.required),
            sum(plain_name(name) in cells for name in self.optional),
            sum(any(map(str.isalpha, cell)) for cell in cells),
        )

    def header_row(self, rows: Sequence[Sequence[str]]) -> int:
        """The likeliest header among a table's first rows. With no name to go by, the first of the widest."""
        fits = [self.fit(row) for row in rows]
        if any(max(fits)[:2]):
            return fits.index(max(fits))
        widths = [len(row) if any(row) else 0 for row in rows]
        return widths.index(max(widths))

    def is_header(self, row: Sequence[str]) -> bool:
        required, optional, _ = self.fit(row)
        return required == len(self.required) and required + optional > 0

    def given_names(self, table: str, row: Sequence[str]) -> list[str]:
        """data.columns, for a file with this first row. A file to predict may lack the targets."""
        names = list(self.names or ())
        targets = {plain_name(target) for target in self.targets}
        unlabelled = [name for name in names if plain_name(name) not in targets]
        if len(row) == len(unlabelled) and not set(self.targets) & set(self.required):
            return unlabelled
        if len(row) < len(names) or "".join(row[len(names) :]).strip():
            raise UserError(
                f"{table}: data.columns has {len(names)} names, but the first row has {len(row)} cells. "
                "Name every column, in order."
            )
        return names
