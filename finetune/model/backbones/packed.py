"""Backbones that run on flat tokens, layer by layer, with transformers' own modules and weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from finetune.data.batch import PackedBatch
from finetune.model.attention import standard
from finetune.model.attention.sequences import Sequences
from finetune.model.attention.tree import Tree
from finetune.model.backbones.source import BackboneSource

# Outside a CUDA graph, Python takes about as long to launch a layer as an H100 takes for this many tokens x width.
_LAUNCH_COST = {"compiled": 2e6, "plain": 4e6}
# A tree's look-ups and launches cost about a fifth of a graph's pass. This is an estimate.
_MOST_NODES = 0.8


def shares_much(batch: PackedBatch) -> bool:
    """Whether reading its prefixes once saves enough tokens to do without a CUDA graph."""
    return batch.prefixes is not None and len(batch.prefixes.token_of) <= _MOST_NODES * len(batch.ids)


class Backbone(nn.Module):
    """Token states from a transformers model. Layer 0 is the embeddings' output, and `depth` the top layer's."""

    def __init__(self, model: Any, source: BackboneSource) -> None:
        super().__init__()
        self.model, self.source = model, source
        stacks = (each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) == source.depth)
        # Empty where layers share their weights, as ALBERT's do.
        self.layers: list[Any] = list(next(stacks, ()))

    def forward(self, batch: PackedBatch, layers: Sequence[int]) -> list[Tensor]:
        """`[tokens, width]` for each of `layers`."""
        raise NotImplementedError

    def level(self, name: str) -> int:
        """The lowest layer whose output a parameter of `model` outside the layer stack affects."""
        above = name.startswith(("norm.", "final_norm.", "ln_f.", "pooler.")) if self.layers else "embed" not in name
        return self.source.depth if above else 0

    def levels(self) -> dict[nn.Parameter, int]:
        """Each parameter's level: k for the k-th layer from 1, and 0 for the embeddings and what all layers read."""
        inside = {each: index + 1 for index, layer in enumerate(self.layers) for each in layer.parameters()}
        return {each: inside.get(each) or self.level(name) for name, each in self.model.named_parameters()}

    def enable_checkpointing(self) -> None:
        raise NotImplementedError


class Stored(NamedTuple):
    """The output of layer `layer` for a batch's tokens: `[tokens, width]`."""

    layer: int
    states: Tensor


