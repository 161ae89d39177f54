"""What backward does with a saved tensor, told from the node and the slot that hold it."""

import enum
import functools
import re

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradsurgery._torch.internals import REENTRANT_NODE, Node, saved_number


class Role(enum.Enum):
    VALUE = enum.auto()  # An operand or result whose rounding errors average out.
    STATISTIC = enum.auto()  # Not an activation: no rule replaces it.
    FRAGILE = enum.auto()  # Exponentiated, inverted or tested for equality: no built-in rounds it.
    SENSITIVE = enum.auto()  # Needs a small relative error, which a cast has and a grid of integers has not.
    SIGN = enum.auto()  # Only compared with zero.
    SIGNED_VALUE = enum.auto()  # The result of an in-place op on a view, which autograd hides. Often a ReLU.
    RANGE = enum.auto()  # Only compared with two bounds.
    UNREAD = enum.auto()  # Only its shape is used.
    INDICES = enum.auto()  # Positions in the pooled dimensions of the node's input.
    MAYBE_MASK = enum.auto()  # A constant factor, which is how dropout keeps its mask on a CPU.


# The first row that matches "<node> <slot>" holds.
_TABLE = [
    (re.compile(pattern), role)
    for pattern, role in [
        (r".*(Batch|Layer|Group|Rms)Norm.* input$", Role.VALUE),
        (r".*(Batch|Layer|Group|Rms)Norm", Role.STATISTIC),
        (r"WeightNorm|Rrelu.* noise", Role.STATISTIC),
        (r".*Attention.* (query|key|value|output)$", Role.VALUE),
        (r".*Attention|.*Rnn|.*Lstm|.*Gru|CompiledFunction", Role.FRAGILE),
        (r"(Adaptive|Fractional)?MaxPool[23]D.* result1", Role.INDICES),
        (r"((Adaptive|Fractional)MaxPool[23]D|MaxPool[23]DWithIndices)Backward0 self", Role.UNREAD),
        (
            r"((Adaptive)?AvgPool[23]D|NllLoss(2D)?|(Reflection|Replication)Pad.D|Gather)Backward0 self",
            Role.UNREAD,
        ),
        (r"(Relu|LeakyRelu)Backward", Role.SIGN),
        (r"HardtanhBackward0", Role.RANGE),
        (
            r".*(Softmax.*Data|LogSoftmax|Logsumexp|Logcumsumexp|Logaddexp|Ctc|CrossEntropy|MaxPool)",
            Role.FRAGILE,
        ),
        (r"A?[mM](in|ax)|Fm(in|ax)|(Nan)?[mM]edian|(Scatter|Index)Reduce|Clamp|Threshold", Role.FRAGILE),
        (
            r".*(Linalg|Cholesky|Triangular|Svd|Det|Lu|Qr|Inverse|Norm|[dD]ist|Std|Var|GridSampl)",
            Role.FRAGILE,
        ),
        (r"(A(cosh?|sin|tanh)|Erfinv|Logit|Tan|Fmod|Remainder|(Cum)?[pP]rod)Backward", Role.FRAGILE),
        (r".*Loss|Div.* other|Log(2|10|1P)?Backward|Sqrt|Rsqrt|Reciprocal|Atan2|Xlog|Pow", Role.SENSITIVE),
        (
            r"Abs|Sin|Cos|Sgn|Copysign|Rrelu|Prelu|.*shrink|Hardsigmoid|Lgamma|Digamma|Special|Hypot",
            Role.SENSITIVE,
        ),
        (r".* (result\d|buffer|noise)$", Role.FRAGILE),
    ]
]


def role_of(node: Node, slot: str, tensor: Tensor, *, tracked: bool) -> Role:
    """`tracked` says whether the tensor had a history when it was saved."""
    name = type(node).__name__
    if isinstance(node, BackwardCFunction):
        # Of a Function written in Python nothing is known, but its statistics are among its intermediates.
        plain = name == REENTRANT_NODE or (tracked and not name.startswith("CompiledFunction"))
        return Role.VALUE if plain else Role.FRAGILE
    if name == "PowBackward0" and saved_number(node, "exponent") in (2, 3):
        return Role.VALUE
    if name == "MulBackward0" and not tracked and tensor.is_cpu:
        return Role.MAYBE_MASK
    return _look_up(name, slot)


@functools.cache
def _look_up(name: str, slot: str) -> Role:
    return next((role for pattern, role in _TABLE if pattern.match(f"{name} {slot}")), Role.VALUE)
