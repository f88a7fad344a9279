"""Choosing a backbone's fast paths. Each proves itself against the plain one before it is used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from finetune.console import say
from finetune.fast.graphs import GraphedStack
from finetune.fast.lean import HalfWeights, LeanLayers, adapters_in
from finetune.fast.payback import note_compiled, repays_compiling
from finetune.model.attention.sequences import Sequences
from finetune.model.backbones.packed import Backbone, PackedBackbone
from finetune.model.fp8 import FP8
from finetune.runtime.device import Compute

# Below this many tokens x layers x width, prediction is over before a kernel has been built and checked.
_REPAYS_FUSING = 2e8

# Two right paths differ by their roundings, and a wrong one by about the size of the values.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
# A product in 8 bits is about 3% off, and any other rounding before it draws that error afresh.
_TOLERANCE[FP8] = 0.3

# The size of a new adapter's output in a check, for inputs of size 1. A pretrained layer's own is about 1.
_ADAPTER_GAIN = 0.3


def speed_up(backbone: Backbone, compute: Compute, tokens: int, typical: int = 8192, start: int = 0) -> list[str]:
    """Turn on lean layers, fused attention and compilation for a job of `tokens` tokens, in passes of about `typical`.

    A backbone in training mode is checked with its gradients, from layer `start`. Returns the paths in use.
    """
    if compute.fast == "off" or not isinstance(backbone, PackedBackbone):
        return []
    source, tried, forced = backbone.source, backbone.tried, compute.fast == "on"
    lean = None
    if "lean layers" not in tried and compute.dtype != torch.float32 and adapters_in(backbone):
        lean = _make_lean(backbone, compute, start)
    work = tokens * (source.depth - start) * source.width
    if compute.on_gpu and "fused attention" not in tried and (forced or backbone.training or work >= _REPAYS_FUSING):
        if reason := _why_not_fused(backbone, compute):
            say(f"Not using fused attention: {reason}.")
            tried["fused attention"] = False
        else:
            sample = _sample(backbone, compute, 700, start)
            rounding = rounding_of(backbone, compute)
            tried["fused attention"] = try_path("fused attention", backbone, "fused", True, sample, rounding)
    if lean and lean.on and lean.in_fp8 and multiplies_in_fp8(compute):
        # After attention's check, and one product at a time, so that no fault is lost in the roundings of many.
        sample = partial(_run_linears, lean.in_fp8, compute)
        tried["fp8 products"] = try_path("fp8 products", lean, "eight_bit", True, sample, torch.bfloat16)
    # bitsandbytes' own layers break the graph.
    traces = tried.get("lean layers") or not getattr(backbone.model, "is_quantized", False)
    can_compile = "compiled layers" not in tried and backbone.fused and traces
    if can_compile and (forced or repays_compiling(backbone, compute, tokens, start)):
        # The compiler tunes its kernels for the first size that it sees.
        sample = _sample(backbone, compute, min(typical, 8192), start)
        compiled = partial(compile_layer, backbone.apply_layer)
        tried["compiled layers"] = _try_built("compiled layers", backbone, "call_layer", compiled, sample, compute)
        if tried["compiled layers"]:
            note_compiled(backbone, compute)
    return [name for name, passed in tried.items() if passed]


def rounding_of(backbone: PackedBackbone, compute: Compute) -> torch.dtype:
    """The coarsest type that the layers compute in, which is what `try_path` must allow for."""
    return FP8 if backbone.tried.get("fp8 products") else compute.dtype


def _sample(backbone: PackedBackbone, compute: Compute, tokens: int, start: int) -> Callable[..., list[Tensor]]:
    return partial(run_sample, backbone, compute, tokens, start, [min(start + 2, backbone.source.depth)])


def _make_lean(backbone: PackedBackbone, compute: Compute, start: int) -> LeanLayers:
    lean, tried = LeanLayers(backbone, compute.dtype), backbone.tried
    first = min(index for index, layer in enumerate(backbone.layers) if adapters_in(layer))
    sample = _sample(backbone, compute, 700 if compute.on_gpu else 64, max(start, first - 1))
    tried["lean layers"] = try_path("lean layers", lean, "on", True, sample, compute.dtype)
    return lean


def multiplies_in_fp8(compute: Compute) -> bool:
    """Whether the card has 8-bit matrix products, as NVIDIA's do from Ada on."""
    return compute.on_gpu and torch.cuda.get_device_capability(compute.device) >= (8, 9)


@contextmanager
def _adapters_at_work(module: torch.nn.Module) -> Iterator[None]:
    """A new adapter adds zero, which a wrong path would get right. So each gets random values for a while.

    They are written in place, so compiled layers and CUDA graphs read them too.
    """
    idle = {each: up for each in adapters_in(module) if not (up := each.lora_B["default"].weight.data).any()}
    try:
        for each, up in idle.items():
            size = each.scaling["default"] * each.lora_A["default"].weight.data.norm()
            up.normal_(generator=torch.Generator(up.device).manual_seed(0)).mul_(_ADAPTER_GAIN / size)
        yield
    finally:
        for up in idle.values():
            up.zero_()


