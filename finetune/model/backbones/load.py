"""Loading a backbone: packed where its family is known to be right that way, and padded otherwise."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

from finetune.console import say
from finetune.data.batch import PackedBatch
from finetune.errors import UserError
from finetune.model.attention.sequences import Sequences
from finetune.model.backbones.deberta import Deberta
from finetune.model.backbones.packed import Backbone, Bert, DistilBert, PackedBackbone, Rotary
from finetune.model.backbones.source import BackboneSource
from finetune.runtime.device import Compute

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
    attention_dropout: float | None = None,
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
            rate = attention_dropout if "att" in key and attention_dropout is not None else dropout
            setattr(config, key, 0.0 if "layerdrop" in key or "path" in key else rate)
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


class PaddedBackbone(Backbone):
    def __init__(self, model: Any, source: BackboneSource) -> None:
        super().__init__(model, source)
        takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self._has_types = takes_types and getattr(source.config, "type_vocab_size", 0) > 1
        self._pad_id = getattr(source.config, "pad_token_id", None) or 0
        self._one_at_a_time = False

    def check_padding(self, compute: Compute) -> None:
        """Run each text alone if padding would reach it, as it does through ConvBERT's convolutions."""
        length, top = 8, [self.source.depth]
        mask = (torch.arange(2 * length, device=compute.device) < length).long()[None]
        ids = torch.where(mask > 0, mask.cumsum(1) + 5, self._pad_id)
        with torch.no_grad(), compute.autocast():
            (padded,) = self._states(ids, mask, torch.zeros_like(ids), top)
            (alone,) = self._states(ids[:, :length], mask[:, :length], torch.zeros_like(ids[:, :length]), top)
        tolerance = 1e-4 if compute.dtype == torch.float32 else 0.03
        self._one_at_a_time = bool((padded[length - 1] - alone[-1]).norm() > tolerance * alone[-1].norm())

    def enable_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UserError(f"{self.source.name} has no gradient checkpointing. Lower train.max_length instead.")
        self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def forward(self, batch: PackedBatch, layers: Sequence[int]) -> list[Tensor]:
        if self._one_at_a_time:
            texts = zip(batch.ids[None].split(batch.lengths, 1), batch.types[None].split(batch.lengths, 1), strict=True)
            found = [self._states(ids, torch.ones_like(ids), types, layers) for ids, types in texts]
            return [torch.cat(each) for each in zip(*found, strict=True)]
        count, longest = len(batch.lengths), max(batch.lengths)
        sequence = torch.repeat_interleave(batch.bounds.diff().long(), output_size=len(batch.ids))
        slot = sequence * longest + batch.positions

        def pad(values: Tensor, filler: int) -> Tensor:
            return values.new_full((count * longest,), filler).index_copy(0, slot, values).view(count, longest)

        ids, mask = pad(batch.ids, self._pad_id), pad(torch.ones_like(batch.ids), 0)
        return [each.index_select(0, slot) for each in self._states(ids, mask, pad(batch.types, 0), layers)]

    def _states(self, ids: Tensor, mask: Tensor, types: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """`[texts, length]` each, to `[texts * length, width]` for each of `layers`."""
        output = self.model(
            input_ids=ids,
            attention_mask=mask,
            output_hidden_states=set(layers) != {self.source.depth},
            **({"token_type_ids": types} if self._has_types else {}),
        )
        states = (output.last_hidden_state if k == self.source.depth else output.hidden_states[k] for k in layers)
        return [each[:, : ids.shape[1]].flatten(0, 1) for each in states]
