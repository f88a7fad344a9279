"""The layers of a short prediction as one CUDA graph: for one text, launching kernels takes longer than running them.

As in `graphs.py`, a pass is padded with a filler sequence up to a bucket of tokens, and the buckets share their memory.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from finetune.console import say
from finetune.data.batch import PackedBatch
from finetune.fast.graphs import bucket_size, capturing, on_capture_stream
from finetune.fast.paths import rounding_of, run_sample, speed_up, try_path
from finetune.model.attention.sequences import Sequences
from finetune.model.backbones.packed import Backbone, PackedBackbone
from finetune.runtime.device import Compute

NAME = "CUDA graphs for short inputs"

# Up to this many tokens, buckets are 64 apart, so one filler sequence is enough.
LARGEST = 1024
MOST_SEQUENCES = 32

# A graph needs fused attention. This many tokens repay that for any backbone, and repay compiling for none.
_EXPECTED_TOKENS = 200_000


def replay_short_inputs(backbone: Backbone, compute: Compute, layers: Sequence[int]) -> bool:
    """Turn the graphs on, if they agree with the plain path. Only the first call for a backbone does anything."""
    if compute.fast == "off" or not compute.ampere_or_later or not isinstance(backbone, PackedBackbone):
        return False
    if NAME not in backbone.tried:
        speed_up(backbone, compute, _EXPECTED_TOKENS)
        backbone.tried[NAME] = backbone.fused and agrees(ReplayedStack(backbone, compute, layers))
    return backbone.tried[NAME]


def agrees(stack: "ReplayedStack") -> bool:
    """Put `stack` in its backbone if it gives the plain path's states, for several texts and then for fewer."""
    sample = partial(run_sample, stack.backbone, stack.compute, start=0, layers=stack.layers, longest=90)

    def samples() -> list[Tensor]:
        return [states for tokens in (300, 270, 20) for states in sample(tokens=tokens)]

    return try_path(NAME, stack.backbone, "call_stack", stack, samples, rounding_of(stack.backbone, stack.compute))


class ReplayedStack:
    """Stands in for `backbone.stack`. Weights may change in place between calls, but must not move."""

    def __init__(self, backbone: PackedBackbone, compute: Compute, layers: Sequence[int]) -> None:
        self.backbone, self.compute, self.layers = backbone, compute, list(layers)
        self.replays: dict[int, Callable[[], None] | None] = {}
        self.hidden, *self.outputs = (
            torch.zeros(LARGEST, backbone.source.width, device=compute.device) for _ in range(1 + len(layers))
        )
        self.positions = torch.zeros(LARGEST, dtype=torch.long, device=compute.device)
        # After the texts comes the filler, and then sequences of no tokens.
        self.bounds = torch.zeros(MOST_SEQUENCES + 2, dtype=torch.int32, device=compute.device)
        if compute.on_gpu:
            self._pool = torch.cuda.graph_pool_handle()

    def fits(self, batch: PackedBatch | Sequences) -> bool:
        return sum(batch.lengths) <= LARGEST and len(batch.lengths) <= MOST_SEQUENCES and not torch.is_grad_enabled()

    def __call__(
        self, hidden: Tensor, positions: Tensor, sequences: Sequences, start: int, layers: Sequence[int]
    ) -> list[Tensor]:
        tokens, count, bucket = len(hidden), len(sequences.lengths), bucket_size(len(hidden))
        if self.fits(sequences) and (start, list(layers)) == (0, self.layers):
            self.hidden[:tokens] = hidden
            self.hidden[tokens:bucket].zero_()
            self.positions[:tokens] = positions
            self.positions[tokens:bucket].zero_()
            self.bounds[: count + 1] = sequences.bounds
            self.bounds[count + 1 :].fill_(bucket)
            if replay := self._replay_of(bucket):
                replay()
                return [output[:tokens].clone() for output in self.outputs]
        return self.backbone.stack(hidden, positions, sequences, start, layers)

    def _replay_of(self, bucket: int) -> Callable[[], None] | None:
        if bucket not in self.replays:
            try:
                self.replays[bucket] = self.capture(partial(self._forward, bucket))
            except Exception as failure:
                if self.backbone.tried.get(NAME) is None:  # The self-check must see it.
                    raise
                self.replays[bucket] = None
                say(f"Not using a CUDA graph for {bucket} tokens: {type(failure).__name__}.", every_process=True)
        return self.replays[bucket]

    def _forward(self, bucket: int) -> None:
        # Attention takes the longest length as a number, which the graph fixes: no sequence outgrows its bucket.
        sequences = Sequences(self.bounds, [bucket], fused=True)
        with self.compute.autocast():
            hidden = self.hidden[:bucket].clone()
            states = self.backbone.stack(hidden, self.positions[:bucket], sequences, 0, self.layers)
        for output, each in zip(self.outputs, states, strict=True):
            output[:bucket] = each

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with on_capture_stream(self.compute.device):
            forward()  # Whatever compiles or loads on first use must do so outside a capture.
            torch.cuda.synchronize(self.compute.device)
            with capturing(graph, self._pool):
                forward()
        return graph.replay
