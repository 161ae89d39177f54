"""One name for all spellings of a torch function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

_SYNONYMS = {
    "absolute": "abs", "arccos": "acos", "arccosh": "acosh", "arcsin": "asin", "arcsinh": "asinh", "arctan": "atan",
    "arctan2": "atan2", "arctanh": "atanh", "clip": "clamp", "concat": "cat", "concatenate": "cat", "divide": "div",
    "expit": "sigmoid", "fix": "trunc", "floordiv": "floor_divide", "greater": "gt", "greater_equal": "ge",
    "less": "lt", "less_equal": "le", "linalg_matmul": "matmul", "logsigmoid": "log_sigmoid", "mod": "remainder",
    "multiply": "mul", "negative": "neg", "not_equal": "ne", "subtract": "sub", "true_divide": "div", "truediv": "div",
}  # fmt: skip
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
_NAMESPACES = {
    "": torch,
    "F.": F,
    "Tensor.": torch.Tensor,
    "special.": torch.special,
    "linalg.": torch.linalg,
    "fft.": torch.fft,
}

# A mode is off inside a function that it sees, and this one is large enough to be thought of as a model.
OPAQUE = {
    "multi_head_attention_forward": {
        "linear",
        "softmax",
        "dropout",
        "bmm",
        "baddbmm",
        "matmul",
        "scaled_dot_product_attention",
    }
}


class Spelling(NamedTuple):
    op: str
    in_place: bool
    reflected: bool  # As in `2 ** x`, where the tensor comes first in the call and second in the op.


@functools.cache
def spelling(name: str) -> Spelling:
    name = name.partition(".")[0].removeprefix("special_")  # `torch.ops.aten.round.default` has an overload.
    bare = name.strip("_")
    prefix = bare[0] if name.startswith("__") and bare[1:] in _OPERATORS else ""
    bare = bare[len(prefix) :]
    in_place = prefix == "i" or (name.endswith("_") and not name.endswith("__"))
    return Spelling(_SYNONYMS.get(bare, bare), in_place, prefix == "r")


@functools.cache
def known_ops() -> dict[str, Callable[..., Any]]:
    """Each torch function that a mode can see, under the names that a rule may use."""
    ignored = torch.overrides.get_ignored_functions()
    known: dict[str, Callable[..., Any]] = {}
    for prefix, namespace in _NAMESPACES.items():
        members = vars(namespace) if namespace is torch else {name: getattr(namespace, name) for name in dir(namespace)}
        for name, member in members.items():
            if callable(member) and not isinstance(member, type) and _is_op(member, ignored):
                known.setdefault(name.strip("_"), member)
                known.setdefault(prefix + name, member)
    return known


def _is_op(member: Any, ignored: set[Any]) -> bool:
    return member in torch.overrides.get_testing_overrides() or (
        type(member) is type(torch.relu_) and member not in ignored
    )


def op_named(text: str) -> Callable[..., Any] | None:
    text = text.removeprefix("torch.").removeprefix("nn.").replace("functional.", "F.")
    return known_ops().get(text) or known_ops().get(text.strip("_"))
