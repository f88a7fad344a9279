"""The memory that a backbone's weights take once loaded, from its shapes alone."""

import torch

from finetune.model.adapters import adaptable_linears
from finetune.model.backbones.load import WeightTypes
from finetune.model.backbones.source import BackboneSource

# nf4 has a float32 scale for each 64 weights.
_QUANTISED_BYTES = {"qlora": 0.5 + 4 / 64, "fp8": 1.0}


def weight_bytes(source: BackboneSource, dtype: torch.dtype, adapter: str, frozen: bool) -> float:
    """Under the kind of `adapter`, computing in `dtype`. It includes room to restore a quantised weight."""
    types, quantised = WeightTypes(source, dtype, frozen, adapter), _QUANTISED_BYTES.get(adapter, 0.0)
    linears = adaptable_linears(source) if quantised else set()
    sizes = {
        weight: quantised if module in linears and weight.dim() > 1 else types.of(module).itemsize
        for module in source.skeleton.modules()
        for weight in module.parameters(recurse=False)
    }
    restored = max((each.weight.numel() for each in linears), default=0) * 2 * dtype.itemsize
    return sum(weight.numel() * size for weight, size in sizes.items()) + restored