class PackedBackbone(Backbone):
    """A family supplies `embed` and, if its layers read more than the states, `shared` and `apply_layer`.

    The fast paths replace `fused`, `call_layer` and `call_stack`. A stack of CUDA graphs also has `fits(batch)`.
    """

    def __init__(self, model: Any, source: BackboneSource) -> None:
        super().__init__(model, source)
        self.tried: dict[str, bool] = {}  # Each fast path is checked once.
        self.shares_with: dict[object, bool] = {}  # Shared prefixes are checked with each set of other paths.
        self.fused = False
        self.checkpointing = False
        self.has_dropout = True  # Without any, a checkpoint need not save the random state, which a CUDA graph forbids.
        self.stream = torch.float32  # The type of the states between layers. Lean layers lower it.
        self.call_layer: Callable[..., Tensor] = self.apply_layer
        self.call_stack: Callable[..., list[Tensor]] | None = None

    def take_over(self) -> None:
        """Route the model's attention here. Its own `forward` no longer works afterwards."""
        self.model.config._attn_implementation = standard.NAME

    def enable_checkpointing(self) -> None:
        self.checkpointing = True

    def why_not_fused(self, dtype: torch.dtype, device: torch.device) -> str | None:
        config = self.source.config
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if torch.__version__ < "2.11":  # Its varlen_attn takes no scale or window.
            return "it needs torch 2.11 or later"
        if getattr(config, "attn_logit_softcapping", None):
            return "this backbone soft-caps its attention scores"
        return f"its head size is {size}" if size % 8 or size > 256 else None

    def embed(self, ids: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        """`[1, tokens]` each, to `[1, tokens, width]`."""
        raise NotImplementedError

    def shared(self, hidden: Tensor, positions: Tensor) -> list[Any]:
        """What each layer reads besides the states, worked out once a pass."""
        return [()] * len(self.layers)

    @staticmethod
    def apply_layer(layer: Any, hidden: Tensor, shared: Any, sequences: Sequences) -> Tensor:
        """`[tokens, width]` in and out. This is the unit that is compiled."""
        return layer(hidden[None], sequences=sequences).squeeze(0)

    def after_layer(self, index: int, before: Tensor, after: Tensor, positions: Tensor) -> Tensor:
        return after

    def stack(
        self, hidden: Tensor, positions: Tensor, sequences: Sequences, start: int, layers: Sequence[int]
    ) -> list[Tensor]:
        """From the output of layer `start` to those of `layers`, `[tokens, width]` each. `positions`: `[tokens]`."""
        hidden = hidden.to(self.stream)  # Rotary angles take this type too.
        states = {start: hidden}
        shared = self.shared(hidden, positions)
        for index in range(start, max(layers)):
            inputs = (self.layers[index], hidden.to(self.stream), shared[index], sequences)
            if self.checkpointing and torch.is_grad_enabled():
                draws = self.training and self.has_dropout
                output = checkpoint(self.call_layer, *inputs, use_reentrant=False, preserve_rng_state=draws)
            else:
                output = self.call_layer(*inputs)
            hidden = self.after_layer(index, hidden, output, positions)
            if index + 1 in layers:
                states[index + 1] = hidden
        return [states[layer] for layer in layers]

    def stack_tree(
        self, hidden: Tensor, positions: Tensor, tree: Tree, start: int, layers: Sequence[int]
    ) -> list[Tensor]:
        """Like `stack`, from a tree's nodes to all of the batch's tokens."""
        states = self.stack(hidden, positions, tree, start, layers)
        return [each.float().index_select(0, tree.node_of) for each in states]

    def forward(self, batch: PackedBatch, layers: Sequence[int], stored: Stored | None = None) -> list[Tensor]:
        inputs, tree = [batch.ids, batch.positions, batch.types], None
        if batch.prefixes and not self._graph_is_quicker(batch):
            tree = Tree(batch.prefixes, batch.ids.device, self.fused)
            inputs = [each[tree.token_of] for each in inputs]
            stored = stored and Stored(stored.layer, stored.states[tree.token_of])
        start, hidden = stored or (0, self.embed(*(each[None] for each in inputs)).squeeze(0).float())
        if tree:
            return self.stack_tree(hidden, inputs[1], tree, start, layers)
        sequences = Sequences(batch.bounds, batch.lengths, self.fused)
        return (self.call_stack or self.stack)(hidden, batch.positions, sequences, start, layers)

    @property
    def launch_tokens(self) -> int:
        """Outside a CUDA graph, a pass of up to this many tokens spends longer on launches than on its tokens."""
        return int(_LAUNCH_COST["plain" if self.call_layer == self.apply_layer else "compiled"] / self.source.width)

    def _graph_is_quicker(self, batch: PackedBatch) -> bool:
        """A graph cannot share prefixes, which matters only to a large pass that shares much."""
        # A pass that was formed around its prefixes may be too large for the graphs, and for memory, without them.
        fits = getattr(self.call_stack, "fits", None)
        return bool(fits and fits(batch)) and (len(batch.ids) <= self.launch_tokens or not shares_much(batch))


class Bert(PackedBackbone):
    """BERT, RoBERTa, XLM-R and ELECTRA."""

    def embed(self, ids: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        if self.source.config.type_vocab_size < 2:
            types = torch.zeros_like(types)
        positions = positions + self.source.first_position
        hidden = self.model.embeddings(input_ids=ids, position_ids=positions, token_type_ids=types)
        return self.model.embeddings_project(hidden) if hasattr(self.model, "embeddings_project") else hidden


class DistilBert(PackedBackbone):
    def embed(self, ids: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        return self.model.embeddings(input_ids=ids, position_ids=positions)


class Rotary(PackedBackbone):
    """ModernBERT and the decoders: rotary positions, and a norm after the top layer."""

    def embed(self, ids: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        if hasattr(self.model, "embeddings"):  # ModernBERT.
            return self.model.embeddings(input_ids=ids)
        return self.model.embed_tokens(ids)

    def shared(self, hidden: Tensor, positions: Tensor) -> list[Any]:
        config, rotate = self.source.config, self.model.rotary_emb
        if config.model_type not in ("modernbert", "gemma3_text"):
            return [rotate(hidden, positions[None])] * len(self.layers)
        by_kind = {kind: rotate(hidden, positions[None], kind) for kind in set(config.layer_types)}
        return [by_kind[kind] for kind in config.layer_types]

    @staticmethod
    def apply_layer(layer: Any, hidden: Tensor, shared: Any, sequences: Sequences) -> Tensor:
        return layer(hidden[None], position_embeddings=shared, sequences=sequences).squeeze(0)

    def after_layer(self, index: int, before: Tensor, after: Tensor, positions: Tensor) -> Tensor:
        if index + 1 < len(self.layers):
            return after
        return self.model.final_norm(after) if hasattr(self.model, "final_norm") else self.model.norm(after)


class Ministral(Rotary):
    """Its layers also scale the queries by position."""

    def shared(self, hidden: Tensor, positions: Tensor) -> list[Any]:
        # Shaped like the angles, so that the compiler lets its length vary with theirs.
        return [(*self.model.rotary_emb(hidden, positions[None]), positions[None, :, None])] * len(self.layers)

    @staticmethod
    def apply_layer(layer: Any, hidden: Tensor, shared: Any, sequences: Sequences) -> Tensor:
        angles, positions = shared[:2], shared[2].squeeze(2)
        return layer(hidden[None], position_embeddings=angles, position_ids=positions, sequences=sequences).squeeze(0)
