"""`attach`: the host for a training loop of your own."""

import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch
from torch.optim import Optimizer

from gradsurgery._attach.checks.strategies import ddp_wrappers, facts_of_wrappers
from gradsurgery._attach.context import HostInfo
from gradsurgery._attach.engine import Engine
from gradsurgery._attach.step.hooks import core_of
from gradsurgery._errors import RuleError
from gradsurgery._loop.steps import LoopSteps
from gradsurgery._measure.ranks import Ranks
from gradsurgery._plan.index import require_module
from gradsurgery._session.host import Outlets
from gradsurgery._session.session import Session
from gradsurgery._session.sources import RuleSource
from gradsurgery._spec.load import Rules, allowed_packages, source_of


@dataclass
class _Loop:
    """A loop as a `Host`."""

    model: torch.nn.Module
    info: HostInfo
    given: Sequence[Optimizer]

    def optimizers(self) -> Sequence[Optimizer]:
        return self.given

    def outlets(self, *, is_live: bool) -> Outlets:
        return Outlets()


class Attachment:
    """Rules on a model, until `remove()` or the end of the `with` block."""

    def __init__(self, steps: LoopSteps) -> None:
        self._steps = steps

    @property
    def metrics(self) -> dict[str, float]:
        """The tags and values of the last logged step."""
        return self._steps.metrics()

    def remove(self) -> None:
        """Take the rules off. A second call does nothing."""
        self._steps.end(completed=True)

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self._steps.end(completed=kind is None)


def _let_go(engine: "weakref.ref[Engine]", steps: "weakref.ref[LoopSteps]") -> None:
    """The user has dropped the handle. The rules stay, until the same ones are attached again."""
    if (alive := engine()) is not None and (loop := steps()) is not None:
        alive.give_way = functools.partial(loop.end, completed=False)


def attach(
    model: torch.nn.Module,
    rules: Rules,
    *,
    optimizer: Optimizer | Iterable[Optimizer] | Mapping[Any, Optimizer] | None = None,
    scaler: torch.amp.GradScaler | None = None,
    total_steps: int | None = None,
    allow_imports: Iterable[str] = (),
) -> Attachment:
    """Put rules on a model, from this call until `remove()` or the end of the `with` block.

    Args:
        rules: A path, a dict or a `DictConfig`, in the form of the whole file.
        optimizer: Needed for parameter rules, schedules, windows and logging. Each of its steps applies the
            parameter rules and advances the step. Of a list, the last advances it.
        scaler: The loop's `GradScaler`, if it has one. A step that it skips still counts.
        total_steps: The length of the run, for percentages.
        allow_imports: The packages from which `with` and `through` may import.
    """
    require_module(model)
    given: list[Any] = [] if optimizer is None else [optimizer]
    if isinstance(optimizer, Iterable):
        given = list(optimizer.values() if isinstance(optimizer, Mapping) else optimizer)
    optimizers = list({id(core_of(each)): each for each in given}.values())
    # accelerate's wrapper steps through a scaler that the user never sees.
    scalers = [scaler, *(vars(each).get("scaler") for each in optimizers)]
    if total_steps is not None and (
        isinstance(total_steps, bool) or not isinstance(total_steps, int) or total_steps < 1
    ):
        raise RuleError(f"`total_steps` must be a positive count of steps, not {total_steps!r}.")
    groups = [ddp.process_group for ddp in ddp_wrappers(model)]
    info = HostInfo(
        has_clock=bool(optimizers),
        counts_optimizer_steps=bool(optimizers),
        unknown_length="Pass `total_steps=` to `attach`, or give a count of steps.",
        scaler=next((each for each in scalers if isinstance(each, torch.amp.GradScaler) and each.is_enabled()), None),
        ranks=Ranks.of(groups[0] if groups else None),
        **facts_of_wrappers(model),
    )
    # Each rank reads the rules itself, so that attaching needs no collective.
    source = RuleSource(source_of(rules), allowed_packages(allow_imports), Ranks())
    session = Session(_Loop(model, info, optimizers), source)
    try:
        session.begin(0, total_steps)
        session.begin_step(0)
        steps = LoopSteps(session, optimizers)
    except BaseException:
        session.close()
        raise
    attachment = Attachment(steps)
    weakref.finalize(attachment, _let_go, weakref.ref(session.engine), weakref.ref(steps))
    return attachment
