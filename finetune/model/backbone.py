"""Loading a backbone: packed where its family is known to be right that way, and padded otherwise."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from finetune.console import say
from finetune.errors import UserError
from finetune.model.attention.sequences import Sequences
from finetune.model.deberta import Deberta
from finetune.model.device import Compute
from finetune.model.packed import Backbone, Bert, DistilBert, PackedBackbone, Rotary
from finetune.model.padded import PaddedBackbone
from finetune.model.source import BackboneSource

FAMILIES: dict[str, type[PackedBackbone]] = {
    **dict.fromkeys(["deberta", "deberta-v2"], Deberta),
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "electra"], Bert),
    "distilbert": DistilBert,
    **dict.fromkeys(["modernbert", "llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text"], Rotary),
}


def load_backbone(
    source: BackboneSource,
    dropout: float = 0.0,
    four_bit: bool = False,
    compute: Compute | None = None,
    frozen: bool = False,
) -> Backbone:
    """On `compute`'s device (by default the CPU), in evaluation mode.

    Weights are float32. With `frozen`, linear layers are held in the compute precision, to which autocast would
    round them in every pass.
    """
    compute = compute or Compute("fp32", device=torch.device("cpu"))
    config = source.config.__class__.from_dict(source.config.to_dict())
    for key, value in config.to_dict().items():
        # Every family has its own names for dropout. Dropping whole layers is another technique.
        if "drop" in key and isinstance(value, int | float) and not isinstance(value, bool):
            setattr(config, key, 0.0 if "layerdrop" in key or "path" in key else dropout)
    if getattr(config, "attention_type", None) == "block_sparse":
        # BigBird's pattern depends on the batch's longest text, and one short batch turns it off for good.
        config.attention_type = "original_full"
    half = frozen and compute.dtype != torch.float32
    options: dict[str, Any] = {"dtype": "auto" if half else torch.float32}
    if getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The SDPA path of transformers 5.17 silently drops the cap.
    if four_bit:
        from finetune.model.adapters import four_bit_options

        options |= four_bit_options(compute)
    model, report = source.read(AutoModel, "weights", config=config, output_loading_info=True, **options)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise UserError(f'The backbone "{source.name}" has no weights for {missing[0]}. Use a complete checkpoint.')

    model.config.use_cache = False
    backbone = _packed(model, source) or PaddedBackbone(model, source)
    for module in model.modules():
        dtype = compute.dtype if half and isinstance(module, nn.Linear) else torch.float32
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(compute.device, dtype)
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Otherwise one evaluation repacks the 4-bit weights, and training afterwards is wrong.
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
    backbone.to(compute.device).eval().requires_grad_(not (frozen or four_bit))
    if isinstance(backbone, PackedBackbone) and not _matches_stock(backbone, compute):
        say(f"{source.name} runs padded: its packed states did not match those of transformers.")
        backbone = PaddedBackbone(model, source).eval()
    if isinstance(backbone, PaddedBackbone):
        backbone.check_padding(compute)
    return backbone


def _packed(model: Any, source: BackboneSource) -> PackedBackbone | None:
    family = FAMILIES.get(source.config.model_type)
    if family is None or (family is Deberta and not Deberta.covers(source.config)):
        return None
    if getattr(source.config, "use_bidirectional_attention", False):
        return None
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    return family(model, source)


def _matches_stock(backbone: PackedBackbone, compute: Compute) -> bool:
    """Compare two packed texts with transformers' own forward pass. On a match the backbone stays taken over."""
    model, device, length = backbone.model, compute.device, 6
    ids = (torch.arange(2 * length, device=device) * 7 + 5) % model.config.vocab_size
    ids = ids + (ids == (getattr(model.config, "pad_token_id", None) or 0))
    positions = torch.arange(length, device=device).repeat(2)
    stock_attention = model.config._attn_implementation
    # Stock DeBERTa v1 cannot run under autocast, so half-precision layers get a cast on each side instead.
    half = [each for each in model.modules() if isinstance(each, nn.Linear) and each.weight.element_size() == 2]
    hooks = [each.register_forward_pre_hook(lambda m, inputs: inputs[0].to(m.weight.dtype)) for each in half]
    hooks += [each.register_forward_hook(lambda m, inputs, output: output.float()) for each in half]
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        expected = model(input_ids=ids.view(2, length)).last_hidden_state.flatten(0, 1)
        backbone.take_over()
        bounds = torch.tensor([0, length, 2 * length], dtype=torch.int32, device=device)
        hidden = backbone.embed(ids[None], positions[None], torch.zeros_like(ids)[None])[0]
        sequences = Sequences(bounds, (length, length), fused=False)
        (found,) = backbone.stack(hidden, positions, sequences, 0, [backbone.source.depth])
    for hook in hooks:
        hook.remove()
    rounded = half or (getattr(model, "is_quantized", False) and compute.dtype != torch.float32)
    matches = bool((found - expected).norm() <= (0.1 if rounded else 0.005) * expected.norm())
    if not matches:
        model.config._attn_implementation = stock_attention
    return matches
