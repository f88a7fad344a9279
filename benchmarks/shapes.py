"""Backbones with published sizes and random weights, which run as fast as the real ones and need no download."""

from pathlib import Path
from typing import Any

WORDS = 11_000  # The distinct tokens in generated essays.


def _sizes(width: int, depth: int, heads: int, vocabulary: int, inner: int | None = None) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "intermediate_size": inner or 4 * width,
        "vocab_size": vocabulary,
    }


_DEBERTA = {
    "model_type": "deberta",
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
}
_DEBERTA_V3 = _DEBERTA | {
    "model_type": "deberta-v2",
    "position_buckets": 256,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
}
_ROBERTA = {"model_type": "roberta", "max_position_embeddings": 514, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_MODERNBERT = {"model_type": "modernbert", "local_attention": 128, "max_position_embeddings": 8192}
# The decoders are published in bf16, and are built in it.
_DECODER = {"dtype": "bfloat16", "max_position_embeddings": 8192}
_QWEN3 = _DECODER | {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128}
_SMOLLM2 = _DECODER | {"model_type": "llama", "num_key_value_heads": 3}

SHAPES: dict[str, dict[str, Any]] = {
    "deberta-v3-xsmall": _DEBERTA_V3 | _sizes(384, 12, 6, 128_100),
    "deberta-v3-base": _DEBERTA_V3 | _sizes(768, 12, 12, 128_100),
    "deberta-v3-large": _DEBERTA_V3 | _sizes(1024, 24, 16, 128_100),
    "deberta-v2-xlarge": _DEBERTA_V3 | _sizes(1536, 24, 24, 128_100) | {"conv_kernel_size": 3, "conv_act": "gelu"},
    "deberta-large": _DEBERTA | _sizes(1024, 24, 16, 50_265),
    "roberta-base": _ROBERTA | _sizes(768, 12, 12, 50_265),
    "roberta-large": _ROBERTA | _sizes(1024, 24, 16, 50_265),
    "minilm": {"model_type": "bert"} | _sizes(384, 6, 12, 30_522),
    "modernbert-large": _MODERNBERT | _sizes(1024, 28, 16, 50_368, 2624),
    "smollm2-135m": _SMOLLM2 | _sizes(576, 30, 9, 49_152, 1536),
    "qwen3-0.6b": _QWEN3 | _sizes(1024, 28, 16, 151_936, 3072),
    "qwen3-8b": _QWEN3 | _sizes(4096, 36, 32, 151_936, 12_288),
    "toy-deberta": _DEBERTA_V3 | _sizes(64, 3, 1, 300) | {"position_buckets": 16, "max_position_embeddings": 32},
    "toy-roberta": _ROBERTA | _sizes(64, 3, 1, 300),
    "toy-modernbert": _MODERNBERT | _sizes(64, 3, 1, 300) | {"local_attention": 16},
    "toy-qwen3": _QWEN3 | _sizes(64, 3, 2, 300) | {"num_key_value_heads": 1, "head_dim": 32},
}


def save_shape(folder: Path, shape: str, tokenizer: str | None, weights: bool = True) -> None:
    """Write the shape as a backbone folder, with the named tokenizer or a made-up one."""
    import torch
    from transformers import AutoConfig, AutoModel

    from finetune.errors import UserError
    from finetune.model.backbones.source import BackboneSource, quiet_transformers

    config = AutoConfig.for_model(**SHAPES[shape])
    if not tokenizer:  # The made-up tokenizer numbers its own special tokens.
        config.update({key: None for key in config.to_dict() if key.endswith("_token_id") and key != "pad_token_id"})
        config.pad_token_id = int(config.pad_token_id == 1)
    config.save_pretrained(folder)
    words = BackboneSource(folder, tokenizer).tokenizer if tokenizer else _made_up_tokenizer(config)
    if len(words) > config.vocab_size:
        raise UserError(
            f'--tokenizer "{tokenizer}" has {len(words):,} tokens, and {shape} only {config.vocab_size:,}. '
            "Name that backbone's own tokenizer."
        )
    words.save_pretrained(folder)
    if not weights:
        return
    torch.manual_seed(0)
    # Drawing 8 billion random numbers would take a CPU minutes.
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModel.from_config(config)
    with quiet_transformers():
        model.save_pretrained(folder, max_shard_size="4GB")  # A shard passes through the host's memory whole.


def _made_up_tokenizer(config: Any) -> Any:
    """One token for each of the words "wa", "wb", ... and for the full stop."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    names = {"cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    tokens = [*names.values(), "."]
    tokens.insert(config.pad_token_id, "[PAD]")
    letters = str.maketrans("0123456789", "abcdefghij")
    tokens += [f"w{number}".translate(letters) for number in range(min(WORDS, config.vocab_size - len(tokens)))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.BertProcessing(("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"]))
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=inputs, pad_token="[PAD]", **names)
