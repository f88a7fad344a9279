"""The settings that decide results, in the form that a run's identity and a trial's name are made from.

The settings of run format 1 always count. Any later one counts only where it differs from its default, so adding a
setting changes no stored identity. Never add to the table below.
"""

from dataclasses import fields
from typing import Any

from finetune.config.parse import is_section, plain

_FORMAT_1 = {
    "Data": "id text targets features weight join_on template cut_order replace",
    "CrossValidation": "folds group seed column full_fits predict_with",
    "TrainConfig": "data cv model pooling loss adapter train infer pseudo metric seed",
    "Model": "backbone dropout reinit_layers freeze_layers freeze_embeddings",
    "Pooling": "_target_ layers mix part",
    "Loss": "_target_ weights arcface",
    "ArcFace": "share column classes scale margin smoothing",
    "Adapter": "kind rank alpha dropout modules",
    "Train": "epochs batch_size lr head_lr layer_decay weight_decay schedule power warmup clip_norm max_length "
    "precision evals_per_epoch keep patience ema awp",
    "Perturbation": "rate bound from_epoch",
    "Infer": "max_length",
    "Pseudo": "stage weight epochs",
    "RescoreConfig": "infer",
    "ProbeConfig": "data cv model embed head metric seed",
    "Backbones": "backbone",
    "Embed": "layers pooling spans max_length precision",
    "Span": "start end text within",
    "Head": "kind scaling feature_share penalty gamma exact_rows landmarks svr mlp",
    "SVR": "c epsilon",
    "MLP": "hidden dropout weight_decay lr epochs batch_size",
    "BlendConfig": "method negative per_target metric",
    "StackConfig": "method features data ridge lightgbm metric",
    "FeatureTables": "id join_on",
    "Features": "lengths overlap columns",
    "Ridge": "penalty",
    "LightGBM": "trees lr leaves leaf_rows",
}


def deciding_settings(config: Any) -> Any:
    """Nested values, like those of `to_dict`."""
    if isinstance(config, dict):
        return {name: deciding_settings(item) for name, item in config.items()}
    if not is_section(cls := type(config)):
        return plain(config)
    always, defaults = _FORMAT_1.get(cls.__name__, "").split(), cls()
    result: dict[str, Any] = {}
    for each in fields(config):
        value = deciding_settings(getattr(config, each.name))
        if each.metadata.get("other_keys"):
            result |= value
        elif each.metadata.get("identity", True) and (
            each.name in always or value != deciding_settings(getattr(defaults, each.name))
        ):
            result[each.name] = value
    return result
