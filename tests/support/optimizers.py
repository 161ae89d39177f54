"""Small optimizers with the habits of published ones."""

import torch
from torch.optim import SGD, Optimizer


class Slow(Optimizer):
    """Every second step, goes half way back to slow weights of its own. Runs no hooks."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = {weight: weight.detach().clone() for group in inner.param_groups for weight in group["params"]}
        self.steps = 0

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self, closure=None):
        loss, self.steps = self.inner.step(closure), self.steps + 1
        for weight, slow in self.state.items() if self.steps % 2 == 0 else ():
            weight.data.copy_(slow.lerp_(weight.data, 0.5))
        return loss


class Rewriting(Slow):
    """Hands the optimizer inside other gradients, as one for privacy does."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults, self.state = (
            inner,
            inner.param_groups,
            inner.defaults,
            inner.state,
        )

    def step(self, closure=None):
        closure is None or closure()
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = torch.full_like(weight, 4.0)
        self.inner.step()


class Shifting(Optimizer):
    """Takes its gradient at weights that it has shifted."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        chosen = [
            (weight, weight.detach().clone(), group["lr"]) for group in self.param_groups for weight in group["params"]
        ]
        for weight, _, _ in chosen:
            weight.data += 0.25
        closure()
        for weight, before, rate in chosen:
            weight.data.copy_(before if weight.grad is None else before - rate * weight.grad)


class Averaging(Optimizer):
    """Steps a copy of the weights, with decay, and lets the weights follow it."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                own = self.state[weight].setdefault("z", weight.clone())
                weight.lerp_(own.sub_(group["lr"] * (weight.grad + own)), 0.5)

    @torch.no_grad()
    def write_back(self):
        for weight, state in self.state.items():
            weight.copy_(state["z"])


class Failing(SGD):
    """Runs out of memory when told to, after it has moved everything."""

    fails = False

    def step(self, closure=None):
        for weight in self.param_groups[0]["params"] if self.fails == "late" else ():
            weight.data += 1
        if self.fails:
            self.fails = False
            raise torch.OutOfMemoryError
        return super().step(closure)
