from functools import cache

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """`backbone(family, **config)` is the folder of a tiny random model with its tokenizer."""

    @cache
    def folder(family="bert", **changes):
        return tiny.save_backbone(tmp_path_factory.mktemp(family), family, **changes)

    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
