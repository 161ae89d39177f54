"""Oracles: what a careful person would write into the model, in the slow and obvious way."""

import torch


class _Edited(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad), None


class _Transferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, source, value):
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def edited(x, change):
    """A copy of x whose gradient passes through `change`."""
    return _Edited.apply(x, change)


def scaled(x, factor):
    return edited(x, lambda grad: grad * factor)


def transferred(source, target):
    return _Transferred.apply(source, target.detach())


def norm_of(tensors):
    return float(torch.cat([tensor.detach().double().flatten() for tensor in tensors]).norm())
