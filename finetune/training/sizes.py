"""The disk space of one stored model, from the backbone's config alone."""

from finetune.config.train import TrainConfig
from finetune.model.adapters import target_modules
from finetune.model.source import BackboneSource

_TOKENIZER_BYTES_A_WORD = 64


def model_bytes(config: TrainConfig, source: BackboneSource) -> int:
    model, adapter = source.skeleton, config.adapter
    values = sum(each.numel() for each in model.parameters())
    if adapter.kind != "none":
        names = target_modules(source, adapter.modules, config.model.freeze_layers)
        values = adapter.rank * sum(sum(model.get_submodule(name).weight.shape) for name in names)
    return 4 * values + _TOKENIZER_BYTES_A_WORD * source.config.vocab_size
