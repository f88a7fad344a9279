"""Builds the pooling or loss that a `_target_` names: one of ours, or a class in the user's own file."""

import inspect
import pkgutil
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import nn

from finetune.errors import UserError, suggest
from finetune.model import pooling
from finetune.runs.identity import OwnFile, own_file


def build(section: str, target: str, options: Mapping[str, Any], *, trust_code: bool = True, **known: Any) -> Any:
    """An instance of `target`, given the user's `options` and those of the `known` values that it asks for."""
    cls = _find_class(f"{section}._target_", target, trust_code)
    parameters = {} if cls.__init__ is nn.Module.__init__ else inspect.signature(cls).parameters
    named = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    settable = [name for name in named if name not in known]
    for name in options:
        if name in known or (name not in named and not takes_any):
            hint = suggest(name, settable) if settable else "It has no options."
            raise UserError(f"{section}.{name} is not an option of {cls.__name__}. {hint}")
    for name in settable:
        if name not in options and named[name].default is inspect.Parameter.empty:
            raise UserError(f'{cls.__name__} needs a value for "{name}". Set {section}.{name}.')
    return cls(**{name: value for name, value in known.items() if name in named}, **options)


def _find_class(key: str, target: str, trust_code: bool) -> type[nn.Module]:
    if not trust_code:
        # Looked up in a table, never imported: a dotted name can reach anything that one of our modules imports.
        own: dict[str, Any] = {f"{pooling.__name__}.{name}": value for name, value in vars(pooling).items()}
        if not inspect.isclass(own.get(target)) or own[target].__module__ != pooling.__name__:
            raise UserError(
                f'{key} is "{target}", which is not part of finetune, and loading it runs its code. '
                "If you trust that code, add trust_code=true."
            )
        return own[target]
    if file := own_file(key, target):
        module = _run_file(file)
        found = getattr(module, file.name, None)
        if found is None:
            classes = [each for each, value in vars(module).items() if inspect.isclass(value)]
            raise UserError(f'{key}: {file.path} has no class "{file.name}". {suggest(file.name, classes)}')
    else:
        try:
            found = pkgutil.resolve_name(target)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(
                f'{key}: cannot import "{target}": {error}. Name a class as package.module.Class, '
                "or as path/to/file.py:Class."
            ) from None
    if not (inspect.isclass(found) and issubclass(found, nn.Module)):
        raise UserError(f'{key}: "{target}" is not a torch.nn.Module class. Make it a subclass of one.')
    return found


def _run_file(file: OwnFile) -> ModuleType:
    # Named by content, so that a file runs once, and again after an edit in a notebook's lifetime.
    name = f"finetune_user_{hash((file.path, file.source)) % 2**64:x}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file.path)
        try:
            exec(compile(file.source, file.path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
