"""The named parts of a model's input: fixed text, columns, and replacements in the columns' text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import Formatter

from finetune.config.data import Cut, Data, evened
from finetune.errors import UserError, suggest

Replacement = tuple[re.Pattern[str], str]


@dataclass(frozen=True)
class Part:
    """`fixed[0]`, the first column, `fixed[1]`, and so on: there is one more fixed text than there are columns."""

    name: str
    fixed: tuple[str, ...]
    columns: tuple[str, ...]
    replacements: tuple[Replacement, ...]
    normalize: bool
    cut: Cut

    def pieces(self, cells: Sequence[str]) -> list[str]:
        """The fixed texts at even places, with one row's `cells` between them."""
        pieces = [self.fixed[0]]
        for cell, fixed in zip(cells, self.fixed[1:], strict=True):
            pieces += (cell, fixed)
        return pieces

    def versions(self, cell: str) -> list[str]:
        """A cell before any replacement, then after each."""
        versions = [normal_text(cell) if self.normalize else cell]
        for pattern, replacement in self.replacements:
            versions.append(pattern.sub(replacement, versions[-1]))
        return versions

    def render(self, cells: Sequence[str]) -> str:
        """The text that the tokenizer reads."""
        if self.fixed == ("", ""):
            return self.versions(cells[0])[-1]
        return "".join(self.pieces([self.versions(cell)[-1] for cell in cells]))


def normal_text(cell: str) -> str:
    """A column's text without the differences that people cannot see."""
    return evened(cell.strip())


def input_parts(data: Data) -> list[Part]:
    """The input's parts in order. Raises UserError for a bad template, cut order or replacement."""
    even = evened if data.normalize else str  # Settings must match the text that they meet.
    replacements = tuple(_replacement([even(each) for each in pair]) for pair in data.replace)
    if data.template:
        parts = [
            Part(name, *_parse(name, text, even), replacements, data.normalize, data.cut)
            for name, text in data.template.items()
        ]
    else:
        parts = [
            Part(column, ("", ""), (column,), replacements, data.normalize, data.cut) for column in data.text_columns
        ]
    if not any(part.columns for part in parts):
        raise UserError("The input has no text column. Set data.text, or put a {column} in data.template.")
    for name in data.cut_order:
        part_number(name, [part.name for part in parts], "data.cut_order")
    return parts


def part_number(name: str, parts: Sequence[str], key: str) -> int:
    if name not in parts:
        raise UserError(f'{key}: "{name}" is not a part of the template or a text column. {suggest(name, parts)}')
    return parts.index(name)


def _parse(name: str, template: str, even: Callable[[str], str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    fix = "Write a column as {name}, and a brace that is text as {{ or }}."
    try:
        fields = list(Formatter().parse(template))
    except ValueError as error:
        raise UserError(f"data.template.{name}: {error}. {fix}") from None
    fixed, columns = [""], []
    for text, column, form, conversion in fields:
        fixed[-1] += text
        if column == "" or form or conversion:
            raise UserError(f'data.template.{name}: a field is empty or holds ":" or "!". {fix}')
        if column is not None:
            columns.append(column)
            fixed.append("")
    return tuple(map(even, fixed)), tuple(columns)


def _replacement(pair: Sequence[str]) -> Replacement:
    if len(pair) != 2:
        raise UserError(f"data.replace: {list(pair)} is not a pair. Write each as [regular expression, replacement].")
    try:
        pattern = re.compile(pair[0])
        pattern.sub(pair[1], "")  # Checks the replacement's escapes and group references.
    except (re.error, IndexError) as error:
        raise UserError(
            f"data.replace: {list(pair)} is not a regular expression and its replacement: {error}. "
            "Put a backslash before a character that is meant literally."
        ) from None
    return pattern, pair[1]
