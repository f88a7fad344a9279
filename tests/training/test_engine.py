"""One step: its gradient, its update and what it does when memory runs out."""

import copy

import numpy as np
import pytest
import torch

from finetune.config.training import Perturbation, Pseudo, Train
from finetune.errors import UserError
from finetune.runtime.device import Compute
from finetune.runtime.processes import owners
from finetune.training.optimizer import Optimizer, perturb
from finetune.training.schedule import Plan, rate_at
from finetune.training.trainable import ParameterGroup
from tests import tiny

ROWS = np.arange(9)


def gradient(engine):
    engine.optimizer.sums.zero_()
    engine.gradients(ROWS, (0,))
    return engine.optimizer.sums.clone()


@pytest.mark.parametrize(
    ("family", "loss"), [*((family, "mse") for family in tiny.FAMILIES), ("bert", "mcrmse"), ("bert", "bce")]
)
def test_the_token_budget_does_not_change_the_gradient(engine, family, loss):
    rows = tiny.table(longest=100).assign(weight=np.arange(40) % 3 + 1)
    rows.loc[::3, "size"] = np.nan
    made = engine(f"loss={loss}", family=family, train=rows, weight="weight")
    whole = gradient(made)
    for made.gradients.budget in (1, 150):
        torch.testing.assert_close(gradient(made), whole, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", ["deberta-v2", "modernbert"])
def test_gradient_checkpointing_keeps_the_gradient_with_dropout_on(engine, family):
    plain, lean = (
        engine("model.dropout=0.2", f"model.gradient_checkpointing={on}", family=family) for on in (False, True)
    )
    torch.testing.assert_close(gradient(lean), gradient(plain))


@pytest.mark.parametrize("family", ["deberta-v1", "deberta-v2", "deberta-v3", "roberta", "modernbert", "llama"])
@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_frozen_layers_run_once_and_give_the_same_gradient(engine, family, adapter):
    options = {"family": family, "train": tiny.table(longest=100), "adapter": adapter}
    stored, plain = (engine("model.freeze_layers=2", f"fast={fast}", **options) for fast in ("auto", "off"))
    assert plain.gradients.stored is None
    stored.regressor.backbone.layers[1] = None
    torch.testing.assert_close(gradient(stored), gradient(plain), atol=1e-5, rtol=1e-5)


def test_layers_above_those_pooled_are_not_trained(engine):
    layers = engine("pooling.layers=[2]").regressor.backbone.layers
    assert [any(each.requires_grad for each in layer.parameters()) for layer in layers] == [True, True, False]


def test_states_are_not_stored_when_dropout_changes_them(engine):
    assert engine("model.freeze_layers=2", "model.dropout=0.1").gradients.stored is None


def test_running_out_of_memory_gives_up_speed_and_keeps_the_gradient(engine, capsys):
    made = engine("loss=mcrmse")
    whole, backbone, room = gradient(made), made.regressor.backbone, 100

    def limit(module, inputs):
        if len(inputs[0].ids) > room * (10 if backbone.checkpointing else 1):
            raise torch.OutOfMemoryError

    backbone.register_forward_pre_hook(limit)
    for room, said in ((100, "token budget"), (10, "gradient checkpointing")):  # noqa: B007
        torch.testing.assert_close(gradient(made), whole, atol=1e-5, rtol=1e-5)
        assert said in capsys.readouterr().out
    room = 1
    with pytest.raises(UserError, match=r"train\.max_length"):
        gradient(made)


def test_rates_fall_layer_by_layer_and_only_matrices_decay(engine):
    made = engine(
        "train.lr=1", "train.layer_decay=0.5", "train.head_lr=3", "train.weight_decay=0.1", family="deberta-v3"
    )
    settings = {each: (group.lr, group.weight_decay) for group in made.optimizer.groups for each in group.parameters}
    found = {
        name.removeprefix("backbone.model."): settings.get(each) for name, each in made.regressor.named_parameters()
    }
    assert found["encoder.layer.2.output.dense.weight"] == (1, 0.1)
    assert found["encoder.layer.1.output.dense.bias"] == (0.5, 0)
    assert found["encoder.rel_embeddings.weight"] == (0.125, 0.1)
    assert found["embeddings.word_embeddings.rows"] == (0.125, 0)
    assert found["embeddings.word_embeddings.table.weight"] is None
    assert found["head.output.weight"] == (3, 0.1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_update_is_adamw_after_unscaling_and_clipping(precision):
    torch.manual_seed(0)
    ours = torch.nn.Linear(5, 3)
    theirs = copy.deepcopy(ours)
    groups = [ParameterGroup(0.1, 0.3, [ours.weight]), ParameterGroup(0.01, 0.0, [ours.bias])]
    optimizer = Optimizer(groups, 2.0, Compute(precision, device=torch.device("cpu")))
    reference = torch.optim.AdamW(
        [
            {"params": [theirs.weight], "lr": 0.05, "weight_decay": 0.3},
            {"params": [theirs.bias], "lr": 0.005, "weight_decay": 0},
        ]
    )
    for size in (0.1, 10.0, 1.0):
        inputs = torch.randn(4, 5) * size
        ours(inputs).square().mean().backward(optimizer.loss_scale)
        assert optimizer.step(0.5).isfinite()
        theirs(inputs).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 2.0)
        reference.step()
        reference.zero_grad()
        # An overflow skips its step. Only under fp16 is that expected, and the scale falls.
        scale = optimizer.loss_scale.item()
        ours.bias.grad[0] = torch.inf
        assert optimizer.step(0.5).isfinite() == (precision == "fp16")
        assert optimizer.loss_scale == (scale / 2 if precision == "fp16" else 1)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_an_adversarial_step_uses_the_gradient_at_the_perturbed_weights(engine):
    made, reference = (engine("train.awp.rate=0.01", "train.awp.bound=0.1", "train.epochs=2") for _ in range(2))
    made.gradients.budget = 40
    before, clean = made.optimizer.weights.clone(), gradient(reference)
    perturb(reference._matrices, Perturbation(0.01, 0.1))
    assert ((reference.optimizer.weights - before).abs() <= 0.1001 * before.abs()).all()
    perturbed = gradient(reference)
    assert perturbed[-1] > clean[-1]
    assert made.step(ROWS, 0, rate=0.0, adversarial=True).item() == pytest.approx(clean[-1].item(), rel=1e-5)
    assert torch.equal(made.optimizer.weights, before)
    clipped = perturbed[:-1] / perturbed[:-1].norm().clamp(min=1)
    torch.testing.assert_close(made.optimizer.mean, 0.1 * clipped, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(("schedule", "halfway"), [("linear", 0.5), ("cosine", 0.5), ("polynomial", 0.125)])
def test_schedules(schedule, halfway):
    rates = [rate_at(step, 100, Train(schedule=schedule, warmup=0.2)) for step in range(100)]
    assert (rates[9], rates[20], rates[60]) == pytest.approx((0.5, 1, halfway))
    assert 0 < rates[-1] < 0.02


def test_a_plan_covers_each_row_once_an_epoch_and_resumes_anywhere():
    settings = Train(epochs=2, batch_size=4, evals_per_epoch=2, awp=Perturbation(rate=1))
    plan = Plan(np.arange(10), np.arange(10, 15), settings, Pseudo(stage="first"), (0,))
    steps = list(plan.steps())
    assert len(steps) == len(plan) == 8
    epochs = [np.concatenate([step.rows for step in part]).tolist() for part in (steps[:2], steps[2:5], steps[5:])]
    assert [sorted(each) for each in epochs] == [[*range(10, 15)], [*range(10)], [*range(10)]]
    assert epochs[1] != epochs[2]
    assert [step.number for step in steps if step.evaluate] == [4, 5, 7, 8]
    assert [step.number for step in steps if step.adversarial] == [6, 7, 8]
    assert [step.rows.tolist() for step in plan.steps(3)] == [step.rows.tolist() for step in steps[3:]]


def test_workers_get_nearly_equal_costs():
    costs = np.random.default_rng(0).integers(50, 1500, 32)
    loads = np.bincount(owners(costs, 4), costs)
    assert loads.max() < 1.03 * loads.mean()
