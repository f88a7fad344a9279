"""One training step of ours on fake tensors, which have shapes and no values, as a GPU would run it."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from tempfile import mkdtemp
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.nn import functional

from benchmarks.case import Case
from benchmarks.fusion import counting_backend
from benchmarks.ours import new_engine
from benchmarks.traffic import Tally, size, tensors
from benchmarks.workload import Workload
from finetune.model.backbones.source import BackboneSource
from finetune.runtime.device import LARGEST_PASS, Compute
from finetune.training.engine import Engine

# Autocast runs these in fp32 on a GPU, and leaves them alone on a CPU.
FP32_ON_GPU = ("layer_norm", "softmax.int", "log_softmax.int", "pow.Tensor_Scalar", "rsqrt", "exp", "log")
_CARDS = {"h100": ((9, 0), 79), "t4": ((7, 5), 15)}  # Compute capability and GiB.


def count_step(case: Case) -> dict[str, Any]:
    """The step's texts lie at even quantiles of the table's lengths."""
    work, tally, kept = Workload(replace(case, steps=1), weights=False), Tally(), [0]
    rows, backward = work.sample.shuffled[0], Tensor.backward

    def note_kept(loss: Tensor, *arguments: Any) -> None:
        kept.append(tally.alive)
        backward(loss, *arguments)

    with fake_engine(work, tally) as engine, tally, patch.object(Tensor, "backward", note_kept):
        engine.step(rows, 0, adversarial=case.config.train.awp.rate > 0)
    return {
        "tokens": work.tokens(rows),
        "paths": [work.compute.precision, *engine.fast_paths],
        "moved": tally.moved.total(),
        "in_products": tally.in_products,
        "kept": max(kept),
        "operators": dict((+tally.moved).most_common()),
    }


@contextmanager
def fake_engine(work: Workload, tally: Tally) -> Iterator[Engine]:
    """Autograd needs a real GPU even for fake tensors, so they stay on the CPU and each difference is put right."""
    (capability, gibibytes), config, compile_ = _CARDS[work.case.card], work.config, torch.compile
    replacements = {
        "torch.cuda.get_device_capability": lambda device=None: capability,
        "torch.cuda.get_device_name": lambda device=None: work.case.card,
        "torch.cuda.mem_get_info": lambda device=None: (gibibytes << 30, gibibytes << 30),
        "torch.nn.functional.rms_norm": lambda *args: torch.ops.aten._fused_rms_norm(*args)[0],
        "torch.compile": lambda *args, **options: compile_(*args, **options | {"backend": counting_backend(tally)}),
        "torch.nn.functional.scaled_dot_product_attention": efficient_attention,
        "torch.utils.swap_tensors": lambda old, new: setattr(old, "data", new.data),  # Fake tensors cannot be swapped.
        "finetune.model.attention.fused.supports": lambda *_: True,
        "finetune.fast.adamw._adamw": _OptimizerKernel(tally),
        # With no values, nothing can be checked or measured. A graph would replay the same kernels.
        "finetune.model.backbones.load._matches_stock": lambda backbone, *_: backbone.take_over() or True,
        "finetune.fast.paths._adapters_at_work": nullcontext,
        "finetune.model.head.Head.scale_labels": lambda head, labels: labels,
        "finetune.training.engine.capture_graphs": lambda *_: False,
        "finetune.training.engine.gpu_budget": lambda *_: LARGEST_PASS["cuda"],
    }
    torch._dynamo.reset()
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        for module in [each for name, each in sys.modules.items() if name.startswith("finetune.")]:
            if hasattr(module, "try_path"):
                stack.enter_context(patch.object(module, "try_path", _accept))
            for value in vars(module).values():
                if isinstance(value, dict) and value.keys() == {"cpu", "cuda"}:  # Sizes tuned for each device.
                    stack.enter_context(patch.dict(value, cpu=value["cuda"]))
        stack.enter_context(patch.multiple(FakeTensor, is_cpu=False, is_cuda=True))
        # What this machine has compiled before must not sway the choice to compile.
        stack.enter_context(patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=mkdtemp(dir=work.case.scratch)))
        # Loading casts only plain parameters, which it knows by their type, and a fake one has another.
        stack.enter_context(patch("finetune.model.backbones.load.type", _type_if_real, create=True))
        stack.enter_context(patch.object(Compute, "seed"))
        stack.enter_context(patch.object(work.source, "read", partial(_empty_model, work.source)))
        work.compute = Compute(config.train.precision, config.fast, torch.device("cuda", 0))
        work.compute.device = torch.device("cpu")
        stack.enter_context(gpu_dispatch())
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        # The optimizer sizes a tensor from the values of a literal one, so those keep theirs.
        with patch("torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT", 2**24):
            engine = new_engine(work)
        yield engine
    torch._dynamo.reset()


def _type_if_real(value: object) -> type:
    return nn.Parameter if isinstance(value, nn.Parameter) else type(value)


def _accept(name: str, owner: object, attribute: str, fast: object, *_: object, **__: object) -> bool:
    setattr(owner, attribute, fast)
    return True


class _OptimizerKernel:
    """Stands in for the Triton kernel, which reads and writes each of its fp32 tensors once."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally

    def __getitem__(self, grid: object) -> "_OptimizerKernel":
        return self

    def __call__(self, *arguments: object, **options: object) -> None:
        sizes = (size(each) * (2 if each.dtype == torch.float32 else 1) for each in tensors(arguments))
        self.tally.moved["optimizer"] += sum(sizes)


