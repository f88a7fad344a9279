"""A `torch.compile` backend that builds no kernel, and counts the bytes of those that Inductor plans for a GPU."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx, record_original_output_strides
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from benchmarks.traffic import Tally, is_custom, is_product

_GPU = torch.device("cuda", 0)


def counting_backend(tally: Tally) -> Callable[..., Any]:
    """Inductor's own decompositions and partitioner decide what the forward graph keeps for the backward one."""

    def compile_graph(graph: GraphModule, inputs: Sequence[Any], is_inference: bool = False, **_: Any) -> Any:
        kernels = _plan(graph, inputs, is_inference)

        def run(arguments: list[Any]) -> Any:
            tally.moved.update(kernels)
            with tally.fused():
                return graph(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    # Padding a product is decided by timing it, and a cached graph would not come here.
    settings = {"shape_padding": False, "force_disable_caches": True}
    return partial(compile_fx, inner_compile=compile_graph, config_patches=settings)


def _plan(graph: GraphModule, inputs: Sequence[Any], is_inference: bool) -> Counter[str]:
    """The bytes of each kernel, for the sizes that the graph was first called with."""
    graph, inputs = _on_gpu(graph), tree_map_only(FakeTensor, _moved, list(inputs))
    mode: Any = detect_fake_mode(inputs)
    with _disable_current_modes(), _h100(), V.set_fake_mode(mode), V.set_debug_handler(DebugContext()), torch.no_grad():
        view_to_reshape(graph)
        record_original_output_strides(graph)
        post_grad_passes(graph, is_inference)
        lowering = GraphLowering(graph, inputs, shape_env=mode.shape_env, is_inference=is_inference)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            kernels: Counter[str] = Counter()
            for node in Scheduler(lowering.operations).nodes:
                operator = getattr(node.node, "op_overload", None)
                if not (node.is_extern() and operator and (is_product(operator) or is_custom(operator))):
                    kernels[_name(node)] += node.get_read_write_buffers_sizes()
    return kernels


def _name(kernel: Any) -> str:
    origins = (origin for node in kernel.get_nodes() for origin in node.node.get_origins())
    names = {each.target.overloadpacket.__name__ for each in origins if hasattr(each.target, "overloadpacket")}
    return f"compiled: {' '.join(sorted(names - {'reshape', 'permute', 'squeeze', 'unsqueeze', 'expand'}))}"


def _on_gpu(graph: GraphModule) -> GraphModule:
    """Inductor fuses differently for a CPU. Autograd cannot run on a fake GPU, but by now it has done its part."""
    graph = GraphModule(graph, copy.deepcopy(graph.graph))
    for node in graph.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda each: _GPU if isinstance(each, torch.device) else each
        )
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(FakeTensor, _moved, node.meta["val"])
    return graph


def _moved(tensor: FakeTensor) -> Tensor:
    with tensor.fake_mode:
        moved = tensor.detach()
    moved.fake_device = _GPU
    return moved


@contextmanager
def _h100() -> Iterator[None]:
    """Inductor splits a reduction by the size of the card."""
    card = DeviceProperties("cuda", 0, 132, 90, 9, 65_536, 2048, 1024, 32)
    with (
        patch.object(DeviceProperties, "create", lambda device: card),
        patch("torch._inductor.scheduler.has_triton", lambda: True),
        # The method itself asks for a real GPU.
        patch.object(FakeTensor, "copy_", lambda *args: torch.ops.aten.copy_.default(*args)),
    ):
        yield
