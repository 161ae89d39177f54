"""Builds and drops long graphs: `python -m tests.attach.long_graphs CALLS STACK_BYTES CASE...`."""

import contextlib
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from gradsurgery import SurgeryWarning, attach, custom_gradient


@custom_gradient
def squash(x):
    return x.tanh(), None


@squash.backward
def _(saved, grad):
    return grad


def halve(grad, context):
    return grad / 2


class Recurrence(nn.Module):
    """A chain of states, with a side branch at each step. No node of a rule on `side` lies on the chain."""

    def __init__(self):
        super().__init__()
        self.cell, self.side, self.other, self.last = nn.Tanh(), nn.Identity(), nn.Sigmoid(), nn.Tanh()

    def forward(self, state, calls):
        total = 0
        for _ in range(calls):
            state = self.cell(state)
            branch = self.side(state)
            total = total + self.other(branch) + branch
        return state, total + self.last(state)


CASES = {
    "transfer": {"kind": "transfer", "module": "last"},
    "transfer_each": {"kind": "transfer", "module": "side"},
    "transfer_pair": {"kind": "transfer", "source": "side", "target": "other"},
    "scale_chain": {"kind": "scale", "output": "cell", "factor": 0.5},
    "scale_input": {"kind": "scale", "input": "other", "factor": 0.5},
    "clip": {"kind": "clip", "output": "side", "norm": 1.0},
    "saved_module": {"kind": "replace_saved", "module": ".", "with": "bf16"},
    "saved_input": {"kind": "replace_saved", "input": "other", "with": "bf16"},
    "saved_output": {"kind": "replace_saved", "output": "cell", "with": "bf16"},
    "combine": {"kind": "combine", "output": "cell", "heads": ["side", "last"], "with": "mean"},
    "transform": {"kind": "transform", "output": "side", "with": halve},
    "function": {"kind": "function", "module": "cell", "with": squash},
    "log": None,
}


def build_and_drop(case, calls, *, backward):
    model, rule = Recurrence(), CASES[case]
    log = {} if rule else {"every_n_steps": 1, "activations": "cell"}
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with attach(model, {"rules": {"r": rule} if rule else {}, "log": log}, optimizer=optimizer):
        start = torch.ones(2, requires_grad=True)
        state, total = model(start, calls)
        if backward:
            total.sum().backward()
            del state  # The loss goes last, or else the chain does.
        freed = weakref.ref(start)
        del start, total
    with contextlib.suppress(NameError):
        del state
    assert freed() is None, f"{case} keeps the graph alive"


def main(calls, stack, cases):
    warnings.simplefilter("ignore", SurgeryWarning)
    threading.stack_size(stack)
    with ThreadPoolExecutor(1) as pool:
        for case in cases:
            print(case, flush=True)
            for backward in (False, True):
                pool.submit(build_and_drop, case, calls, backward=backward).result()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
