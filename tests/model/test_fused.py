"""The fused kernels against plain attention: under Triton's interpreter on a CPU, and for real on a GPU."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from finetune.model.attention.disentangled import distance_buckets, plain_attention
from finetune.model.attention.fused import fused_attention, supports

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
needs_gpu = pytest.mark.skipif(not supports(64, torch.bfloat16, "cuda"), reason="needs an Ampere or later GPU")

RESULTS = ("output", "query", "key", "value", "pos_key", "pos_query")


class Case(NamedTuple):
    lengths: list[int]
    reach: int
    log_buckets: int
    heads: int
    size: int
    dtype: torch.dtype


INTERPRETED = {
    "tile edges and empty texts": Case([0, 1, 63, 0, 0, 65, 64, 0], 70, 0, 1, 16, torch.float32),
    "beyond the largest bucket": Case([193], 64, 16, 1, 16, torch.float32),
    "fp16, uneven": Case([3, 129], 40, 16, 1, 64, torch.float16),
    "fp16, two heads": Case([20], 8, 0, 2, 32, torch.float16),
    "more texts than the planner reads at once": Case([2, *[0] * 130, 5], 8, 0, 1, 16, torch.float32),
}
ESSAYS = [1, 63, 0, 64, 65, 1300, 0, 577, 129]
ON_GPU = {
    "v3-bf16": Case(ESSAYS, 512, 256, 16, 64, torch.bfloat16),
    "v1-fp16": Case(ESSAYS, 512, 0, 12, 64, torch.float16),
    "small-bf16": Case(ESSAYS, 100, 32, 3, 32, torch.bfloat16),
    "tiny-fp16": Case(ESSAYS, 20, 0, 2, 16, torch.float16),
}


def draw(case: Case, device: str) -> list[Tensor]:
    """The output's gradient and the five inputs, strided as slices of one projection are."""
    torch.manual_seed(0)
    rows = 2 * (case.log_buckets or case.reach)
    tokens = torch.randn(sum(case.lengths), case.heads, 4, case.size, device=device, dtype=case.dtype)
    tables = torch.randn(rows, 2, case.heads, case.size, device=device, dtype=case.dtype)
    return [*tokens.unbind(2), *tables.unbind(1)]


def bounds_of(lengths: list[int], device: str) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def differentiate(attention: Callable[..., Tensor], tensors: list[Tensor], *rest: object) -> list[Tensor]:
    inputs = [each.detach().requires_grad_() for each in tensors[1:]]
    output = attention(*inputs, *rest, (3 * inputs[0].shape[2]) ** -0.5)
    return [output.detach(), *torch.autograd.grad(output, inputs, tensors[0])]


def errors(case: Case, tensors: list[Tensor], found: list[Tensor]) -> dict[str, float]:
    """Each result's relative error against plain attention in fp64."""
    buckets = distance_buckets(case.reach, case.log_buckets).to(found[0].device)
    exact = differentiate(plain_attention, [each.double() for each in tensors], buckets, [*filter(None, case.lengths)])
    return {name: float((a - b).norm() / b.norm()) for name, a, b in zip(RESULTS, found, exact, strict=True)}


def fused_errors(case: Case, device: str) -> dict[str, float]:
    tensors = draw(case, device)
    buckets = distance_buckets(case.reach, case.log_buckets).to(device)
    return errors(case, tensors, differentiate(fused_attention, tensors, buckets, bounds_of(case.lengths, device)))


@pytest.fixture(scope="module")
def interpreted() -> dict[str, dict[str, float]]:
    """Triton chooses the interpreter when a kernel is defined, so it gets a process of its own."""
    pytest.importorskip("triton", minversion="3.7.1", reason="older interpreters fail with current NumPy")
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found: dict[str, dict[str, float]] = json.loads(done.stdout)
    return found


@pytest.mark.parametrize("name", INTERPRETED)
def test_interpreter_matches_plain(interpreted: dict[str, dict[str, float]], name: str) -> None:
    tolerance = 2e-6 if INTERPRETED[name].dtype == torch.float32 else 1e-3
    assert all(error < tolerance for error in interpreted[name].values()), interpreted[name]


def test_is_not_offered_on_a_cpu() -> None:
    assert not supports(64, torch.bfloat16, "cpu")


def test_refuses_int64_bounds() -> None:
    case = INTERPRETED["fp16, two heads"]
    with pytest.raises(TypeError, match="int32"):
        differentiate(fused_attention, draw(case, "cpu"), distance_buckets(8, 0), torch.tensor([0, 20]))


@needs_gpu
@pytest.mark.cuda
@pytest.mark.parametrize("name", ON_GPU)
def test_error_is_within_twice_plain(name: str) -> None:
    case = ON_GPU[name]
    tensors = draw(case, "cuda")
    buckets = distance_buckets(case.reach, case.log_buckets).cuda()
    plain = errors(case, tensors, differentiate(plain_attention, tensors, buckets, [*filter(None, case.lengths)]))
    fused = fused_errors(case, "cuda")
    assert all(fused[each] < 2 * plain[each] for each in RESULTS), (fused, plain)


@needs_gpu
@pytest.mark.cuda
def test_graph_replays_with_new_bounds() -> None:
    case = ON_GPU["v3-bf16"]
    tensors = draw(case, "cuda")
    buckets, bounds = distance_buckets(case.reach, case.log_buckets).cuda(), bounds_of(case.lengths, "cuda")
    differentiate(fused_attention, tensors, buckets, bounds)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = differentiate(fused_attention, tensors, buckets, bounds)
    total = sum(case.lengths)
    for lengths in ([total, *[0] * 8], [*[193] * 8, total - 8 * 193], case.lengths):
        bounds.copy_(bounds_of(lengths, "cuda"))
        graph.replay()
        assert all(error < 5e-3 for error in errors(case._replace(lengths=lengths), tensors, found).values())


if __name__ == "__main__":
    print(json.dumps({name: fused_errors(case, "cpu") for name, case in INTERPRETED.items()}))
