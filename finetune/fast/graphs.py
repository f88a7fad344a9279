"""The layers of a training pass as CUDA graphs, so that a small batch does not wait for Python.

A pass is padded with filler sequences up to a bucket of tokens. Each bucket has a forward and a backward graph. All
share one memory pool and one set of input and output tensors, since a pass finishes before the next begins.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.data.batch import PackedBatch
from finetune.fast.lean import gradient_sources
from finetune.model.attention.sequences import Sequences
from finetune.model.backbones.packed import PackedBackbone
from finetune.runtime.device import Compute

# Whatever another thread put on the stream during a capture would become part of the graph.
_STREAM_IN_USE = Lock()


def bucket_size(tokens: int) -> int:
    """The next multiple of 64, or of a sixteenth of the octave where that is larger: 2% of padding on average."""
    step = max(64, 1 << max(0, tokens.bit_length() - 5))
    return -(-tokens // step) * step


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process: cuBLAS keeps a workspace of up to 32 MiB for each stream and thread, and never frees it."""
    return torch.cuda.Stream(device)


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """For a capture and its warm-up. It waits for the device before and after."""
    with _STREAM_IN_USE:
        torch.cuda.synchronize(device)
        with torch.cuda.stream(_capture_stream(device)):
            yield
        torch.cuda.synchronize(device)


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    # `torch.cuda.graph` would also empty the allocator's cache for every bucket. Other threads, such as NCCL's
    # watchdog, may go on calling CUDA.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        graph.capture_end()


class _Graphs(NamedTuple):
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph


