"""Tiny random backbones and made-up tables, so that tests need no download."""

import numpy as np
import pandas as pd

GOOD = ["clear", "strong", "vivid", "precise", "fluent", "careful"]
BAD = ["vague", "weak", "dull", "sloppy", "broken", "muddled"]
PLAIN = ["the", "a", "essay", "story", "idea", "writer", "shows", "makes", "and", "with", "of", "point", "word"]
RARE = ["zebra", "quartz"]  # In the vocabulary, but never in `table`.

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
_DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
_DEBERTA_V3 = _DEBERTA | {"position_buckets": 16, "norm_rel_ebd": "layer_norm", "share_att_key": True}
_DECODER = {"num_key_value_heads": 1, "head_dim": 16}

# name -> (model type, settings). Backbones with a position limit take 64 tokens.
ENCODERS = {
    "deberta-v1": ("deberta", _DEBERTA | {"max_position_embeddings": 32}),
    "deberta-v2": ("deberta-v2", _DEBERTA_V3 | {"max_position_embeddings": 32, "conv_kernel_size": 3}),
    "deberta-v3": ("deberta-v2", _DEBERTA_V3 | {"max_position_embeddings": 32}),
    "roberta": ("roberta", {"max_position_embeddings": 66, "type_vocab_size": 1}),
    "xlm-roberta": ("xlm-roberta", {"max_position_embeddings": 66, "type_vocab_size": 1}),
    "bert": ("bert", {}),
    "electra": ("electra", {"embedding_size": 16}),
    "distilbert": ("distilbert", {"hidden_dim": 48}),
    "modernbert": ("modernbert", {"local_attention": 8, "global_attn_every_n_layers": 2}),
}
DECODERS = {
    "llama": ("llama", _DECODER),
    "qwen2": ("qwen2", _DECODER),
    "qwen3": ("qwen3", _DECODER),
    "mistral": ("mistral", _DECODER | {"sliding_window": 8}),
    "gemma": ("gemma", _DECODER),
    "gemma2": ("gemma2", _DECODER | {"sliding_window": 8, "attn_logit_softcapping": 0.05}),
    "gemma3": ("gemma3_text", _DECODER | {"sliding_window": 8, "sliding_window_pattern": 2}),
}
PADDED = {"mpnet": ("mpnet", {"max_position_embeddings": 66}), "albert": ("albert", {"embedding_size": 16})}
FAMILIES = ENCODERS | DECODERS | PADDED

