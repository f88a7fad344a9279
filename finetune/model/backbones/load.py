"""Loading a backbone: packed where its family is known to be right that way, and padded otherwise."""

import gc
import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.console import say
from finetune.data.batch import PackedBatch
from finetune.errors import GpuFull, UserError
from finetune.model.adapters import adaptable_layers, four_bit_options, hold_embeddings_in
from finetune.model.attention.sequences import Sequences
from finetune.model.backbones.deberta import Deberta
from finetune.model.backbones.dropout import set_dropout
from finetune.model.backbones.packed import Backbone, Bert, DistilBert, Ministral, PackedBackbone, Rotary
from finetune.model.backbones.source import BackboneSource
from finetune.model.fp8 import hold_in_fp8
from finetune.runtime.device import Compute

FAMILIES: dict[str, type[PackedBackbone]] = {
    **dict.fromkeys(["deberta", "deberta-v2"], Deberta),
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "electra"], Bert),
    "distilbert": DistilBert,
    "ministral3": Ministral,
    **dict.fromkeys(["modernbert", "llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text"], Rotary),
}


def load_backbone(
    source: BackboneSource,
    dropout: float = 0.0,
    adapter: str = "none",
    compute: Compute | None = None,
    frozen: bool = False,
    attention_dropout: float | None = None,
) -> Backbone:
    """On `compute`'s device (by default the CPU), in evaluation mode.

    `adapter` is the kind that will be added, which decides how the weights are held. See `WeightTypes`.
    """
    compute = compute or Compute("fp32", device=torch.device("cpu"))
    frozen = frozen or adapter != "none"
    config = deepcopy(source.config)
    set_dropout(config, dropout, attention_dropout)
    config.use_cache = False
    if getattr(config, "attention_type", None) == "block_sparse":
        # BigBird's pattern depends on the batch's longest text, and one short batch turns it off for good.
        config.attention_type = "original_full"
    try:
        return _checked(_read(source, config, adapter, compute, frozen), source, compute, frozen)
    except torch.OutOfMemoryError:
        pass  # The weights that were read are freed only once the exception is gone.
    gc.collect()
    torch.cuda.empty_cache()
    raise GpuFull(
        f"The GPU ran out of memory while loading {source.name}. Close other programs that use it, or choose a larger "
        f"card{'' if adapter == 'qlora' else ', adapter=qlora'} or a smaller backbone. To see what fits a card of "
        "24 GB, add dry_run=true train.card_gb=24 to `finetune train`."
    )


class WeightTypes(NamedTuple):
    """The dtypes of weights that are not quantised.

    They are float32. But frozen linear layers are held in the compute precision, to which autocast would round them
    in every pass, and under an adapter so is any table with a row for each word.
    """

    source: BackboneSource
    compute_dtype: torch.dtype
    frozen: bool
    adapter: str

    def of(self, module: nn.Module) -> torch.dtype:
        vocabulary = getattr(self.source.config, "vocab_size", None)
        words = isinstance(module, nn.Embedding) and module.num_embeddings == vocabulary
        half = (self.frozen and isinstance(module, nn.Linear)) or (words and self.adapter != "none")
        return self.compute_dtype if half else torch.float32

    def while_reading(self) -> AbstractContextManager[Any]:
        """transformers builds a model with empty weights, then reads each in the dtype of the empty one."""

        def retype(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
            if parameter.is_meta and parameter.dtype == torch.float32 and self.of(module) != torch.float32:
                return nn.Parameter(parameter.to(self.of(module)))
            return None

        return nn.modules.module.register_module_parameter_registration_hook(retype)  # type: ignore[arg-type]


def _read(source: BackboneSource, config: Any, adapter: str, compute: Compute, frozen: bool) -> Any:
    """Each weight goes from the file to the device by itself, in the dtype that it keeps there."""
    types = WeightTypes(source, compute.dtype, frozen, adapter)
    # Weights to quantise are read as they are stored, and four bits are restored to that dtype in every pass.
    as_stored = adapter == "fp8" or ((adapter == "qlora" or source.quantized) and compute.dtype != torch.float32)
    options: dict[str, Any] = {"dtype": "auto" if as_stored else torch.float32}
    # An export predicts without accelerate, by way of the host's memory.
    if adapter != "fp8" and find_spec("accelerate"):
        options["device_map"] = {"": compute.device}
    if getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The SDPA path of transformers 5.17 silently drops the cap.
    if adapter == "qlora" and not source.quantized:
        options |= four_bit_options(compute)
    with nullcontext() if as_stored else types.while_reading():
        model, missing = source.read_model(config, **options)
    if missing := [key for key in missing if not key.startswith("pooler.")]:
        raise UserError(f'The backbone "{source.name}" has no weights for {missing[0]}. Use a complete checkpoint.')
    if adapter == "fp8":
        hold_in_fp8(adaptable_layers(model, source), compute.device)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.element_size() > 1:
                parameter.data = parameter.data.to(compute.device, types.of(module))
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Otherwise one evaluation repacks the 4-bit weights, and training afterwards is wrong.
            module.support_avx512bf16_for_cpu = False
    if adapter != "none":
        hold_embeddings_in(model, compute.dtype)
    return model


def _checked(model: Any, source: BackboneSource, compute: Compute, frozen: bool) -> Backbone:
    backbone = _packed(model, source) or PaddedBackbone(model, source)
    backbone.to(compute.device).eval().requires_grad_(not (frozen or source.quantized))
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
    if family is not Deberta and not model._supports_attention_backend:  # ModernBERT in transformers 5.0.
        return None
    if getattr(source.config, "use_bidirectional_attention", False):
        return None
    if family is Ministral and "cache_position" in inspect.signature(model.layers[0].forward).parameters:
        return None  # Early versions of transformers 5 scale its queries by this, and not by the positions.
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    return family(model, source)


def _matches_stock(backbone: PackedBackbone, compute: Compute) -> bool:
    """Compare two packed texts with transformers' own forward pass. On a match the backbone stays taken over."""
    model, device, length = backbone.model, compute.device, 6
    ids = (torch.arange(2 * length, device=device) * 7 + 5) % model.config.vocab_size
    pad_id = getattr(model.config, "pad_token_id", None) or 0
    ids = ids + (ids == pad_id)  # RoBERTa would give a padding token no position of its own.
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
        enable = getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})  # Later versions of transformers warn about the older name.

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
        return [self._at_width(each[:, : ids.shape[1]].flatten(0, 1)) for each in states]

    def _at_width(self, states: Tensor) -> Tensor:
        found, width = states.shape[1], self.source.width
        if found > width:
            raise UserError(
                f"{self.source.name} gives {found:,} numbers a token, more than its hidden_size of {width:,}. "
                "Choose another backbone."
            )
        return states if found == width else functional.pad(states, (0, width - found))
