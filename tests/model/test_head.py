import copy
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional
from transformers import BertConfig, LlamaConfig, XLNetConfig

from finetune.config.data import Data
from finetune.config.parse import parse
from finetune.config.training import Pooling
from finetune.data.batch import Batcher
from finetune.data.encode import encode
from finetune.errors import UserError
from finetune.model.head import FEATURE_VOLUME, Head
from tests import tiny
from tests.model.shipped import group

WIDTH, DEPTH, TARGETS = 6, 4, 3
TEXTS = ["", "clear", "no end to the story", " \n\n ", "...", *tiny.table(5).text]
ROWS = pd.DataFrame({"text": TEXTS, "other": ["", "the idea. a point", *TEXTS[:1:-1]]})
SHIPPED = group("pooling")
STAGES = itertools.product(["word", "sentence", "paragraph"], ["mean", "attention"], ["mean", "attention", "lstm"])
# A stock head takes no features or parts. tests/exporting compares it with the stock classes themselves.
POOLINGS = (
    {name: each for name, each in SHIPPED.items() if name != "stock"}
    | {f"{u}-{i}-{o}": SHIPPED["two_stage"] | {"unit": u, "inner": i, "outer": o} for u, i, o in STAGES}
    | {"all-layers": SHIPPED["attention"] | {"layers": "all", "mix": "learned"}}
)


def make_head(settings, features=0, targets=TARGETS, family=BertConfig):
    torch.manual_seed(0)
    return Head(parse(Pooling, settings), width=WIDTH, depth=DEPTH, outputs=targets, features=features, family=family())


def attend(scorer, values):
    weights = (torch.tanh(scorer[0](values)) @ scorer[2].weight.T).softmax(0)
    return weights.T @ values


def two_stage(pooling, hidden, units):
    groups = [hidden[[each == unit for each in units]] for unit in dict.fromkeys(units)]
    vectors = torch.stack([attend(pooling.inner, each)[0] if pooling.inner else each.mean(0) for each in groups])
    if pooling.lstm:
        vectors = torch.cat([vectors, pooling.lstm(vectors)[0]], 1)
    return attend(pooling.outer, vectors)[0] if pooling.outer else vectors.mean(0)


ONE_TEXT = {
    "MeanPooling": lambda _, hidden, units: hidden.mean(0),
    "MaxPooling": lambda _, hidden, units: hidden.amax(0),
    "ClsPooling": lambda _, hidden, units: hidden[0],
    "LastPooling": lambda _, hidden, units: hidden[-1],
    "AttentionPooling": lambda pooling, hidden, units: attend(pooling.scorer, hidden)[0],
    "PerTargetPooling": lambda pooling, hidden, units: attend(pooling.scorer, hidden),
    "TwoStagePooling": two_stage,
}


def reference(head, table, encoded, row, part, features):
    """One text's outputs and pooled vector, where a token's state in each layer is its row of `table`."""
    tokens = range(encoded.offsets[row], encoded.offsets[row + 1])
    parts = encoded.arrays["part"]
    if part is not None or head.unit:
        tokens = [each for each in tokens if parts[each] in ([0, 1] if part is None else [0])] or tokens[:1]
    states = [table[layer, encoded.ids[tokens].tolist()] for layer in head.layers]
    if head.layers != [DEPTH]:
        states = [functional.layer_norm(each, [WIDTH]) for each in states]
    mixed = head.mix is not None and sum(w * each for w, each in zip(head.mix.softmax(0), states, strict=True))
    units = [(parts[each], encoded.arrays[head.unit][each]) for each in tokens] if head.unit else None
    pooled = ONE_TEXT[type(head.pooling).__name__](
        head.pooling, torch.cat(states, 1) if head.mix is None else mixed, units
    )
    extra = head.features(torch.tensor(features, dtype=torch.float32)) * FEATURE_VOLUME
    outputs = [head.output(torch.cat([each, extra]))[index] for index, each in enumerate(pooled.expand(TARGETS, -1))]
    return torch.stack(outputs), pooled.flatten()


