import math
from itertools import pairwise

import numpy as np
import pytest
import torch

from finetune.config.data import Data
from finetune.config.parse import parse
from finetune.config.training import Loss
from finetune.data.batch import Batcher
from finetune.data.encode import encode
from finetune.errors import UserError
from finetune.model import losses
from finetune.model.objective import Objective, cluster_labels, target_weights
from finetune.tasks import TASKS, Task
from tests import tiny
from tests.model.shipped import group

LOSSES, TARGETS = group("loss"), ["a", "b", "c"]
BATCHER = Batcher(encode(tiny.table(12), Data(text=["text"]), tiny.tokenizer(), 8))
_random = np.random.default_rng(0)
LABELS = np.where(_random.random((12, 3)) < 0.3, np.nan, _random.random((12, 3)))
LABELS[0], LABELS[1] = np.nan, [0.2, np.nan, 0.9]
WEIGHTS, CLASSES, TRAIN = _random.uniform(0.5, 4, 12), np.array([-1, 0, 1, 2, -1, 3] * 2), np.arange(10)

ONE_CELL = {
    "MSE": lambda output, label: (output - label) ** 2,
    "MCRMSE": lambda output, label: (output - label) ** 2,
    "L1": lambda output, label: abs(output - label),
    "SmoothL1": lambda output, label: gap**2 / 2 if (gap := abs(output - label)) < 1 else gap - 0.5,
    "BCE": lambda output, label: -label * output.sigmoid().log() - (1 - label) * (1 - output.sigmoid()).log(),
    "Margin": lambda output, label: label * max(1 - output, 0 * output) + (1 - label) * max(1 + output, 0 * output),
}
ONE_CELL |= {"Huber": ONE_CELL["SmoothL1"], "BradleyTerry": ONE_CELL["BCE"]}


def one_cell(name, outputs, row, target):
    output, label = outputs[row, target], LABELS[row, target]
    if name == "CrossEntropy":
        return -3 * label * (output - outputs[row].logsumexp(0))
    if name == "Ordinal":
        grades = pairwise(sorted(set(LABELS[TRAIN, target][~np.isnan(LABELS[TRAIN, target])])))
        return sum(
            (b - a) * ONE_CELL["BCE"](2.5 * (output - (a + b) / 2).double(), float(label > a)) for a, b in grades
        ).float()
    return ONE_CELL[name](output, label)


def one_minus_correlation(outputs, rows, target):
    pair = torch.stack([outputs[rows, target], torch.tensor(LABELS[rows, target], dtype=torch.float32)])
    weights = torch.tensor(WEIGHTS[rows] / WEIGHTS[rows].sum(), dtype=torch.float32)
    moments = torch.cov(pair.clone(), correction=0, aweights=weights)
    return 1 - moments[0, 1] / (moments.diagonal() + 1e-3).prod().sqrt() + 0.1 * weights @ pair.diff(dim=0)[0] ** 2


def prepared(settings, device="cpu"):
    torch.manual_seed(0)
    loss = parse(Loss, settings | {"weights": [1, 2, 3]})
    task = TASKS[getattr(getattr(losses, loss._target_.rpartition(".")[2]), "task", "regression")]
    objective = Objective(loss, task(TARGETS), 5, classes=4).to(device)
    objective.prepare(LABELS, WEIGHTS, TRAIN, CLASSES, 0, device)
    return objective, *((torch.randn(12, size) * 2).to(device).requires_grad_() for size in (3, 5))


def share(objective, outputs, pooled, rows, step, errors=None):
    batch = BATCHER.batch(np.array(rows), outputs.device)
    totals = objective.totals(np.array(step))
    return objective(outputs[batch.row_index], pooled[batch.row_index], batch, totals, errors)


def reference(objective, outputs, pooled, step, settings):
    name, weights = type(objective.loss).__name__, WEIGHTS / WEIGHTS[TRAIN].mean()
    columns = {
        weight: [
            row if name == "Pearson" else weights[row] * one_cell(name, outputs, row, target)
            for row in step
            if not np.isnan(LABELS[row, target])
        ]
        for target, weight in enumerate([0.5, 1, 1.5])
    }
    if name == "MCRMSE":
        terms = [weight * (sum(cells) / len(cells)).sqrt() for weight, cells in columns.items() if cells]
    elif name == "Pearson":
        pairs = enumerate(columns.items())
        terms = [weight * one_minus_correlation(outputs, rows, target) for target, (weight, rows) in pairs if rows]
    else:
        terms = [weight * cell for weight, cells in columns.items() for cell in cells]
    loss, arcface = sum(terms) / len(terms), parse(Loss, settings).arcface
    if not arcface.share:
        return loss
    texts = []
    for row in (row for row in step if CLASSES[row] >= 0):
        cosines = list(torch.cosine_similarity(pooled[row], objective.arcface.centres))
        cosines[CLASSES[row]] = (cosines[CLASSES[row]].acos() + arcface.margin).cos()
        surprise = -(arcface.scale * torch.stack(cosines)).log_softmax(0)
        texts.append(
            weights[row] * ((1 - arcface.smoothing) * surprise[CLASSES[row]] + arcface.smoothing * surprise.mean())
        )
    return (1 - arcface.share) * loss + arcface.share * sum(texts) / len(texts)