def _run_linears(linears: Sequence[Any], compute: Compute) -> list[Tensor]:
    """The output of one layer of each shape and, in training, its input's gradient."""
    draw = partial(torch.randn, generator=torch.Generator(compute.device).manual_seed(0), device=compute.device)
    found = []
    for linear in {each.frozen.weight.shape: each for each in linears}.values():
        rows = draw(77, linear.in_features).requires_grad_(linear.training)
        with _without_dropout(linear), _adapters_at_work(linear):
            with torch.set_grad_enabled(linear.training), compute.autocast():
                output = linear(rows)
            found.append(output.detach())
            if linear.training:
                found += torch.autograd.grad(output, rows, draw(output.shape).to(output.dtype))
    return found


def use_half_weights(backbone: PackedBackbone, compute: Compute, copies: dict[Any, Tensor], start: int) -> bool:
    """Have the layers above `start` read `copies`, the optimizer's, in place of their float32 parameters."""
    sample = _sample(backbone, compute, 700 if compute.on_gpu else 64, start)
    return try_path("half-precision weights", HalfWeights(backbone, copies), "on", True, sample, compute.dtype)


def capture_graphs(
    backbone: PackedBackbone, compute: Compute, start: int, layers: Sequence[int], shape: tuple[int, int, int]
) -> bool:
    """Replay training passes as CUDA graphs. `shape` bounds a pass: its tokens, sequences and longest sequence."""
    graphs = partial(GraphedStack, backbone, compute, start, layers, *shape)
    sample = partial(run_sample, backbone, compute, min(shape[0], 700), start, layers, shape[1], shape[2])
    return _try_built("CUDA graphs", backbone, "call_stack", graphs, sample, compute)


def _try_built(
    name: str,
    backbone: PackedBackbone,
    attribute: str,
    build: Callable[[], object],
    sample: Callable[..., list[Tensor]],
    compute: Compute,
) -> bool:
    """`try_path` for a path that keeps the dropout rates of its first call, which the comparison sets to 0.

    With dropout, a second one is built for use. It draws its own masks, so it only has to give finite values.
    """
    plain = getattr(backbone, attribute)
    if not try_path(name, backbone, attribute, build(), sample, rounding_of(backbone, compute)):
        return False
    if not (backbone.training and _dropout_rates(backbone)):
        return True

    def finite() -> list[Tensor]:
        return [each.isfinite().all() for each in sample(dropout=True)]

    setattr(backbone, attribute, plain)
    return try_path(name, backbone, attribute, build(), finite, compute.dtype)


def _why_not_fused(backbone: PackedBackbone, compute: Compute) -> str | None:
    if not compute.ampere_or_later:
        return "it needs an Ampere card or a later one"
    if compute.dtype == torch.float32:
        return "it needs bf16 or fp16"
    config = backbone.model.config.to_dict()
    if backbone.training and any(value for key, value in config.items() if "drop" in key and "att" in key):
        return "it has no attention dropout (set model.attention_dropout=0)"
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


def _dropout_rates(module: torch.nn.Module) -> dict[tuple[torch.nn.Module, str], float]:
    """Those above 0, by owner and attribute. ModernBERT's and the decoders' attention holds its own as a number."""
    places = ((each, "p" if isinstance(each, torch.nn.Dropout) else "attention_dropout") for each in module.modules())
    return {place: rate for place in places if isinstance(rate := getattr(*place, None), float) and rate}


@contextmanager
def _without_dropout(module: torch.nn.Module) -> Iterator[None]:
    """Two paths can be compared only without it: each draws masks of its own."""
    rates = _dropout_rates(module)
    for owner, name in rates:
        setattr(owner, name, 0.0)
    try:
        yield
    finally:
        for (owner, name), rate in rates.items():
            setattr(owner, name, rate)


def run_sample(
    backbone: PackedBackbone,
    compute: Compute,
    tokens: int,
    start: int,
    layers: Sequence[int],
    most_sequences: int = 1000,
    longest: int = 450,
    dropout: bool = False,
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
    with ExitStack() as undo:
        undo.callback(_zero_gradients, trained)
        undo.enter_context(_adapters_at_work(backbone))
        if not dropout:
            undo.enter_context(_without_dropout(backbone))
        with torch.set_grad_enabled(training), compute.autocast():
            draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
            hidden = draw(sum(lengths), backbone.source.width).mul_(0.5).requires_grad_(training)
            sequences = Sequences(bounds, lengths, backbone.fused)
            states = (backbone.call_stack or backbone.stack)(hidden.clone(), positions, sequences, start, layers)
        if not training:
            return states
        torch.autograd.backward(states, [draw(each.shape).to(each.dtype) for each in states])
        # Some rows of each tell as much as all, and take no memory to speak of.
        gradients = [each.grad[::16].clone() for each in trained if each.grad is not None and each.dim() > 1]
        return [*(each.detach().clone() for each in states), *gradients]


def _zero_gradients(parameters: Sequence[Tensor]) -> None:
    """In place, since they may be views of the optimizer's flat gradient."""
    for each in parameters:
        if each.grad is not None:
            each.grad.zero_()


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