@pytest.mark.parametrize(
    ("family", "columns", "part", "window"),
    [("bert", ["text", "other"], None, None), ("bert", ["text", "other"], "text", 16), ("llama", ["text"], None, 16)],
)
@pytest.mark.parametrize("name", POOLINGS)
def test_a_batch_gives_each_text_what_plain_code_gives_it_alone(name, family, columns, part, window):
    head, tokenizer = make_head(POOLINGS[name], features=2), tiny.tokenizer(family)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    table = torch.randn(DEPTH + 1, len(tokenizer), WIDTH, requires_grad=True)
    encoded = encode(ROWS, Data(text=columns), tokenizer, 64, arrays=[head.unit] if head.unit else [])
    random = np.random.default_rng(0)
    features, rows = random.normal(size=(len(ROWS), 2)), random.permutation(len(ROWS))
    batch = Batcher(encoded, features=features, window=window, part=part, unit=head.unit).batch(rows, "cpu")

    found = head([table[layer, batch.ids] for layer in head.layers], batch)
    alone = [reference(head, table, encoded, row, part, features[row]) for row in rows]
    expected = tuple(torch.stack(each) for each in zip(*alone, strict=True))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert found[1].shape == (len(rows), head.pooled_width)
    gradients = [torch.autograd.grad(each[0].sin().sum(), [table, *head.parameters()]) for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def batch_and_states(head, device="cpu", features=None):
    encoded = encode(ROWS, Data(text=["text"]), tiny.tokenizer(), 64, arrays=[head.unit] if head.unit else [])
    batch = Batcher(encoded, features=features, unit=head.unit).batch(np.arange(len(ROWS)), device)
    torch.manual_seed(1)
    return [torch.randn(len(batch.ids), WIDTH).to(device, non_blocking=True) for _ in head.layers], batch


@pytest.mark.parametrize("name", SHIPPED)
def test_heads_stay_in_float32_and_survive_huge_states(name):
    head = make_head(SHIPPED[name])
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=30)
    states, batch = batch_and_states(head)
    states = [(each * 1e4).bfloat16() for each in states]
    with torch.autocast("cpu", torch.bfloat16):
        outputs, _ = head(states, batch)
    assert outputs.isfinite().all()
    assert torch.equal(outputs, head([each.float() for each in states], batch)[0])


@pytest.mark.cuda
@pytest.mark.parametrize("name", SHIPPED)
def test_a_gpu_gives_the_same_outputs_with_no_wait(name):
    head = make_head(SHIPPED[name])
    on_gpu = copy.deepcopy(head).cuda()
    on_gpu(*batch_and_states(head, "cuda"))[0].sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs, pooled = on_gpu(*batch_and_states(head, "cuda"))
        outputs.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(pooled.cpu(), head(*batch_and_states(head))[1], atol=2e-3, rtol=0)  # cuDNN uses TF32.


@pytest.mark.parametrize("scaling", ["standard", "range"])
def test_scaling_is_exact_starts_at_the_mean_and_is_saved(scaling):
    random = np.random.default_rng(0)
    prices, tiny_steps = random.uniform(5_000, 500_000, 50), 1e9 + random.normal(size=50)
    labels = np.stack([prices, tiny_steps, np.full(50, 0.1), np.full(50, np.nan)], axis=1)
    labels[::7, 0] = np.nan
    fitted, head = make_head({}, targets=4), make_head({}, targets=4)
    fitted.fit_scaling(labels, None, scaling)
    head.load_state_dict(fitted.state_dict())

    scaled = head.scale_labels(labels)
    assert np.array_equal(np.isnan(scaled), np.isnan(labels))
    ends = (np.nanmin, np.nanmax) if scaling == "range" else (np.nanmean, np.nanstd)
    np.testing.assert_allclose([each(scaled[:, :2], axis=0) for each in ends], [[0, 0], [1, 1]], atol=1e-6)
    outputs = torch.tensor(scaled).logit() if scaling == "range" else torch.tensor(scaled)
    np.testing.assert_allclose(head.to_units(outputs), labels, rtol=1e-12)

    start = head.to_units(head(*batch_and_states(head))[0]).detach().numpy()
    assert (abs(start[:, :2] - np.nanmean(labels[:, :2], axis=0)) < 0.1 * np.nanstd(labels[:, :2], axis=0)).all()
    assert (start[:, 2:] == [0.1, 0]).all()


