"""Cross-validation inside cross-validation, on whole folds wherever there are enough of them."""

from collections.abc import Iterator

import numpy as np

from finetune.data.folds import unit_codes
from finetune.data.rows import hash_cells
from finetune.ensemble.members import Members
from finetune.runs.places import FINAL
from finetune.runs.run import FOREIGN

Blocks = tuple[int, ...]

FEWEST_PARTS, MOST_PARTS = 3, 5


class Splits:
    """Scored rows fall into blocks: a fold each or, with fewer than four folds, a piece of one."""

    def __init__(self, folds: np.ndarray, units: np.ndarray | None = None) -> None:
        """units: [rows], equal for rows that must stay together. By default, each row is its own."""
        self.folds = folds
        self.numbers = np.unique(folds[folds >= 0]).tolist()
        pieces = -(-FEWEST_PARTS // (len(self.numbers) - 1))
        units = np.arange(len(folds)) if units is None else units
        self.blocks = np.full(len(folds), -1)
        self.fold_of: list[int] = []
        for fold in self.numbers:
            dealt = np.unique(units[folds == fold], return_inverse=True)[1] % pieces
            self.blocks[folds == fold] = len(self.fold_of) + dealt
            self.fold_of += [fold] * (dealt.max() + 1)

    @classmethod
    def of(cls, members: Members) -> "Splits":
        run = members.reference
        if len(np.unique(members.folds[members.folds >= 0])) > FEWEST_PARTS:
            return cls(members.folds)
        if run.kind == FOREIGN:
            return cls(members.folds, hash_cells(members.ids.to_series()))
        group = run.config["cv"].get("group")
        has_units = group or run.data.text_columns
        return cls(
            members.folds, unit_codes(run.rows, run.data, group) if has_units else hash_cells(run.rows.iloc[:, 0])
        )

    def models(self) -> Iterator[tuple[str, Blocks]]:
        """Each model's name, and the blocks that it is fitted on."""
        for fold in self.numbers:
            yield f"fold-{fold}", tuple(block for block, owner in enumerate(self.fold_of) if owner != fold)
        yield FINAL, tuple(range(len(self.fold_of)))

    def inner(self, blocks: Blocks) -> list[tuple[Blocks, Blocks]]:
        """(fitted on, scored on) pairs within `blocks`. There are none within a single block."""
        count = min(len(blocks), MOST_PARTS)
        parts = [blocks[start::count] for start in range(count)] if count > 1 else []
        return [(tuple(block for block in blocks if block not in part), part) for part in parts]

    def rows(self, blocks: Blocks) -> np.ndarray:
        return np.flatnonzero(np.isin(self.blocks, blocks))
