"""The bytes that PyTorch's operators read and write, worked out from their tensors' shapes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._library.custom_ops import OPDEFS
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_scaled_mm_v2", "convolution", "convolution_backward"}
_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "lift_fresh"}
# These take only a shape from their first tensor, or overwrite it.
_BLIND = {"copy", "fill", "zero", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_LOOK_UPS = {"embedding", "gather", "index", "index_select"}
_SCATTERS = {"index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_"}


def is_product(operator: Any) -> bool:
    """A matrix product or an attention kernel."""
    name = operator.overloadpacket.__name__
    return name.rstrip("_") in _PRODUCTS or "attention" in name or "attn" in name


def is_custom(operator: Any) -> bool:
    """The compiler cannot see into it, so it moves the same bytes in a compiled layer."""
    return operator.namespace not in ("aten", "prim", "prims")


def size(tensor: Tensor) -> int:
    """A value that is broadcast counts once."""
    values = math.prod(length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return min(values * tensor.element_size(), tensor.untyped_storage().nbytes()) if tensor.numel() else 0


def tensors(values: object) -> list[Tensor]:
    return list({id(each): each for each in tree_leaves(values) if isinstance(each, Tensor)}.values())


def traffic(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> int:
    """Each input is read once and each output written once, except what the operator does not touch."""
    name, outputs = operator.overloadpacket.__name__, tensors(result)
    inputs = tensors((args, {key: value for key, value in kwargs.items() if key != "out"}))
    if name.startswith("_foreach_") and name.endswith("_"):
        outputs = tensors(args[0])
    if operator.is_view or name in _FREE or torch.Tag.inplace_view in operator.tags or not outputs:
        return 0
    read, written = [size(each) for each in inputs], sum(size(each) for each in outputs)
    if name.removeprefix("_foreach_").rstrip("_") in _BLIND:
        read = read[len(tensors(args[0])) :]
    elif name in _LOOK_UPS:
        read[0] = min(read[0], written)
    elif name in _SCATTERS:
        written = min(written, max(each.numel() for each in inputs[1:]) * outputs[0].element_size())
        read[0] = written
    return sum(read) + written


class Tally(TorchDispatchMode):
    """Counts what runs inside it. `moved` is by operator, and leaves out what `in_products` has."""

    def __init__(self) -> None:
        super().__init__()
        self.moved: Counter[str] = Counter()
        self.in_products = 0
        self._made: dict[StorageWeakRef, int] = {}
        self._fused = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would run its functions uncompiled under this mode."""
        return True

    @property
    def alive(self) -> int:
        """The bytes that were allocated in here and are still held. A view holds all that it is a view of."""
        return sum(size for storage, size in self._made.items() if not storage.expired())

    @contextmanager
    def fused(self, fused: bool = True) -> Iterator[None]:
        """For a compiled graph, whose own kernels are counted by the compiler."""
        before, self._fused = self._fused, fused
        try:
            yield
        finally:
            self._fused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace == "prim" or name.startswith(("is_", "sym_")):
            return func(*args, **kwargs)
        if is_custom(func) and not is_product(func) and func.name() in OPDEFS:
            # An operator written in Python may hide casts and copies beside its product.
            with self, self.fused(False):
                return OPDEFS[func.name()]._init_fn(*args, **kwargs)
        if func._can_decompose() and not func.has_kernel_for_dispatch_key(DispatchKey.CPU):
            with self:  # Inside such an operator, `matmul` and `to` arrive whole.
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if name == "gemm_4bit":  # For more than a few rows, bitsandbytes writes out the whole weight first.
            dense = math.prod(args[2]) * args[0].element_size()
            self.moved["dequantize_4bit"] += size(args[1]) + size(args[3]) + dense
            self.in_products += size(args[0]) + dense + size(result)
        elif is_product(func):
            self.in_products += traffic(func, args, kwargs, result)
        elif is_custom(func) or not self._fused:
            self.moved[name] += traffic(func, args, kwargs, result)
        self._note(tensors(result), tensors((args, kwargs)))
        return result

    def _note(self, outputs: Iterable[Tensor], inputs: Iterable[Tensor]) -> None:
        given = {StorageWeakRef(each.untyped_storage()) for each in inputs}
        for storage in (each.untyped_storage() for each in outputs):
            if StorageWeakRef(storage) not in given:
                self._made[StorageWeakRef(storage)] = storage.nbytes()
