"""What a call of a `custom_gradient` costs beside the hand-written `autograd.Function` that does the same work.

Each variant is a cube: on tensors with its input saved, on tensors with a slope computed in forward, and in NumPy.
A call is a forward and a backward, on an input that is an activation and not a leaf. The tiny tensor shows the
overhead; the other has the size of a transformer block's activation. The rows without a target chain ten tiny calls
in one backward pass, which takes the start of autograd's engine out of both sides: that is the worst case.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from benchmarks.harness import Row, paired, ratio
from gradsurgery import custom_gradient

CASES = {  # The shape, the calls in one backward pass, the passes in a round, and the target.
    "8 elements": ((8,), 1, 100, 1.5),
    "8 x 128 x 256 elements": ((8, 128, 256), 1, 10, 1.5),
    "8 elements, ten calls in a chain": ((8,), 10, 20, None),
}


@custom_gradient
def saves_input(x: Tensor) -> Any:
    return x * x * x, {"x": x}


@saves_input.backward
def _(saved: Any, grad: Tensor) -> Tensor:
    return grad * saved["x"].square() * 3


class SavesInput(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0].square() * 3


def _cube(x: Any, *, needs_grad: tuple[bool, ...]) -> Any:
    return x * x * x, {"slope": 3 * x * x, "calls": 1} if needs_grad[0] else None


saves_slope, in_numpy = custom_gradient(_cube), custom_gradient(_cube, numpy=True)


@saves_slope.backward
@in_numpy.backward
def _(saved: Any, grad: Any) -> Any:
    return grad * saved["slope"]


class SavesSlope(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(3 * x * x)
            ctx.calls = 1
        return x * x * x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]


class InNumpy(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        array = x.detach().cpu().numpy()
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(torch.from_numpy(3 * array * array))
            ctx.calls = 1
        return torch.from_numpy(array * array * array).to(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.from_numpy(grad.detach().cpu().numpy() * ctx.saved_tensors[0].numpy()).to(grad)


PAIRS = {
    "saves its input": (saves_input, SavesInput.apply),
    "saves a slope": (saves_slope, SavesSlope.apply),
    "in NumPy": (in_numpy, InNumpy.apply),
}


def one_pass(function: Callable[[Tensor], Tensor], shape: tuple[int, ...], calls: int) -> Callable[[], Tensor]:
    x, grad = torch.ones(shape, requires_grad=True).clone(), torch.ones(shape)

    def run() -> Tensor:
        y = x
        for _ in range(calls):
            y = function(y)
        return torch.autograd.grad(y, x, grad)[0]

    return run


def run() -> Iterator[Row]:
    for name, (ours, by_hand) in PAIRS.items():
        for size, (shape, calls, passes, target) in CASES.items():
            work = {"ours": one_pass(ours, shape, calls), "by hand": one_pass(by_hand, shape, calls)}
            torch.testing.assert_close(work["ours"](), work["by hand"]())
            times = paired(work, rounds=40, calls=passes)
            what = f"`custom_gradient` over a hand-written Function: {name}, {size}"
            yield ratio(what, times["ours"], times["by hand"], at_most=target)
