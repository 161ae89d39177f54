"""The built-in `through` functions of `transfer`. Only their derivatives matter, never their values."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from gradsurgery._autograd.cut import placeholder
from gradsurgery._errors import Problem
from gradsurgery._torch.modes import is_transformed
from gradsurgery._torch.tensors import widened

sigmoid, tanh, silu, gelu = torch.sigmoid, torch.tanh, F.silu, F.gelu  # Their own derivatives serve.


class _Slope(Function):
    """A function that is only its backward, `derive(grad, x)`. Its value is a placeholder without memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, derive: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.derive = derive
        return placeholder(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.derive(grad, *ctx.saved_tensors), None


def _with_slope(x: Tensor, derive: Callable[[Tensor, Tensor], Tensor], function: Callable[[Tensor], Tensor]) -> Tensor:
    """`derive` is the backward of `function`, which is computed only where no Function of ours can stand in."""
    return function(x) if is_transformed() or x.is_nested else _Slope.apply(x, derive)


def clip(x: Tensor, min: float = -1.0, max: float = 1.0) -> Tensor:
    return _with_slope(x, lambda grad, x: torch.where((x >= min) & (x <= max), grad, 0), lambda x: x.clamp(min, max))


def fast_sigmoid(x: Tensor, slope: float = 25.0) -> Tensor:
    return _with_slope(
        x, lambda grad, x: grad / (1 + slope * widened(x).abs()) ** 2, lambda x: x / (1 + slope * widened(x).abs())
    )


def atan(x: Tensor, alpha: float = 2.0) -> Tensor:
    width = math.pi * alpha / 2
    return _with_slope(
        x,
        lambda grad, x: grad * (alpha / 2) / (1 + (width * widened(x)) ** 2),
        lambda x: (width * widened(x)).atan() / math.pi,
    )


def rotation(source: Tensor, target: Tensor, dim: int | None = None) -> Tensor:
    """Turn and stretch each source vector onto its target, with the turn and the stretch held constant.

    The rotation trick of Fifty et al., "Restructuring Vector Quantization with the Rotation Trick".
    """
    if dim is None and source.dim() > 3:
        raise Problem(
            f"`rotation` cannot tell which of {source.dim()} dimensions holds the vectors. "
            "Name it, as in `args: {dim: 1}` for the channels of images."
        )
    dim = -1 if dim is None else dim
    if not -source.dim() <= dim < source.dim():
        raise Problem(f"`rotation` has dim {dim}, but the tensor has {source.dim()} dimensions. Correct `args`.")
    x, fixed, goal = widened(source), widened(source.detach()), widened(target.detach())
    lengths = [vector.norm(dim=dim, keepdim=True) for vector in (fixed, goal)]
    start, end = fixed / lengths[0].clamp(min=1e-6), goal / lengths[1].clamp(min=1e-6)
    mirror = F.normalize(start + end, dim=dim, eps=1e-6)
    turned = x - 2 * mirror * (mirror * x).sum(dim, keepdim=True) + 2 * end * (start * x).sum(dim, keepdim=True)
    return turned * (lengths[1] / lengths[0].clamp(min=1e-6))
