import numpy as np
import pytest
import torch
from torch.nn import functional

from finetune.config.probes import MLP, Head
from finetune.errors import UserError
from finetune.probes.fit import fit_head
from finetune.probes.ridge import Labels
from finetune.probes.span_mlp import Scorer, cross_entropy
from finetune.probes.stored_heads import Inputs, apply_head

ROWS = np.arange(30)


def inputs():
    random = np.random.default_rng(0)
    starts = random.integers(100, size=(30, 4, 1))
    return Inputs(random.normal(size=(30, 4, 5)), random.normal(size=(30, 2)), np.dstack([starts, starts + 4]))


def fit(settings, weights=None):
    labels = Labels(np.eye(4)[ROWS % 4, :3], np.ones(30) if weights is None else weights, ROWS)
    return fit_head(Head("span_mlp", mlp=settings), inputs(), ROWS, labels, np.random.default_rng(0))


@pytest.mark.parametrize("hidden", [[], [7], [7, 3]])
def test_the_stored_arrays_give_what_the_torch_module_gives(hidden):
    arrays = fit(MLP(hidden=hidden))
    scorer = Scorer(len(arrays["mean"]), 8, MLP(hidden=hidden)).eval()
    scorer.load_state_dict({name: torch.from_numpy(arrays[name]) for name in scorer.state_dict()})
    expected = scorer(torch.tensor(inputs().scaled("span_mlp", ROWS, arrays)).float()).exp().detach()
    np.testing.assert_allclose(apply_head("span_mlp", arrays, inputs(), ROWS), expected[:, :3], atol=1e-6)


def test_swapping_candidates_swaps_their_probabilities():
    arrays, given, order = fit(MLP()), inputs(), [0, 3, 2, 1]
    swapped = Inputs(given.embeddings[:, order], given.features, given.offsets[:, order])
    first, second = (apply_head("span_mlp", arrays, each, ROWS) for each in (given, swapped))
    np.testing.assert_allclose(first, second[:, ::-1])


def test_the_loss_is_cross_entropy_over_the_answers_that_the_labels_allow():
    scores = torch.randn(5, 3, generator=torch.Generator().manual_seed(0)).log_softmax(1)
    losses = cross_entropy(scores, torch.tensor([[1, 0], [0, 1], [0, 0], [1, np.nan], [0, np.nan]]))
    torch.testing.assert_close(
        losses[:4], functional.nll_loss(scores[:4], torch.tensor([0, 1, 2, 0]), reduction="none")
    )
    torch.testing.assert_close(losses[4], -scores[4, 1:].exp().sum().log())


def test_row_weights_pull_the_prediction():
    even, heavy = (fit(MLP(lr=0.01), weights) for weights in (None, np.where(ROWS % 4 == 0, 50.0, 1.0)))
    first = [apply_head("span_mlp", arrays, inputs(), ROWS)[:, 0].mean() for arrays in (even, heavy)]
    assert first[1] > first[0] + 0.05


def test_a_fit_is_seeded_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    first = fit(MLP())
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    np.testing.assert_array_equal(first["score.weight"], fit(MLP())["score.weight"])


def test_a_fit_that_diverges_says_so():
    with pytest.raises(UserError, match=r"Lower head\.mlp\.lr"):
        fit(MLP(lr=1e30))
