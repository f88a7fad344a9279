"""Choosing a backbone's fast paths. Each proves itself against the plain one before it is used."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from finetune.console import say
from finetune.fast.graphs import GraphedStack
from finetune.model.attention.sequences import Sequences
from finetune.model.backbones.packed import Backbone, PackedBackbone
from finetune.runtime.device import Compute

# Compiling saves about an eighth of a step. Allowing 20 s for it, that is repaid after this many
# tokens x layers x width: 16 million tokens of a large model.
_REPAYS_COMPILING = 4e11
# Below this, prediction is over before a kernel has been built and checked.
_REPAYS_FUSING = 2e8

# Two right paths differ by their roundings, and a wrong one by about the size of the values.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


def speed_up(backbone: Backbone, compute: Compute, tokens: int, typical: int = 8192, start: int = 0) -> list[str]:
    """Turn on fused attention and compilation for a job of `tokens` tokens, in passes of about `typical`.

    A backbone in training mode is checked with its gradients, from layer `start`. Returns the paths in use.
    """
    if compute.fast == "off" or not compute.on_gpu or not isinstance(backbone, PackedBackbone):
        return []
    source, tried = backbone.source, backbone.tried
    work = math.inf if compute.fast == "on" else tokens * (source.depth - start) * source.width

    def attempt(name: str, attribute: str, fast: object, size: int) -> None:
        sample = partial(run_sample, backbone, compute, size, start, [min(start + 2, source.depth)])
        tried[name] = try_path(name, backbone, attribute, fast, sample, compute.dtype)

    if "fused attention" not in tried and (backbone.training or work >= _REPAYS_FUSING):
        if reason := _why_not_fused(backbone, compute):
            say(f"Not using fused attention: {reason}.")
            tried["fused attention"] = False
        else:
            attempt("fused attention", "fused", True, 700)
    quantized = getattr(backbone.model, "is_quantized", False)  # bitsandbytes' layers break the graph.
    if "compiled layers" not in tried and backbone.fused and not quantized and work >= _REPAYS_COMPILING:
        # The compiler tunes its kernels for the first size that it sees.
        attempt("compiled layers", "call_layer", compile_layer(backbone.apply_layer), min(typical, 8192))
    return [name for name, passed in tried.items() if passed]


def capture_graphs(
    backbone: PackedBackbone, compute: Compute, start: int, layers: Sequence[int], shape: tuple[int, int, int]
) -> bool:
    """Replay training passes as CUDA graphs. `shape` bounds a pass: its tokens, sequences and longest sequence."""
    graphs = GraphedStack(backbone, compute, start, layers, *shape)
    sample = partial(run_sample, backbone, compute, min(shape[0], 700), start, layers, shape[1], shape[2])
    return try_path("CUDA graphs", backbone, "call_stack", graphs, sample, compute.dtype)


def _why_not_fused(backbone: PackedBackbone, compute: Compute) -> str | None:
    if not compute.ampere_or_later:
        return "it needs an Ampere card or a later one"
    if compute.dtype == torch.float32:
        return "it needs bf16 or fp16"
    config = backbone.model.config.to_dict()
    if backbone.training and any(value for key, value in config.items() if "drop" in key and "att" in key):
        return "it has no attention dropout (model.dropout is above 0)"
    return backbone.why_not_fused(compute.dtype, compute.device)


def compile_layer(apply_layer: Callable[..., Tensor], backend: Any = "inductor") -> Callable[..., Tensor]:
    """One compilation serves every layer and every token count, while widths stay fixed."""
    compiled = torch.compile(apply_layer, fullgraph=True, backend=backend)

    def call(layer: Any, hidden: Tensor, shared: Any, sequences: Sequences) -> Tensor:
        for tensor in (hidden, sequences.bounds, sequences.longest):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        for tensor in shared:
            if tensor.dim() == 3:  # Rotary angles: [1, tokens, size].
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        # Each trial of a sweep may add a few variants.
        with torch._dynamo.config.patch(recompile_limit=256, automatic_dynamic_shapes=False):
            return compiled(layer, hidden, shared, sequences)

    return call


def run_sample(
    backbone: PackedBackbone,
    compute: Compute,
    tokens: int,
    start: int,
    layers: Sequence[int],
    most_sequences: int = 1000,
    longest: int = 450,
) -> list[Tensor]:
    """The states for a fixed batch of uneven texts and, in training, the gradient of each matrix."""
    device, training = compute.device, backbone.training
    longest = min(longest, 450, backbone.source.position_limit or longest)
    lengths: list[int] = []
    while sum(lengths) < tokens and len(lengths) < most_sequences:
        lengths.append(min(max(1, longest // (1 + len(lengths) % 3) - len(lengths) % 7), tokens - sum(lengths)))
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])
    trained = [each for each in backbone.parameters() if each.requires_grad and training]
    # Dropout must draw the same masks in both paths, and a compiled layer draws its own.
    dropouts = {each: each.p for each in backbone.modules() if isinstance(each, torch.nn.Dropout)}
    for each in dropouts:
        each.p = 0.0
    try:
        with torch.set_grad_enabled(training), compute.autocast():
            draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
            hidden = draw(sum(lengths), backbone.source.width).mul_(0.5).requires_grad_(training)
            sequences = Sequences(bounds, lengths, backbone.fused)
            states = (backbone.call_stack or backbone.stack)(hidden.clone(), positions, sequences, start, layers)
        if not training:
            return states
        torch.autograd.backward(states, [draw(each.shape) for each in states])
        # Some rows of each tell as much as all, and take no memory to speak of.
        gradients = [each.grad[::16].clone() for each in trained if each.grad is not None and each.dim() > 1]
        return [*(each.detach().clone() for each in states), *gradients]
    finally:
        for each, rate in dropouts.items():
            each.p = rate
        for parameter in trained:
            if parameter.grad is not None:
                parameter.grad.zero_()


def worst_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error among pairs of tensors. NaN counts as infinite."""
    gaps = torch.stack([(a.float() - b.float()).norm() for a, b in zip(found, expected, strict=True)])
    sizes = torch.stack([each.float().norm() for each in expected])
    # A gradient that all but vanishes holds only rounding noise, so it is judged against the usual size.
    errors = gaps / sizes.clamp(min=0.1 * sizes.median() + 1e-12)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def try_path(
    name: str, owner: object, attribute: str, fast: object, sample: Callable[[], Sequence[Tensor]], dtype: torch.dtype
) -> bool:
    """Set `owner.attribute` to `fast`, and keep that only if `sample()` gives what it gave before."""
    plain = getattr(owner, attribute)
    try:
        expected = sample()
        setattr(owner, attribute, fast)
        error = worst_error(sample(), expected)
        if error <= _TOLERANCE[dtype]:
            return True
        reason = f"its results differ from the plain path's by {error:.1%}"
    except Exception as failure:  # A compiler, a driver or a kernel may fail in any way.
        reason = f"it raised {type(failure).__name__}: {' '.join(str(failure).split())[:300]}"
    setattr(owner, attribute, plain)
    say(f"Not using {name}: {reason}", every_process=True)
    return False
