"""Each family's own classification head, as transformers builds it and names its weights."""

from typing import Any, NamedTuple

from finetune.errors import UserError


class StockHead(NamedTuple):
    """A pooled token, `dense`, `activation`, `norm`, and then `output`. The names are those of stock modules."""

    output: str
    dense: str | None = None
    activation: str = "tanh"
    norm: str | None = None
    pools: str = "first"
    dense_bias: bool = True
    output_bias: bool = True


_ROBERTA = StockHead("classifier.out_proj", "classifier.dense")
_FIXED = {
    "bert": StockHead("classifier", "bert.pooler.dense"),
    "albert": StockHead("classifier", "albert.pooler"),
    "distilbert": StockHead("classifier", "pre_classifier", "relu"),
    "electra": _ROBERTA._replace(activation="gelu"),
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert", "mpnet"], _ROBERTA),
    **dict.fromkeys(
        ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2"],
        StockHead("score", pools="last", output_bias=False),
    ),
}


def stock_head(config: Any) -> StockHead:
    """`config` is the backbone's."""
    if config.model_type in ("deberta", "deberta-v2"):
        return StockHead("classifier", "pooler.dense", config.pooler_hidden_act)
    if config.model_type == "modernbert":
        pools = "mean" if config.classifier_pooling == "mean" else "first"
        return StockHead(
            "classifier", "head.dense", config.classifier_activation, "head.norm", pools, config.classifier_bias
        )
    if config.model_type not in _FIXED:
        raise UserError(
            f"pooling=stock does not know the head of {config.model_type} models. Choose another pooling, which "
            "exports with a short modelling file."
        )
    return _FIXED[config.model_type]