@contextmanager
def gpu_dispatch() -> Iterator[None]:
    """Autocast's rules, and RMS normalisation as one kernel."""

    def in_fp32(operator: Any, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        others = (each.float() if isinstance(each, Tensor) else each for each in args)
        with torch.autocast("cpu", enabled=False):
            return operator(first.float(), *others, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in FP32_ON_GPU:
            library.impl(name, partial(in_fp32, getattr(torch.ops.aten, name.partition(".")[0])), "AutocastCPU")
        library.impl("_fused_rms_norm", torch._decomp.decompositions._fused_rms_norm, "CPU")
        yield


def efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """What `scaled_dot_product_attention` does on a T4. The kernel takes an added mask whose rows are aligned."""
    bias = attn_mask
    if bias is not None:
        bias = torch.where(bias, query.new_zeros(()), -torch.inf) if bias.dtype == torch.bool else bias.to(query.dtype)
        if bias.stride(-1) != 1 or any(stride % 8 for stride in bias.stride()[:-1]):
            bias = functional.pad(bias, (0, 8 - bias.shape[-1] % 8))[..., : bias.shape[-1]]
        bias = bias.expand(*query.shape[:3], key.shape[2])
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]


def _empty_model(source: BackboneSource, loader: Any, what: str, *, config: Any, dtype: Any, **options: Any) -> Any:
    """In place of reading the weights."""
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = loader.from_config(config, dtype=(config.dtype or torch.float32) if dtype == "auto" else dtype)
    if settings := options.get("quantization_config"):
        model.is_quantized = model.is_loaded_in_4bit = True
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear):
                model.set_submodule(name, _four_bit(layer, settings))
    return model, {"missing_keys": []}


def _four_bit(layer: nn.Linear, settings: Any) -> nn.Module:
    """bitsandbytes' own layer. Its class of parameter cannot be fake, so a plain one carries the same fields."""
    import bitsandbytes

    kind = settings.bnb_4bit_quant_type
    with patch("bitsandbytes.nn.modules.Params4bit", lambda data, **_: nn.Parameter(data)):
        packed = bitsandbytes.nn.Linear4bit(
            layer.in_features, layer.out_features, False, settings.bnb_4bit_compute_dtype, quant_type=kind
        )
    values, state = bitsandbytes.functional.quantize_4bit(layer.weight.data, quant_type=kind)
    packed.weight, packed.bias = nn.Parameter(values, requires_grad=False), layer.bias
    vars(packed.weight).update(quant_state=state, quant_type=kind, compress_statistics=False)
    return packed