def test_features_act_in_any_units_and_empty_or_constant_ones_do_no_harm():
    def outputs(training, features):
        head = make_head({}, features=3)
        head.fit_scaling(np.zeros((len(training), TARGETS)), training, "standard")
        return head(*batch_and_states(head, features=features))[0]

    size = np.arange(len(ROWS), dtype=float) - 4.5
    plain = np.stack([size, np.full_like(size, 0.1), np.full_like(size, np.nan)], axis=1)
    assert (outputs(plain, plain) != outputs(plain, -plain)).all()
    torch.testing.assert_close(outputs(plain * 3 + 1e10, plain * 3 + 1e10), outputs(plain, plain))
    assert torch.equal(outputs(plain, np.nan_to_num(plain) + np.array([0, 1e6, 1e6])), outputs(plain, plain))
    assert torch.equal(outputs(plain, plain * np.nan), outputs(plain, plain * 0))


@pytest.mark.parametrize("rate", [1e-4, 1e-3])
def test_a_telling_feature_is_learned_in_a_short_run(rate):
    head, features = make_head({}, features=1, targets=1), np.linspace(0, 5e4, len(ROWS))[:, None]
    head.fit_scaling(features, features, "standard")
    inputs, labels = batch_and_states(head, features=features), torch.tensor(head.scale_labels(features))
    optimizer = torch.optim.Adam(head.parameters(), rate)
    for _ in range(200):
        optimizer.zero_grad()
        (loss := (head(*inputs)[0] - labels).square().mean()).backward()
        optimizer.step()
    assert loss < 0.05


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": [5]}, "has 4 layers"),
        ({"layers": [-6]}, "has 4 layers"),
        ({"layers": []}, "List layers"),
        ({"layers": [4, -1]}, "twice"),
        ({"mix": "learned"}, "does nothing"),
        (SHIPPED["stock"] | {"layers": [-2]}, "no place for pooling.layers"),
        (SHIPPED["stock"] | {"part": "text"}, "no place for pooling.part"),
        ({"hidden": 8}, "not an option of MeanPooling"),
        (SHIPPED["attention"] | {"hiden": 8}, 'Did you mean "hidden"'),
        (SHIPPED["attention"] | {"width": 8}, "not an option"),
        (SHIPPED["attention"] | {"hidden": 0.5}, "whole number"),
        (SHIPPED["two_stage"] | {"unit": "sentences"}, 'Did you mean "sentence"'),
        (SHIPPED["two_stage"] | {"inner": "lstm"}, "pooling.inner"),
        (SHIPPED["two_stage"] | {"inner": "mean", "hidden": 8}, "does nothing"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        make_head(settings)


def test_a_stock_head_refuses_what_its_class_cannot_hold():
    with pytest.raises(UserError, match=r"no place for data\.features"):
        make_head(SHIPPED["stock"], features=1)
    with pytest.raises(UserError, match="head of xlnet models"):
        make_head(SHIPPED["stock"], family=XLNetConfig)
    years = np.array([[1990.0], [2010.0]])
    head = make_head(SHIPPED["stock"], targets=1, family=LlamaConfig)
    with pytest.raises(UserError, match="no bias"):
        head.fit_scaling(years, None, "standard")
    head.fit_scaling(years - 1980, None, "standard")
    assert head.to_units(torch.tensor([[0.0], [2.0]])).tolist() == [[0], [20]]
