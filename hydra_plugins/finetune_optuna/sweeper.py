"""Joins finetune's search to a Hydra launcher.

Every Hydra program on the machine imports this module at start-up, so it loads nothing else until it is used.
"""

from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf


class OptunaSweeper(Sweeper):
    def __init__(self, params: Any = None, **settings: Any) -> None:
        """`params` is read along with the command line's ranges, before any sweeper exists."""
        self._given = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        from finetune.sweep.search import read_search

        self._sweep, self._corners = task_function.sweep, task_function.trials
        self._settings = read_search(self._given, self._sweep, self._corners)
        self._launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> Any:
        from finetune.compose.multirun import launch
        from finetune.sweep.search import search

        return search(self._settings, self._sweep, lambda points: launch(self._launcher, points), self._corners)
