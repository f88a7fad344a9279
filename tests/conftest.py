import gc
from functools import cache
from itertools import count

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """`backbone(family, **config)` is the folder of a tiny random model with its tokenizer."""

    @cache
    def folder(family="bert", **changes):
        return tiny.save_backbone(tmp_path_factory.mktemp(family), family, **changes)

    return folder


@pytest.fixture(scope="session", autouse=True)
def embedding_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_EMBEDDINGS", str(tmp_path_factory.mktemp("embeddings")))
        yield


@pytest.fixture(scope="session", autouse=True)
def wandb_offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Every run ends with a full collection, which would otherwise walk all that the libraries have imported."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def settings(backbone, tmp_path):
    """`settings(*overrides, **values)` is the config of a short two-fold run on `tiny.table()`, in its own folder."""
    from finetune import api

    outs = (tmp_path / f"run-{number}" for number in count())

    def compose(*overrides, family="bert", **values):
        usual = {"train": tiny.table(), "id": "id", "text": "text", "targets": ["score", "size"], "out": next(outs)}
        short = {
            "model.backbone": backbone(family),
            "cv.folds": 2,
            "train.epochs": 1,
            "train.lr": 1e-3,
            "train.head_lr": 1e-3,
        }
        named = {each.partition("=")[0] for each in overrides}
        values = {
            key: value for key, value in (usual | short | values).items() if key not in named and value is not None
        }
        return api.compose("train", overrides, **values)

    return compose


@pytest.fixture
def trained(settings):
    """Like `settings`, but trains and returns the run."""
    from finetune.training.train import train

    return lambda *overrides, **values: train(settings(*overrides, **values))


@pytest.fixture
def engine(settings):
    """Like `settings`, but returns an engine that is about to train on every row."""
    from finetune.runtime.processes import Processes
    from finetune.training.job import Job
    from finetune.training.teachers import TrainingTables

    def build(*overrides, **values):
        job = Job(TrainingTables(settings("cv.folds=0", *overrides, **values)))
        (split,) = job.tables.splits
        made = job.engine([split], Processes())
        made.begin(job.labels(split, None), split.seed)
        return made

    return build
