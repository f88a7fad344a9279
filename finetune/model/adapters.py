"""LoRA through peft, over a base of 16, 8 or 4 bits. The adapter's layers are put inside the backbone's own modules."""

import importlib.util
import logging
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from finetune.config.training import Adapter
from finetune.errors import UserError, suggest
from finetune.model.backbones.packed import Backbone
from finetune.model.backbones.source import BackboneSource
from finetune.runtime.device import Compute
from finetune.runtime.libraries import prepare_peft

WEIGHTS = "adapter_model.safetensors"


def four_bit_options(compute: Compute) -> dict[str, Any]:
    from transformers import BitsAndBytesConfig

    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError("adapter=qlora needs bitsandbytes. Install it with: pip install bitsandbytes")
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute.dtype)
    return {"quantization_config": nf4, "device_map": {"": compute.device}}


def adaptable_layers(model: Any, source: BackboneSource, frozen_layers: int = 0) -> list[nn.Module]:
    return Backbone(model, source).layers[frozen_layers:] or [getattr(model, "encoder", model)]


def adaptable_linears(source: BackboneSource, frozen_layers: int = 0) -> set[Any]:
    """The linear layers of the skeleton that an adapter may cover, which are those that are quantised."""
    layers = adaptable_layers(source.skeleton, source, frozen_layers)
    return {each for layer in layers for each in layer.modules() if isinstance(each, nn.Linear | Conv1D)}


def state_space_mixers(model: Any) -> list[nn.Module]:
    """Mamba's stand-in for attention, known by its parameters `A_log` and `D`. Other families have none."""
    return [each for each in model.modules() if hasattr(each, "A_log") and hasattr(each, "D")]


def hold_embeddings_in(model: Any, dtype: torch.dtype) -> None:
    """Keep a frozen word table in `dtype`. What it looks up is still float32, as the modules after it expect."""
    table = model.get_input_embeddings()
    if isinstance(table, nn.Embedding) and dtype != torch.float32:
        table.weight.data = table.weight.data.to(dtype)
        table.register_forward_hook(lambda module, inputs, output: output.float())


def target_modules(source: BackboneSource, names: list[str] | None, frozen_layers: int) -> list[str]:
    """Full names of the linear layers to adapt. It reads no weights, and refuses a name that matches nothing."""
    model, inside = source.skeleton, adaptable_linears(source, frozen_layers)
    # Mamba's mixer reads these weights without calling their layers, which would pass an adapter by.
    mixers = state_space_mixers(model)
    inside -= {getattr(mixer, name, None) for mixer in mixers for name in ("x_proj", "dt_proj", "out_proj")}
    found = [name for name, module in model.named_modules() if module in inside]
    for name in names or ():
        if not any(each.endswith(f".{name}") for each in found):
            known = dict.fromkeys(each.rpartition(".")[2] for each in found)
            raise UserError(f'adapter.modules: {source.name} has no linear layer "{name}". {suggest(name, known)}')
    return [each for each in found if names is None or each.endswith(tuple(f".{name}" for name in names))]


class Lora:
    """An adapter added to `model` in place. Only its tensors stay trainable."""

    def __init__(self, model: Any, source: BackboneSource, settings: Adapter, frozen_layers: int) -> None:
        prepare_peft()
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,  # type: ignore[arg-type]
            lora_dropout=settings.dropout,
            target_modules=target_modules(source, settings.modules, frozen_layers),
            fan_in_fan_out=any(isinstance(each, Conv1D) for each in model.modules()),
        )
        # peft imports bitsandbytes if it is there, which then warns about 4-bit kernels that plain LoRA never calls.
        four_bit = logging.getLogger("bitsandbytes.backends.cpu.ops")
        was_disabled, four_bit.disabled = four_bit.disabled, True
        try:
            self.peft: Any = get_peft_model(model, config)
        finally:
            four_bit.disabled = was_disabled

    def reset(self) -> None:
        for module in self.peft.modules():
            if hasattr(module, "reset_lora_parameters"):
                module.reset_lora_parameters("default", True)

    def save(self, folder: Path) -> None:
        from peft import get_peft_model_state_dict

        self.peft.peft_config["default"].save_pretrained(str(folder))
        tensors = get_peft_model_state_dict(self.peft, save_embedding_layers=False)
        save_file(
            {name: each.to("cpu", copy=True) for name, each in tensors.items()}, folder / WEIGHTS, {"format": "pt"}
        )

    def load(self, folder: Path) -> None:
        from peft import set_peft_model_state_dict

        result = set_peft_model_state_dict(self.peft, load_file(folder / WEIGHTS))
        if result.unexpected_keys or any("lora_" in key for key in result.missing_keys):
            raise UserError(f"The adapter in {folder} covers other layers. Use the same adapter settings as that run.")
