"""`--model package.module:name` to a model."""

import importlib
import inspect
import traceback
from typing import Any

from torch import nn

from gradsurgery._errors import suggest


class NoModel(Exception):
    """Wrong usage, with its cause and its fix."""


def model_from(name: str) -> nn.Module:
    found = _imported(name)
    if callable(found) and not isinstance(found, nn.Module):
        _check_needs_no_arguments(found)
        try:
            found = found()
        except (Exception, SystemExit) as error:
            raise NoModel(f"building the model raised {_described(error)}") from error
    if not isinstance(found, nn.Module):
        raise NoModel(f"what it gives is of type {type(found).__name__}. Name a model's class or factory.")
    return found


def _imported(name: str) -> Any:
    module, _, attributes = name.partition(":")
    if not attributes or module.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
        raise NoModel("write it as package.module:name. For the class Net in models/net.py, that is models.net:Net.")
    try:
        found = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise NoModel(f"there is no module {error.name!r}. Run this in the folder that holds it.") from None
        raise NoModel(f"importing {module!r} raised {_described(error)}") from error
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            known = [key for key in dir(found) if not key.startswith("_")]
            hint = suggest(attribute, known, otherwise="Name a class or a function at its top level.")
            raise NoModel(f"{module!r} has no {attributes!r}. {hint}")
        found = getattr(found, attribute)
    return found


def _check_needs_no_arguments(factory: Any) -> None:
    try:
        signature = inspect.signature(factory)
    except (TypeError, ValueError):
        return
    try:
        signature.bind()
    except TypeError as error:
        raise NoModel(f"it is {error}. Name a function without arguments that builds the model.") from None


def _described(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}:{frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
