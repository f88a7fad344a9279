"""Settings that only the backbone's config can refuse. Nothing here reads weights."""

from finetune.config.train import TrainConfig
from finetune.errors import UserError
from finetune.model.adapters import four_bit_options, target_modules
from finetune.model.device import Compute
from finetune.model.head import Head
from finetune.model.packed import Backbone
from finetune.model.source import BackboneSource


def check_model(config: TrainConfig, source: BackboneSource, head: Head, compute: Compute) -> None:
    model, depth = config.model, source.depth
    for key, count in (("reinit_layers", model.reinit_layers), ("freeze_layers", model.freeze_layers)):
        if count > depth:
            raise UserError(f"model.{key} is {count}, and {source.name} has {depth} layers. Set at most {depth}.")
    if model.reinit_layers and model.reinit_layers + model.freeze_layers > depth:
        raise UserError(
            f"model.reinit_layers={model.reinit_layers} reaches into the {model.freeze_layers} frozen layers of "
            f"{depth}, which would stay random. Lower one of the two."
        )
    if model.reinit_layers and max(head.layers) <= depth - model.reinit_layers:
        raise UserError("model.reinit_layers does nothing: pooling.layers reads only layers below those. Remove it.")
    if (model.reinit_layers or model.freeze_layers) and not Backbone(source.skeleton, source).layers:
        raise UserError(
            f"The layers of {source.name} are not separate, so model.reinit_layers and model.freeze_layers cannot "
            "act. Remove them."
        )
    if config.adapter.kind != "none":
        if model.freeze_layers == depth:
            raise UserError(f"model.freeze_layers={depth} leaves no layer for the adapter. Lower it.")
        if max(head.layers) <= model.freeze_layers:
            raise UserError("The adapter does nothing: pooling.layers reads only layers below it. List a higher one.")
        target_modules(source, config.adapter.modules, model.freeze_layers)
    if model.gradient_checkpointing and not source.skeleton.supports_gradient_checkpointing:
        raise UserError(f"{source.name} has no gradient checkpointing. Remove model.gradient_checkpointing.")
    if config.adapter.kind == "qlora":
        four_bit_options(compute)
    if source.is_decoder and type(head.pooling).__name__ == "ClsPooling" and not config.pooling.part:
        raise UserError(f"{source.name} is a decoder: its first token sees none of the text. Use pooling=last.")
