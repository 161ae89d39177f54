"""Prepares this package's code for `torch.compile`."""

import functools
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.compiler import is_compiling

from gradsurgery._attach.live import LiveSite
from gradsurgery._attach.taps import observe
from gradsurgery._attach.taps.tap import Call, Wrapper
from gradsurgery._autograd import traced_aliases
from gradsurgery._calls.arguments import Args, Kwargs
from gradsurgery._torch.compiler import break_graph, compile_only_inline

_PACKAGES = tuple(
    f"gradsurgery.{name}"
    for name in ("_attach", "_autograd", "_calls", "_errors", "_measure", "_plan", "_rules", "_torch")
)


@functools.cache
def prepare() -> None:
    """A tap is traced whole into its caller's graph, or runs whole in eager mode.

    At a graph break inside a module, the compiler would otherwise make graphs of the pieces of its tap. They
    would share code between all taps and so hit the limit on recompiles, and a cut would lose its watch.
    """
    torch.compiler.allow_in_graph([traced_aliases.link, traced_aliases.write_back, observe.watch_in_graph])
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES):
            for member in vars(module).values():
                for code in _code_in(member, name):
                    compile_only_inline(code)


def graph_breaker(sites: Sequence[LiveSite]) -> list[Wrapper]:
    """A wrapper that names the first rule which cannot be traced, if there is one. The compiler's words name none."""
    apart = [at for at in sites if at.planned.op is not None or not at.live.rule.is_traceable]
    if not apart:
        return []
    reason = f"{apart[0].label}: this rule runs between compiled graphs. Compile without `fullgraph=True`."
    return [functools.partial(_break_graph, reason, any(at.live.rule.changes_values for at in apart))]


def _break_graph(reason: str, also_without_grad: bool, call: Call, args: Args, kwargs: Kwargs) -> Any:
    if is_compiling() and (also_without_grad or torch.is_grad_enabled()):
        break_graph(reason)
    return call(args, kwargs)


def _code_in(member: Any, module: str) -> Iterator[CodeType]:
    if isinstance(member, CodeType):
        yield member
        inner = list(member.co_consts)
    elif isinstance(member, property):
        inner = [member.fget]
    elif isinstance(member, (staticmethod, classmethod)):
        inner = [member.__func__]
    elif isinstance(member, functools.cached_property):
        inner = [member.func]
    elif getattr(member, "__module__", None) != module:
        inner = []
    elif hasattr(member, "__wrapped__"):
        inner = [member.__wrapped__]
    elif isinstance(member, FunctionType):
        inner = [member.__code__]
    else:
        inner = list(vars(member).values()) if isinstance(member, type) else []
    for one in inner:
        yield from _code_in(one, module)
