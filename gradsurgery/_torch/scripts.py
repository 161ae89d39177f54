"""Finds TorchScript functions in a model. They run outside Python, where no mode sees their ops."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gradsurgery._torch.ops import op_named, spelling_of


def scripted_ops(root: nn.Module) -> dict[str, str]:
    """The ops in the script functions that these modules hold or name, each with the name of such a function."""
    modules = list(root.modules())
    classes = {base for module in modules for base in type(module).__mro__ if not base.__module__.startswith("torch.")}
    members = [member for owner in (*modules, *classes) for member in vars(owner).values()]
    return {
        spelling_of(function).op: str(script.name)
        for member in members
        for script in _named_by(member)
        if isinstance(script, torch.jit.ScriptFunction)
        for name in re.findall(r"aten::(\w+)", str(script.inlined_graph))
        if (function := op_named(name)) is not None
    }


def _named_by(member: Any) -> Iterator[Any]:
    """The member itself, and the globals and enclosing variables that its code reads."""
    member = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
    yield member
    while inspect.isfunction(member):
        yield from (member.__globals__.get(name) for name in member.__code__.co_names)
        for cell in member.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not filled yet.
                yield cell.cell_contents
        member = getattr(member, "__wrapped__", None)
