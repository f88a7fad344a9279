"""Cross-validated fine-tuning of transformers for scoring text. The functions are in `finetune.api`."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from finetune.errors import UserError

__version__ = "0.1.0"
__all__ = ["UserError", "blend", "export", "load", "predict", "probe", "report", "rescore", "stack", "train"]

# These commands share a name with the module that implements them, and importing a module binds its name here.
_ALSO_MODULES = ("export", "predict", "probe", "report")


class _CommandModule(ModuleType):
    def __call__(self, *arguments: Any, **settings: Any) -> Any:
        function = getattr(import_module("finetune.api"), self.__name__.removeprefix("finetune."))
        return function(*arguments, **settings)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ALSO_MODULES and isinstance(value, ModuleType):
            value.__class__ = _CommandModule
        super().__setattr__(name, value)


def __getattr__(name: str) -> Any:
    if name in _ALSO_MODULES:
        return import_module(f"finetune.{name}")
    if name in __all__:
        return getattr(import_module("finetune.api"), name)
    if name == "api":
        return import_module("finetune.api")
    raise AttributeError(f"module 'finetune' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__


sys.modules[__name__].__class__ = _Package