class GraphedStack:
    """Stands in for `backbone.stack`. The backward graph adds to the parameters' `.grad`, which must not move."""

    def __init__(
        self,
        backbone: PackedBackbone,
        compute: Compute,
        start: int,
        layers: Sequence[int],
        tokens: int,
        sequences: int,
        longest: int,
    ) -> None:
        self.backbone, self.compute, self.start, self.layers = backbone, compute, start, list(layers)
        self.largest, self.most_sequences, self.longest = bucket_size(tokens), sequences, max(longest, 64)
        sources = gradient_sources(backbone)
        self.sources, self.parameters = [each for each, _ in sources], [each for _, each in sources]
        self.graphs: dict[int, _Graphs] = {}
        self.pool = torch.cuda.graph_pool_handle()

        def states() -> Tensor:
            return torch.zeros(self.largest, backbone.source.width, device=compute.device)

        # The backward pass needs no more of these, so the input's gradient and the outputs' overwrite them.
        self.hidden, self.outputs = states(), [states() for _ in layers]
        self.positions = torch.zeros(self.largest, dtype=torch.long, device=compute.device)
        # Filler sequences are 64 tokens long at most, so they cost little attention.
        fillers = max(1, self.largest // 1024) + 1
        self.steps = 64 * torch.arange(1, sequences + fillers + 1, dtype=torch.int32, device=compute.device)
        self.bounds = torch.zeros(sequences + fillers + 1, dtype=torch.int32, device=compute.device)
        # Makes autograd call the backward graph even when the input needs no gradient.
        self.anchor = torch.zeros((), device=compute.device, requires_grad=True)

    def fits(self, batch: PackedBatch | Sequences) -> bool:
        lengths = batch.lengths
        small = sum(lengths) <= self.largest and len(lengths) <= self.most_sequences and max(lengths) <= self.longest
        return small and torch.is_grad_enabled()

    def __call__(
        self, hidden: Tensor, positions: Tensor, sequences: Sequences, start: int, layers: Sequence[int]
    ) -> list[Tensor]:
        lengths = sequences.lengths
        if not (self.fits(sequences) and (start, list(layers)) == (self.start, self.layers)):
            return self.backbone.stack(hidden, positions, sequences, start, layers)
        tokens, bucket = len(hidden), bucket_size(len(hidden))
        # The largest goes first, so that every other bucket fits in the blocks that it leaves in the pool.
        for size in (self.largest, bucket):
            if size not in self.graphs:
                self.graphs[size] = self._capture(size)
        self.positions[:tokens] = positions
        self.positions[tokens:bucket].zero_()
        self.bounds[: len(lengths) + 1] = sequences.bounds
        rest = self.bounds[len(lengths) + 1 :]
        torch.clamp(self.steps[: len(rest)] + tokens, max=bucket, out=rest)
        return list(_Replay.apply(self, bucket, hidden, self.anchor))

    def _capture(self, bucket: int) -> _Graphs:
        first = not self.graphs
        # The warm-up below really runs, so the bounds must describe this many tokens.
        spans = torch.arange(len(self.bounds), device=self.bounds.device) * self.longest
        self.bounds.copy_(spans.clamp(max=bucket))
        graphs = _Graphs(torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph())
        with on_capture_stream(self.compute.device), torch.random.fork_rng([self.compute.device]):
            # Whatever compiles or loads on first use must do so outside a capture. One layer is enough for that.
            warm = [min(self.start + (2 if first else 1), max(self.layers))]
            self._backward(*self._forward(bucket, warm), bucket)
            if first:
                self._backward(*self._forward(min(bucket, 64), self.layers, eager_bounds=True), min(bucket, 64))
                torch.cuda.synchronize(self.compute.device)
                torch.cuda.empty_cache()
            with capturing(graphs.forward, self.pool):
                hidden, states = self._forward(bucket, self.layers)
                for output, each in zip(self.outputs, states, strict=True):
                    output[:bucket] = each.detach()
            with capturing(graphs.backward, self.pool):
                to_input, *to_parameters = self._backward(hidden, states, bucket)
                add_gradients(self.parameters, to_parameters)
                self.hidden[:bucket] = to_input
        return graphs

    def _forward(self, bucket: int, layers: Sequence[int], eager_bounds: bool = False) -> tuple[Tensor, list[Tensor]]:
        hidden = self.hidden[:bucket].clone().requires_grad_()
        bounds = self.bounds.clamp(max=bucket) if eager_bounds else self.bounds
        with self.compute.autocast():
            sequences = Sequences(bounds, [self.longest], fused=True)
            return hidden, self.backbone.stack(hidden.clone(), self.positions[:bucket], sequences, self.start, layers)

    def _backward(self, hidden: Tensor, states: list[Tensor], bucket: int) -> Sequence[Any]:
        with torch.autocast("cuda", enabled=False):
            upstream = [output[:bucket].to(each.dtype) for output, each in zip(self.outputs, states, strict=False)]
            return torch.autograd.grad(states, [hidden, *self.sources], upstream, allow_unused=True)


def add_gradients(parameters: Sequence[Any], gradients: Sequence[Any]) -> None:
    """Add each gradient that is not None to its parameter's `.grad`."""
    # One half-precision gradient in a list would make every addition a launch of its own.
    for dtype in dict.fromkeys(each.dtype for each in gradients if each is not None):
        used = [index for index, each in enumerate(gradients) if each is not None and each.dtype == dtype]
        torch._foreach_add_([parameters[index].grad for index in used], [gradients[index] for index in used])


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, stack: GraphedStack, bucket: int, hidden: Tensor, anchor: Tensor) -> tuple[Tensor, ...]:
        tokens = len(hidden)
        context.stack, context.bucket, context.tokens = stack, bucket, tokens
        stack.hidden[:tokens] = hidden
        stack.hidden[tokens:bucket].zero_()
        stack.graphs[bucket].forward.replay()
        return tuple(output[:tokens].clone() for output in stack.outputs)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        stack, bucket, tokens = context.stack, context.bucket, context.tokens
        for output, gradient in zip(stack.outputs, upstream, strict=True):
            output[:tokens] = gradient
            output[tokens:bucket].zero_()  # So the filler adds nothing to any parameter's gradient.
        stack.graphs[bucket].backward.replay()
        return None, None, stack.hidden[:tokens].clone() if context.needs_input_grad[2] else None, None
