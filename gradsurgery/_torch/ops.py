"""One name for all spellings of a torch function: `torch.mul`, `x.mul_`, `2 * x` and `multiply` are all `mul`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fft, linalg, special

_SYNONYMS = {
    "absolute": "abs", "arccos": "acos", "arccosh": "acosh", "arcsin": "asin", "arcsinh": "asinh", "arctan": "atan",
    "arctan2": "atan2", "arctanh": "atanh", "clip": "clamp", "concat": "cat", "concatenate": "cat", "divide": "div",
    "expit": "sigmoid", "fix": "trunc", "floordiv": "floor_divide", "gammaln": "lgamma", "ger": "outer",
    "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "linalg_det": "det",
    "linalg_inv": "inverse", "linalg_matmul": "matmul", "linalg_matrix_exp": "matrix_exp",
    "linalg_matrix_power": "matrix_power", "linalg_slogdet": "slogdet", "logsigmoid": "log_sigmoid",
    "mod": "remainder", "moveaxis": "movedim", "multiply": "mul", "negative": "neg", "not_equal": "ne",
    "psi": "digamma", "row_stack": "vstack", "subtract": "sub", "swapaxes": "transpose", "swapdims": "transpose",
    "true_divide": "div", "truediv": "div",
}  # fmt: skip
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_NAMESPACES = {"": torch, "F.": F, "Tensor.": Tensor, "special.": special, "linalg.": linalg, "fft.": fft}
# Torch's tables leave these out, though a mode sees them.
_UNLISTED = (F.hardsigmoid, F.hardswish)

# A mode is off inside a function that it sees, and this one is large enough to be thought of as a model.
OPAQUE = {
    "multi_head_attention_forward": frozenset(
        ("linear", "softmax", "dropout", "bmm", "baddbmm", "matmul", "scaled_dot_product_attention")
    )
}
# In place, these change what a tensor is and not its elements, so no other result can be written into it.
RESHAPING = frozenset(
    ("as_strided", "detach", "requires_grad", "resize", "resize_as", "set", "squeeze", "t", "transpose", "unsqueeze")
)


class Spelling(NamedTuple):
    """The op that a function stands for, and how this way of writing it differs."""

    op: str
    in_place: bool = False
    reflected: bool = False  # As in `2 ** x`, where the tensor comes first in the call and second in the op.


def spelling_of(function: Callable[..., Any]) -> Spelling:
    if function is Tensor.where:  # `x.where(condition, y)` is `where(condition, x, y)`.
        return Spelling("where", reflected=True)
    return _spelling(getattr(function, "__name__", ""))


@functools.cache
def _spelling(name: str) -> Spelling:
    name = name.partition(".")[0].removeprefix("special_")  # `torch.ops.aten.round.default` has an overload.
    bare = name.strip("_").removesuffix("_with_indices")
    prefix = bare[0] if (name.startswith("__") or name == "rsub") and bare[1:] in _OPERATORS else ""
    bare = bare[len(prefix) :]
    in_place = prefix == "i" or (name.endswith("_") and not name.endswith("__"))
    return Spelling(_SYNONYMS.get(bare, bare), in_place, prefix == "r")


@functools.cache
def known_ops() -> dict[str, Callable[..., Any]]:
    """Each torch function that a mode can see and that gives a result, under the names that a rule may use."""
    listed, ignored = torch.overrides.get_testing_overrides(), torch.overrides.get_ignored_functions()
    known: dict[str, Callable[..., Any]] = {}
    for prefix, namespace in _NAMESPACES.items():
        members = vars(namespace) if namespace is torch else {name: getattr(namespace, name) for name in dir(namespace)}
        for name, member in members.items():
            if not inspect.isroutine(member) or name == "__setitem__":
                continue
            if member in listed or member in _UNLISTED or (inspect.isbuiltin(member) and member not in ignored):
                known.setdefault(name.strip("_"), member)
                known.setdefault(prefix + name, member)
    return known


def op_named(text: str) -> Callable[..., Any] | None:
    text = text.removeprefix("torch.").removeprefix("nn.").replace("functional.", "F.")
    return known_ops().get(text) or known_ops().get(text.strip("_"))


def model_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """A Python function with the parameters of this op, whichever of its spellings `function` is.

    Functions in C have no signature of their own, but torch keeps stand-ins that have one.
    """
    op, stand_ins = spelling_of(function).op, torch.overrides.get_testing_overrides()
    forms: list[Any] = [known_ops().get(name) for name in (f"F.{op}", op, f"Tensor.{op}")]
    for form in (*forms, function):
        if inspect.isfunction(form) and form.__code__.co_argcount:
            return form
        if form in stand_ins:
            return stand_ins[form]
    return function
