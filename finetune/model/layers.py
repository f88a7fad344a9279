"""Layer numbers as users give them. This needs no torch."""

from typing import Literal

from finetune.errors import UserError


def resolve_layers(asked: list[int] | Literal["all"], depth: int, key: str) -> list[int]:
    """The layers that the setting `key` names, from 0 (the embeddings' output) to `depth`."""
    if asked == "all":
        return list(range(depth + 1))
    if not asked or any(not -depth - 1 <= layer <= depth for layer in asked):
        raise UserError(
            f"{key} is {asked}, and this backbone has {depth} layers. "
            f"List layers from 0 (the embeddings) to {depth}, or from -1 (the top) to {-depth - 1}."
        )
    layers = [layer % (depth + 1) for layer in asked]
    if len(set(layers)) < len(layers):
        raise UserError(f"{key} is {asked}, which names a layer twice. List each once.")
    return layers
