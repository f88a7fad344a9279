"""The fused kernels compile, with no GPU, to code that uses the tensor cores and fits the cards' resources."""

import re
import subprocess
from pathlib import Path
from typing import Any

import pytest
import torch

from finetune.model.attention.disentangled import distance_buckets

triton = pytest.importorskip("triton")

# Kernel and architecture: the most shared memory, and the most bytes that a thread may spill.
# An H100 holds three forward or two backward programs within these, and the smallest Ampere card gives one 99 KiB.
# The backward kernel does spill: these are ceilings on what it does now, not what it should do.
LIMITS = {
    ("attend", 90): (75 * 1024, 0),
    ("attend_backward", 90): (113 * 1024, 8),
    ("attend", 80): (99 * 1024, 0),
    ("attend_backward", 80): (99 * 1024, 72),
}
KERNELS = ("prepare", "attend", "attend_backward", "fold_tables")
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", int: "i32", float: "fp32"}


class Recorder:
    """Stands in for a kernel, and keeps what its launch would compile."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> "Recorder":
        return self

    def __call__(self, *arguments: Any, **options: int) -> None:
        signature, constants, aligned = {}, {}, {}
        for parameter, argument in zip(self.kernel.params, arguments, strict=True):
            if parameter.is_constexpr or argument is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", argument
                continue
            signature[parameter.name] = TYPES[getattr(argument, "dtype", type(argument))]
            if torch.is_tensor(argument) or parameter.name.endswith("stride"):
                aligned[parameter.num,] = [["tt.divisibility", 16]]
        self.source, self.options = triton.compiler.ASTSource(self.kernel, signature, constants, aligned), options


@pytest.fixture
def launches(monkeypatch: pytest.MonkeyPatch, architecture: int) -> dict[str, Recorder]:
    """The launches of one deberta-v3-large layer in bf16."""
    from finetune.model.attention.kernels import launch

    monkeypatch.setattr(launch, "_is_hopper", lambda _: architecture == 90)
    recorders = {name: Recorder(getattr(launch, name)) for name in KERNELS}
    for name, recorder in recorders.items():
        monkeypatch.setattr(launch, name, recorder)
    tokens, table = (torch.empty(rows, 16, 64, dtype=torch.bfloat16) for rows in (100, 512))
    inputs = (tokens, tokens, tokens, table, table, distance_buckets(512, 256), torch.tensor([0, 100]).int())
    launch.backward(tokens, *inputs, *launch.forward(*inputs, 0.1), 0.1)
    return recorders


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", KERNELS)
def test_compiles(launches: dict[str, Recorder], name: str, architecture: int, tmp_path: Path) -> None:
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    compiled = triton.compile(launches[name].source, target, launches[name].options)
    binary = tmp_path / "kernel.cubin"
    binary.write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    shared, spilled = LIMITS.get((name, architecture), (48 * 1024, 0))
    assert compiled.metadata.shared <= shared
    assert int(re.findall(r"STACK:(\d+)", usage)[0]) <= spilled
    if name.startswith("attend"):
        assert ("wgmma.mma_async" if architecture == 90 else "mma.sync") in compiled.asm["ptx"]