def with_gradients(loss, objective, *inputs):
    return loss, *torch.autograd.grad(loss, [*inputs, *objective.parameters()], materialize_grads=True)


@pytest.mark.parametrize("passes", [[[1]], [[3, 0, 8, 1, 4, 7]], [[3], [0], [8, 1, 4], [7, 9]]], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_the_passes_shares_add_up_to_the_plain_loss_and_gradient(name, passes):
    objective, outputs, pooled = prepared(LOSSES[name])
    step, errors = [row for rows in passes for row in rows], None
    if objective.needs_errors and len(passes) > 1:
        with torch.no_grad():
            errors = sum(objective.errors(outputs[rows], BATCHER.batch(np.array(rows), "cpu")) for rows in passes)
    found = sum(share(objective, outputs, pooled, rows, step, errors) for rows in passes)
    expected = reference(objective, outputs, pooled, step, LOSSES[name])
    torch.testing.assert_close(
        *(with_gradients(each, objective, outputs, pooled) for each in (found, expected)),
        atol=1e-3 if name == "pearson" else 1e-5,
        rtol=1e-5,
    )


@pytest.mark.parametrize("name", LOSSES)
def test_no_labels_give_no_gradient_and_a_perfect_fit_a_finite_one(name):
    objective, outputs, pooled = prepared(LOSSES[name])
    unlabelled = with_gradients(share(objective, outputs, pooled, [0], [0]), objective, outputs, pooled)
    assert not any(each.any() for each in unlabelled)
    outputs = torch.tensor(np.nan_to_num(LABELS), dtype=torch.float32, requires_grad=True)
    if objective.arcface:
        pooled = objective.arcface.centres[CLASSES].detach().requires_grad_()
    perfect = with_gradients(share(objective, outputs, pooled, TRAIN, TRAIN), objective, outputs, pooled)
    assert all(each.isfinite().all() for each in perfect)


@pytest.mark.cuda
@pytest.mark.parametrize("name", LOSSES)
def test_a_gpu_gives_the_same_loss_with_no_wait(name):
    on_gpu = prepared(LOSSES[name], "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = share(*on_gpu, TRAIN, TRAIN)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(loss.cpu(), share(*prepared(LOSSES[name]), TRAIN, TRAIN), atol=1e-4, rtol=1e-4)


def test_arcface_never_rewards_moving_away_from_the_class():
    arcface = Objective(
        parse(Loss, {"arcface": {"share": 0.3, "margin": 0.5, "smoothing": 0}}), Task(["a"]), 3, 2
    ).arcface
    arcface.centres.data = torch.tensor([[1.0, 0, 0], [0, 0, 1]])
    angles = torch.linspace(0.5, math.pi, 50)
    losses = arcface(torch.stack([angles.cos(), angles.sin(), angles * 0], 1), torch.zeros(50, dtype=torch.int64))
    assert (losses.diff() > 0).all()


@pytest.mark.parametrize("noise", [0, 0.01])
def test_classes_are_clusters_of_the_training_rows_alone(noise):
    truth = np.arange(60) % 3
    labels = truth[:, None] + np.random.default_rng(0).normal(0, noise, (60, 2))
    labels[0], labels[50:] = np.nan, 1000
    classes = cluster_labels(labels, np.arange(50), 3, seed=0)
    assert classes[0] == -1 and (classes[50:] == -1).all()
    assert len(set(zip(classes[1:50], truth[1:50], strict=True))) == len(set(classes[1:50])) == 3


def test_target_weights_have_a_mean_of_one():
    assert target_weights({"c": 4}, TARGETS).tolist() == target_weights([2, 2, 8], TARGETS).tolist() == [0.5, 0.5, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": [1, 2]}, "2 values for 3 targets"),
        ({"weights": {"d": 1}}, "not a target or a class"),
        ({"weights": [0, 0, 0]}, "above 0"),
        ({"weights": [1, -1, 1]}, "0 or more"),
        ({"beta": 1}, "not an option of MSE"),
        (LOSSES["smooth_l1"] | {"beta": "big"}, "loss.beta"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Objective(parse(Loss, settings), Task(TARGETS), 5)


def test_a_fold_with_no_weight_is_refused():
    with pytest.raises(UserError, match=r"data\.weight"):
        Objective(Loss(), Task(TARGETS), 5).prepare(LABELS, WEIGHTS * 0, TRAIN, None, 0, "cpu")
