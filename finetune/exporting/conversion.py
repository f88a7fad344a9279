"""A run's model as a transformers model: its family's stock class where the head fits one, and otherwise ours."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from finetune.errors import UserError
from finetune.exporting import modeling_scorer
from finetune.exporting.modeling_scorer import ScorerConfig, ScorerForSequenceClassification
from finetune.exporting.original import BUNDLE, Original
from finetune.exporting.standalone_tokenizer import StandaloneTokenizer
from finetune.model import pooling, scaling
from finetune.model.head import FEATURE_VOLUME, FEATURE_WIDTH
from finetune.runs.files import read_json, write_json

_POOLINGS = {
    pooling.MeanPooling: "mean",
    pooling.MaxPooling: "max",
    pooling.ClsPooling: "first",
    pooling.LastPooling: "last",
    pooling.AttentionPooling: "attention",
    pooling.PerTargetPooling: "per_target",
}


def transformers_model(original: Original, tokens: StandaloneTokenizer) -> Any:
    head = original.regressor.head
    if isinstance(head.pooling, pooling.StockPooling):
        return _stock_model(original, tokens)
    if type(head.pooling) not in _POOLINGS:
        raise UserError(
            f"{original.run} has a pooling class of your own, which format=transformers cannot carry. Use "
            f"format=onnx, or {BUNDLE}."
        )
    return scorer_model(original, tokens)


def _stock_model(original: Original, tokens: StandaloneTokenizer) -> Any:
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    head: Any = original.regressor.head
    if (step := head.stock_step()) is None:
        raise UserError(
            f"A stock class cannot turn the outputs of {original.run} into scores: they pass through a sigmoid, and "
            f"its labels do not run from 0 to 1. Train with another loss, use format=onnx, or {BUNDLE}."
        )
    factor, offset, problem_type = step
    config, stock = _backbone_config(original), head.pooling.stock
    config.update(_labels(original) | {"problem_type": problem_type})
    if stock.pools == "last":
        config.pad_token_id = tokens.pad_id  # By which the stock class finds a text's last token.
    cls = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    state = {f"{cls.base_model_prefix}.{name}": each for name, each in _merged_weights(original).items()}
    state |= head.pooling.stock_state() | {f"{stock.output}.weight": (head.output.weight * factor[:, None]).float()}
    if stock.output_bias:
        state[f"{stock.output}.bias"] = ((head.output.bias + head.target_start) * factor + offset).float()
    return _assemble(cls, config, state)


def scorer_model(original: Original, tokens: StandaloneTokenizer, eager: bool = False) -> Any:
    """It pools with the run's own module, which is saved under the names that the modelling file has for it."""
    head, source = original.regressor.head, original.source
    backbone = _backbone_config(original)
    backbone.architectures = [type(source.skeleton).__name__]
    kind = _POOLINGS.get(type(head.pooling))
    scorer: Any = getattr(head.pooling, "scorer", None) if kind else None
    settings = {
        "pooling": kind,
        "scorer": scorer and [scorer[0].in_features, scorer[0].out_features, scorer[2].out_features],
        "layers": [-1 if layer == source.depth else layer for layer in head.layers],
        "normalize": head.layers != [source.depth],
        "mix": head.mix is not None,
        "part": tokens.pooled_part(),
        "width": source.width,
        "output_width": head.output.in_features,
        "features": original.features,
        "chooses": head.chooses,
        "feature_width": FEATURE_WIDTH,
        "feature_volume": FEATURE_VOLUME,
        "types": tokens.types,
        "stand_in": tokens.stand_in,
    }
    inner = backbone.to_dict() | ({"attn_implementation": "eager"} if eager else _attention(backbone))
    problem_type = "single_label_classification" if head.chooses else "regression"
    config = ScorerConfig(inner, settings, problem_type=problem_type, pad_token_id=tokens.pad_id, **_labels(original))
    state = {f"backbone.{name}": each for name, each in _merged_weights(original).items()}
    own = {"output.bias": torch.zeros(len(original.outputs))} | head.state_dict()
    state |= {f"head.{name}": each.float() if each.is_floating_point() else each for name, each in own.items()}
    model = _assemble(ScorerForSequenceClassification, config, state)
    model.head.pooling = head.pooling
    return model


def save_model(model: Any, folder: Path, half: bool) -> None:
    """With `half`, the backbone's weights are stored in float16, and still load as float32."""
    own_code = isinstance(model, ScorerForSequenceClassification)
    backbone = "backbone." if own_code else f"{model.base_model_prefix}."
    state = {
        name: each.half() if half and name.startswith(backbone) and each.is_floating_point() else each
        for name, each in model.state_dict().items()
    }
    model.save_pretrained(folder, state_dict=state)
    config = read_json(folder / "config.json") | _attention(model.config)
    if own_code:
        classes = {"AutoConfig": ScorerConfig, "AutoModelForSequenceClassification": ScorerForSequenceClassification}
        config["auto_map"] = {auto: f"modeling_scorer.{cls.__name__}" for auto, cls in classes.items()}
        for module in (modeling_scorer, scaling):
            file = Path(str(module.__file__))
            code = file.read_text(encoding="utf-8").replace(f"from {scaling.__name__} import", "from .scaling import")
            (folder / file.name).write_text(code, encoding="utf-8")
    write_json(folder / "config.json", config)


def _labels(original: Original) -> dict[str, Any]:
    names = dict(enumerate(original.outputs))
    labels = {"id2label": names, "label2id": {name: index for index, name in names.items()}}
    return labels | ({"thresholds": original.thresholds} if original.thresholds else {})


def _attention(config: Any) -> dict[str, str]:
    """The SDPA path of transformers drops a soft cap on the scores."""
    return {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}


def _backbone_config(original: Original) -> Any:
    config = deepcopy(original.source.config)
    for key in ("quantization_config", "auto_map"):
        vars(config).pop(key, None)
    config.name_or_path, config.dtype, config.use_cache = "", torch.float32, False
    return config


@torch.no_grad()
def _merged_weights(original: Original) -> dict[str, Tensor]:
    """The backbone's float32 weights under their stock names, with any adapter merged in.

    An adapted or quantised layer is read by what it does to the identity matrix, which holds for every way of storing
    one. The merged weights are not quantised again, since that would change the scores.
    """
    loaded, state = original.regressor.backbone.model, {}
    modules = dict(loaded.named_modules(remove_duplicate=False))
    for name, empty in original.source.skeleton.state_dict().items():
        place, _, kind = name.rpartition(".")
        module, plain = modules.get(place), original.source.skeleton.get_submodule(place)
        if module is None:  # A pooler that nothing reads.
            state[name] = torch.zeros(empty.shape)
        elif (type(module) is type(plain) and "forward" not in vars(module)) or empty.ndim != 2 or kind != "weight":
            state[name] = getattr(module, kind).detach()
        else:
            transposed = isinstance(plain, nn.Linear)  # GPT-2's layers hold theirs as [in, out].
            width = empty.shape[1 if transposed else 0]
            images = module(torch.cat([torch.eye(width), torch.zeros(1, width)])[None])[0].float()
            matrix = images[:-1] - images[-1]
            state[name] = matrix.T.contiguous() if transposed else matrix
    return state


def _assemble(cls: Any, config: Any, state: dict[str, Tensor]) -> Any:
    model = cls.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)
    return model.eval().requires_grad_(False)
