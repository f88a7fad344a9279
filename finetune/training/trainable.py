"""Which of a regressor's parameters train, at what rate, and which start afresh."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import nn

from finetune.config.training import Model, Train
from finetune.model.backbones.packed import Backbone
from finetune.model.regressor import UsedRows


class ParameterGroup(NamedTuple):
    lr: float
    weight_decay: float
    parameters: list[nn.Parameter]


def lowest_trained_level(settings: Model) -> int:
    """In the numbering of `Backbone.levels`: 0 if the embeddings train, and otherwise the first layer that does."""
    # Level 0 includes DeBERTa's position table: every layer reads it, so lower layers would still change.
    return settings.freeze_layers + 1 if settings.freeze_layers or settings.freeze_embeddings else 0


def choose_trainable(backbone: Backbone, settings: Model, top: int, ids: np.ndarray) -> None:
    """Freeze what the settings ask and what lies above layer `top`. Of the word embeddings, only `ids` train."""
    lowest = lowest_trained_level(settings)
    for parameter, level in backbone.levels().items():
        if level < lowest or (level > top and backbone.layers):
            parameter.requires_grad_(False)
    table = backbone.model.get_input_embeddings()
    if isinstance(table, nn.Embedding) and table.weight.requires_grad:
        backbone.model.set_input_embeddings(UsedRows(table, ids))


def frozen_depth(backbone: Backbone) -> int | None:
    """The highest layer whose output never changes, or None if even the embeddings train."""
    lowest = min((level for each, level in backbone.levels().items() if each.requires_grad), default=None)
    if lowest is None:
        return backbone.source.depth
    return lowest - 1 if lowest else None


def reinitialise(backbone: Backbone, count: int) -> None:
    """Draw the top `count` layers again, in place."""
    for layer in backbone.layers[len(backbone.layers) - count :]:
        for each in (*layer.modules(), *layer.parameters()):
            each._is_hf_initialized = False  # transformers skips whatever it has loaded.
        layer.apply(backbone.model._init_weights)


def matrices(backbone: Backbone, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Those that decay and that an adversary moves: not biases, norms or word embeddings."""
    words = set(backbone.model.get_input_embeddings().parameters())
    return [each for each in parameters if each.dim() > 1 and each not in words]


def parameter_groups(backbone: Backbone, heads: list[nn.Module], settings: Train) -> list[ParameterGroup]:
    """`lr` at the top layer, times `layer_decay` for each level below, and `head_lr` for `heads`."""
    depth = backbone.source.depth
    rates = {each: settings.lr * settings.layer_decay ** (depth - level) for each, level in backbone.levels().items()}
    rates |= {each: settings.head_lr for head in heads for each in head.parameters()}
    decaying = set(matrices(backbone, rates))
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter, rate in rates.items():
        if parameter.requires_grad:
            groups.setdefault((rate, settings.weight_decay if parameter in decaying else 0.0), []).append(parameter)
    return [ParameterGroup(rate, decay, parameters) for (rate, decay), parameters in groups.items()]
