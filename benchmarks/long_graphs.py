"""Whether time is linear in the length of a graph: the time of a call in a long one, over that in a short one."""

import contextlib
import gc
import time
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import Row
from gradsurgery import SurgeryWarning, attach

SHORT, LONG, ROUNDS = 500, 8000, 3
Program = tuple[nn.Module, Callable[[], Tensor]]  # A model, and what computes a loss with it.


def rows(calls: int) -> tuple[Tensor, ...]:
    return (torch.ones(calls, 2, 64, requires_grad=True) * 1).unbind()


def slices(calls: int) -> Program:
    model = nn.PReLU()
    return model, lambda: sum(model(row) * row for row in rows(calls)).sum()


def slices_then_an_edit(calls: int) -> Program:
    def loss() -> Tensor:
        whole = torch.ones(calls, 2, requires_grad=True) * 1
        kept.extend(model(row) for row in whole.unbind())
        early = torch.stack(kept).sum()
        kept.append(whole)
        return early + whole.mul_(2).sum()

    model, kept = nn.Identity(), []
    return model, loss


def kept_states(calls: int) -> Program:
    def loss() -> Tensor:
        states = [torch.ones(2, 64, requires_grad=True)]
        for _ in range(calls):
            states.append(model(states[-1]))
        return torch.stack(states).sum()

    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
    return model, loss


def reentrant_regions(calls: int) -> Program:
    model = nn.PReLU()
    return model, lambda: sum(checkpoint(torch.sin, model(row), use_reentrant=True) * row for row in rows(calls)).sum()


class SideBranch(nn.Module):
    """Keeps a term for the loss that its result does not lead to."""

    def __init__(self) -> None:
        super().__init__()
        self.terms: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.terms.append(x.sin())
        return x.tanh()


def side_branches(calls: int) -> Program:
    def loss() -> Tensor:
        state, model.terms = torch.ones(2, 64, requires_grad=True), []
        for _ in range(calls):
            state = model(state)
        return state.sum() + torch.stack(model.terms).sum()

    model = SideBranch()
    return model, loss


def one_context(calls: int) -> Program:
    def loss() -> Tensor:
        context = torch.ones(2, 64, requires_grad=True) * 1
        return sum(model(context).sin() for _ in range(calls)).sum()

    model = nn.Identity()
    return model, loss


def batch_norms(calls: int) -> Program:
    model = nn.Sequential(*(nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(0.1)) for _ in range(calls // 4)))
    return model, lambda: model(torch.randn(4, 64)).sum()


SCALE = {"kind": "scale", "input": ".", "factor": 0.5}
SAVED = {"kind": "replace_saved", "module": ".", "with": "bf16"}
CASES = {
    "`scale` on slices of one tensor": (slices, SCALE),
    "`scale` on slices, and then an in-place op": (slices_then_an_edit, SCALE),
    "`scale` on states that are all kept": (kept_states, SCALE),
    "`scale` between reentrant checkpoints": (reentrant_regions, SCALE),
    "`transfer` on states that are all kept": (kept_states, {"kind": "transfer", "module": "1"}),
    "`replace_saved` on slices of one tensor": (slices, SAVED),
    "`replace_saved` with side branches": (side_branches, SAVED),
    "`replace_saved` on one output, often": (
        one_context,
        {"kind": "replace_saved", "output": ".", "with": "bf16"},
    ),
    "`replace_saved` among batch norms": (batch_norms, SAVED),
}


def seconds_per_call(make: Callable[[int], Program], calls: int, rule: dict[str, object] | None) -> float:
    model, loss = make(calls)
    gc.collect()
    with warnings.catch_warnings(), attach(model, {"rules": {"r": rule}}) if rule else contextlib.nullcontext():
        warnings.simplefilter("ignore", SurgeryWarning)
        start = time.process_time()
        loss().backward()
        return (time.process_time() - start) / calls


def growth(make: Callable[[int], Program], rule: dict[str, object] | None) -> list[float]:
    return [seconds_per_call(make, LONG, rule) / seconds_per_call(make, SHORT, rule) for _ in range(ROUNDS)]


def run() -> Iterator[Row]:
    torch.set_num_threads(1)
    for name, (make, rule) in CASES.items():
        yield Row.of(f"{name}: a call among {LONG:,}, over one among {SHORT}", growth(make, rule), at_most=2)
        yield Row.of("The same without the rule", growth(make, None))