# Each of these has tests of its own, and is left out of those that run over every family.
_LINEAR_ATTENTION = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "full_attention_interval": 3}
_PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 128, "global_head_dim": 32}
UNUSUAL = {
    "t5": ("t5", {"d_kv": 16, "d_ff": 48, "num_decoder_layers": 1}),
    "opt": ("opt", {"word_embed_proj_dim": 16, "ffn_dim": 48, "do_layer_norm_before": False}),
    "gpt2": ("gpt2", {}),
    "mamba": ("mamba", {"state_size": 4}),
    "ministral3": ("ministral3", _DECODER),
    "gemma4": ("gemma4_text", _DECODER | _PER_LAYER | {"sliding_window": 8, "use_bidirectional_attention": "vision"}),
    "qwen3.5": (
        "qwen3_5_text",
        _DECODER | _LINEAR_ATTENTION | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    ),
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# name -> (model type, the text model's family, the vision model's settings)
MULTIMODAL = {
    "gemma3-vision": ("gemma3", "gemma3", {"image_size": 64, "patch_size": 4}),
    "gemma4-vision": ("gemma4", "gemma4", {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "qwen3.5-vision": ("qwen3_5", "qwen3.5", {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
    "mistral3-vision": ("mistral3", "mistral", {"head_dim": 8}),
    "ministral3-vision": ("mistral3", "ministral3", {"head_dim": 8}),
}


def tokenizer(family="bert"):
    """WordPiece over the made-up words. A decoder's adds no special tokens and has no separator."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *GOOD, *BAD, *PLAIN, *RARE, *".,!?|:[]", *letters]
    vocab = {word: index for index, word in enumerate(dict.fromkeys(words + [f"##{each}" for each in letters]))}
    core = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    core.normalizer = normalizers.Lowercase()
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if family in DECODERS:
        return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", eos_token="[SEP]")
    core.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    names = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    inputs = ["input_ids", *(["token_type_ids"] if family in ("bert", "electra") else []), "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=inputs, **names)


def _config(family, **changes):
    from transformers import AutoConfig

    model_type, settings = (FAMILIES | UNUSUAL)[family]
    common = {"vocab_size": len(tokenizer(family)), "max_position_embeddings": 64, "initializer_range": 0.1}
    ids = {"pad_token_id": 1, "bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
    return AutoConfig.for_model(model_type, **(SIZES | common | ids | settings | changes))


def save_backbone(folder, family="bert", **changes):
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText

    if family in MULTIMODAL:
        model_type, text, vision = MULTIMODAL[family]
        parts = {"text_config": _config(text, **changes).to_dict(), "vision_config": _VISION | vision}
        loader, config = AutoModelForImageTextToText, AutoConfig.for_model(model_type, **parts)
    else:
        loader, config = AutoModel, _config(family, **changes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        loader.from_config(config).save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    return str(folder)


def table(rows=40, seed=0, longest=40):
    """Texts whose `score` follows their share of good words, and whose `size` follows their length."""
    random = np.random.default_rng(seed)
    records = []
    for index in range(rows):
        quality, length = random.random(), int(random.integers(4, longest))
        kinds = random.choice(3, length, p=[0.7 * quality, 0.7 * (1 - quality), 0.3])
        endings = random.choice([" ", ". ", ".\n\n"], length, p=[0.8, 0.15, 0.05])
        words = [random.choice((GOOD, BAD, PLAIN)[kind]) + end for kind, end in zip(kinds, endings, strict=True)]
        score = 3 + 2 * float((kinds == 0).mean() - (kinds == 1).mean())
        records.append((f"{seed}-{index:03}", "".join(words).strip(), f"topic {index % 4}", score, 1000.0 * length))
    return pd.DataFrame(records, columns=["id", "text", "topic", "score", "size"])


def batcher(source, rows=9, length=60):
    """Uneven texts, with an empty one and a one-word one, encoded for a `BackboneSource`."""
    from finetune.config.data import Data
    from finetune.data.batch import Batcher
    from finetune.data.encode import encode

    texts = pd.DataFrame({"text": [*table(rows - 2, longest=length)["text"], "", "clear"]})
    return Batcher(encode(texts, Data(text=["text"]), source.tokenizer, length))


def predictions(run):
    """A run's OOF predictions, in standard deviations of each target."""
    return run.task.predictions(run.oof) / np.nanstd(run.task.labels(run.oof), axis=0, ddof=1)


TASKS = {
    "grades": {"task": "grades", "text": "text", "targets": "grade"},
    "classes": {"task": "classes", "text": "text", "targets": "level"},
    "comparisons": {"task": "comparisons", "text": ["text", "other"], "targets": "wins"},
    "preference": {
        "task": "classes",
        "text": ["text", "other"],
        "targets": ["wins", "loses", "ties"],
        "swap": ["text", "other"],
        "swap_targets": ["wins", "loses"],
    },
}
"""The settings of each task, on `labelled`."""


def labelled(rows=40, seed=0, longest=20):
    """`table` with a grade and a class for each text, and another text to compare it with."""
    first, second = table(rows, seed, longest), table(rows, seed + 100, longest)
    gap = first["score"] - second["score"]
    ties = (gap < 0) & (gap > -0.1)
    outcomes = {"wins": gap >= 0, "loses": (gap < 0) & ~ties, "ties": ties}
    level = np.array(["low", "mid", "high"])[np.searchsorted([2.6, 3.4], first["score"])]
    names = {"grade": first["score"].round().astype(int), "level": level, "other": second["text"]}
    return first.assign(**names, **{name: each.astype(int) for name, each in outcomes.items()})
