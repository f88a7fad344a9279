"""Each column has one role. This needs only the names, so it is checked before a table is opened."""

from collections.abc import Sequence

from finetune.config.data import Data
from finetune.errors import UserError

FOLD_IS_TAKEN = 'A run keeps its folds in a column "fold". Rename yours, or use it as cv.column only.'


def check_roles(data: Data, further: Sequence[str] = ()) -> None:
    """Refuse a column whose name or second role would give a wrong result. `further` are other columns read."""
    inputs = [*data.text_columns, *data.features]
    for key, names in {"text": data.text, "targets": data.targets, "features": data.features}.items():
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f'data.{key} names "{repeated[0]}" twice. List each column once.')
    if both := [name for name in data.targets if name in inputs]:
        raise UserError(f'"{both[0]}" is both a target and an input, so the model would see its label. Keep one.')
    if data.id in (*data.targets, *data.features, data.weight or ""):
        raise UserError(f'"{data.id}" is both the id and a number to learn from. Choose another data.id, or unset it.')
    if not data.id and data.id_column in (*inputs, *data.targets, *further):
        raise UserError('Without data.id, rows are numbered in a column "id". Rename your "id", or set data.id.')
    if "fold" in (data.id, data.weight, *inputs, *data.targets):
        raise UserError(FOLD_IS_TAKEN)
    for target in data.targets:
        if f"pred_{target}" in (data.id, *data.targets):
            raise UserError(f'oof.csv keeps the predictions of "{target}" in a column "pred_{target}". Rename yours.')
    if data.join is not None and not data.join_on:
        raise UserError("data.join needs data.join_on, the column that the two tables share.")
