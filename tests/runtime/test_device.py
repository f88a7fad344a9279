import pytest
import torch

from finetune.errors import UserError
from finetune.runtime.device import Compute

BUILD = ["sm_75", "sm_80", "sm_90a", "sm_100"]


def on_card(monkeypatch, capability, build):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some Card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: build)
    return Compute(device=torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("capability", "build"), [((6, 0), [*BUILD, "compute_100"]), ((7, 0), BUILD), ((12, 0), BUILD)]
)
def test_a_card_that_torch_was_not_built_for_is_refused(monkeypatch, capability, build):
    with pytest.raises(UserError, match=r"Some Card.*built for 7\.5, 8\.0, 9\.0, 10\.0\."):
        on_card(monkeypatch, capability, build)


@pytest.mark.parametrize(
    ("capability", "build", "precision"),
    [
        ((7, 5), BUILD, "fp16"),
        ((8, 9), BUILD, "bf16"),
        ((9, 0), BUILD, "bf16"),
        ((12, 0), [*BUILD, "compute_100"], "bf16"),
        ((9, 4), ["gfx942"], "bf16"),
    ],
)
def test_a_card_with_code_of_its_generation_or_with_ptx_runs(monkeypatch, capability, build, precision):
    assert on_card(monkeypatch, capability, build).precision == precision
