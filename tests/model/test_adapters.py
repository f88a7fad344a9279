import logging
import shutil

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModel
from transformers.pytorch_utils import Conv1D

import finetune
from finetune.config.training import Adapter
from finetune.inference.predictor import PredictOptions
from finetune.model.adapters import Lora
from finetune.model.backbones.source import BackboneSource
from finetune.model.fp8 import Fp8Linear, hold_in_fp8
from finetune.training.fine_tuned import FineTunedPredictor
from tests import tiny


def test_plain_lora_says_nothing_of_four_bit_kernels(tmp_path, monkeypatch, caplog):
    """bitsandbytes warns once, as peft imports it, and only on some CPUs. So the warning is played here."""
    logger, adapt = logging.getLogger("bitsandbytes.backends.cpu.ops"), peft.get_peft_model

    def warn_and_adapt(*arguments):
        logger.warning("Failed to load CPU gemm_4bit_forward")
        return adapt(*arguments)

    monkeypatch.setattr(peft, "get_peft_model", warn_and_adapt)
    source = BackboneSource(tiny.save_backbone(tmp_path))
    Lora(AutoModel.from_pretrained(tmp_path), source, Adapter(kind="lora"), 0)
    logger.warning("Later warnings are heard")
    assert [each.message for each in caplog.records if each.name == logger.name] == ["Later warnings are heard"]


@pytest.mark.parametrize("family", ["qwen2", "deberta-v1", "albert"])
def test_an_fp8_run_reloads_and_peft_opens_its_adapter_over_the_original_base(trained, backbone, family):
    test = tiny.table(5, seed=1)
    run = trained("adapter=fp8", "train.lr=1e-2", family=family, test=test, train=tiny.table(16))
    np.testing.assert_allclose(finetune.load(run.path).predict(test)["score"], run.submission["score"], rtol=1e-5)
    ours = FineTunedPredictor(run, PredictOptions())._regressor("fold-0", 0, 1).backbone
    assert {each.weight.dtype for each in ours.modules() if isinstance(each, Fp8Linear)} == {torch.int8}
    theirs = peft.PeftModel.from_pretrained(AutoModel.from_pretrained(backbone(family)), run.path / "fold-0/adapter")
    batch = tiny.batcher(ours.source).batch(np.arange(1), "cpu")
    found, expected = ours(batch, [3])[0], theirs(input_ids=batch.ids[None]).last_hidden_state[0]
    with theirs.disable_adapter():
        unadapted = theirs(input_ids=batch.ids[None]).last_hidden_state[0]
    assert (found - expected).norm() < min(0.1 * expected.norm(), (found - unadapted).norm())


def test_an_fp8_runs_bundle_predicts_without_the_run_or_its_base(trained, backbone, tmp_path):
    test, base = tiny.table(5, seed=1), shutil.copytree(backbone("qwen2"), tmp_path / "base")
    run = trained("adapter=fp8", "train.lr=1e-2", f"model.backbone={base}", test=test, train=tiny.table(16))
    expected, bundle = run.submission["score"], finetune.export(run, out=tmp_path / "bundle")
    for folder in (base, run.path):
        shutil.rmtree(folder)
    np.testing.assert_allclose(finetune.load(bundle).predict(test)["score"], expected, rtol=1e-5)


@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(24, 10), lambda: Conv1D(10, 24)])
def test_an_fp8_layer_is_near_the_original_whatever_the_size_of_a_row_and_keeps_no_weight(make):
    torch.manual_seed(0)
    layer = torch.nn.Sequential(make()).requires_grad_(False)
    by_output = layer[0].weight.T if isinstance(layer[0], Conv1D) else layer[0].weight
    by_output *= torch.tensor([0, *np.logspace(-4, 4, 9)])[:, None]
    inputs, kept = torch.randn(200, 24, requires_grad=True), []
    expected = layer(inputs)
    hold_in_fp8([layer], torch.device("cpu"))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.shape) or each, lambda each: each):
        found = layer(inputs)
    assert ((found - expected).norm(dim=0) <= 0.05 * expected.norm(dim=0)).all()
    assert (24, 10) not in kept and (10, 24) not in kept
    ours, theirs = (torch.autograd.grad(each.sum(), inputs)[0] for each in (found, expected))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
