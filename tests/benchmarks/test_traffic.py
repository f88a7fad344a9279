"""The byte counter, on cases that can be worked out by hand."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from benchmarks.fake_card import FP32_ON_GPU, count_step, efficient_attention, fake_engine, gpu_dispatch
from benchmarks.fusion import counting_backend
from benchmarks.table import ROWS
from benchmarks.traffic import Tally
from benchmarks.workload import Workload

FULL, HALF = 4 * 64 * 32, 2 * 64 * 32  # The bytes of a [64, 32] tensor.


@pytest.fixture
def fake():
    with gpu_dispatch(), FakeTensorMode():
        yield


@torch.library.custom_op("tests::cast_and_multiply", mutates_args=())
def cast_and_multiply(x: torch.Tensor) -> torch.Tensor:
    half = x.bfloat16()
    return half @ half.T


cast_and_multiply.register_fake(lambda x: x.new_empty(len(x), len(x), dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("work", "moved", "in_products"),
    [
        (lambda x, y, rows: x + y, 3 * FULL, 0),
        (lambda x, y, rows: x * x, 2 * FULL, 0),
        (lambda x, y, rows: x.add_(y), 3 * FULL, 0),
        (lambda x, y, rows: x.copy_(y), 2 * FULL, 0),
        (lambda x, y, rows: torch.zeros_like(x), FULL, 0),
        (lambda x, y, rows: x.bfloat16(), FULL + HALF, 0),
        (lambda x, y, rows: x + y[0].expand(64, 32), 2 * FULL + 128, 0),
        (lambda x, y, rows: x.T[None].detach().split(1), 0, 0),
        (lambda x, y, rows: x.T.contiguous(), 2 * FULL, 0),
        (lambda x, y, rows: x.index_select(0, rows), 3 * (8 + 2 * 128), 0),
        (lambda x, y, rows: x.index_add_(0, rows, y[:3]), 3 * (8 + 3 * 128), 0),
        (lambda x, y, rows: torch._foreach_add_([x], [y]), 3 * FULL, 0),
        (lambda x, y, rows: x @ y.T, 0, 2 * FULL + 4 * 64 * 64),
        (lambda x, y, rows: cast_and_multiply(x), FULL + HALF, 2 * HALF + 2 * 64 * 64),
        (lambda x, y, rows: torch.ops.aten._fused_rms_norm(x, [32], y[0], 1e-6), 2 * FULL + 128 + 4 * 64, 0),
    ],
)
def test_an_operator_moves_what_it_touches(fake, work, moved, in_products):
    inputs = torch.empty(64, 32), torch.empty(64, 32), torch.empty(3, dtype=torch.long)
    with Tally() as tally:
        work(*inputs)
    assert (tally.moved.total(), tally.in_products) == (moved, in_products)


def test_only_what_autograd_holds_is_kept(fake):
    x, weight = torch.empty(64, 32, requires_grad=True), torch.empty(32, 32, requires_grad=True)
    with Tally() as tally, torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        loss = (x @ weight + 1).sin().sum()
    # The casts of the product's two inputs, the sine's input, and the loss.
    assert tally.alive == HALF + 2 * 32 * 32 + HALF + 2
    del loss
    assert tally.alive == 0


def test_a_compiled_chain_is_one_kernel_each_way_and_is_recomputed(fake):
    x, weight, upstream = torch.empty(64, 32, requires_grad=True), torch.empty(32, 32), torch.empty(64, 32)
    tally = Tally()
    layer = torch.compile(lambda x: ((x @ weight).sin() * 2).cos(), backend=counting_backend(tally), fullgraph=True)
    with tally:
        output = layer(x)
        assert (tally.moved.total(), tally.alive) == (2 * FULL, 2 * FULL)  # The product's result, and the output.
        torch.autograd.grad(output, x, upstream)
    assert tally.moved.total() == 2 * FULL + 3 * FULL
    assert tally.in_products == 2 * (2 * FULL + 4 * 32 * 32)


def test_autocast_follows_the_gpu_s_rules(fake):
    assert all(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "AutocastCUDA") for op in FP32_ON_GPU)
    with torch.autocast("cpu", torch.bfloat16):
        assert functional.layer_norm(torch.empty(4, 8, dtype=torch.bfloat16), [8]).dtype == torch.float32


@pytest.mark.parametrize(("length", "moved"), [(16, 0), (13, 2 * 13 * (13 + 16))])
def test_attention_costs_only_the_alignment_of_its_mask(fake, length, moved):
    query, bias = (torch.empty(1, 1, length, width, dtype=torch.float16) for width in (8, length))
    with Tally() as tally:
        efficient_attention(query, query, query, bias)
    assert tally.moved.total() == moved


@pytest.mark.parametrize(("row", "precision", "fused"), [("8", "bf16", True), ("14", "fp16", False)])
def test_a_step_is_counted_on_its_card_s_paths(tmp_path, row, precision, fused):
    count = count_step(ROWS[row].case([], tmp_path, 1, toy=True))
    assert (count["paths"][0], "fused attention" in count["paths"]) == (precision, fused)
    assert count["moved"] > count["kept"] > 0
    assert not list(tmp_path.rglob("*.safetensors"))
    if row == "8":  # Each pass reads 4.5 bits a weight and writes 16. The first layer's input needs no gradient.
        layer, first = 3 * 64 * 256 + 2 * 64 * (64 + 32), 64 * (64 + 2 * 32)
        assert count["operators"]["dequantize_4bit"] == (2 * 3 * layer - first) * 20.5 / 8


def test_a_frozen_base_is_held_in_half_precision_as_on_a_card(tmp_path):
    work = Workload(ROWS["7"].case([], tmp_path, 1, toy=True), weights=False)
    with fake_engine(work, Tally()) as engine:
        backbone = engine.regressor.backbone
    assert {each.dtype for each in backbone.parameters() if each.dim() > 1 and not each.requires_grad} == {
        torch.bfloat16
    }
