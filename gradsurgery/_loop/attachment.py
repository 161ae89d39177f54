"""`attach`: the host for a training loop of your own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch
from torch.optim import Optimizer

from gradsurgery._attach.checks.strategies import ddp_wrappers, facts_of_wrappers
from gradsurgery._attach.context import HostInfo
from gradsurgery._attach.patches import Patches
from gradsurgery._attach.step.optimizers import innermost
from gradsurgery._errors import RuleError
from gradsurgery._measure.ranks import Ranks
from gradsurgery._plan.index import require_module
from gradsurgery._session.host import Outlets
from gradsurgery._session.session import Session
from gradsurgery._session.sources import RuleSource
from gradsurgery._spec.load import Rules, allowed_packages, source_of
from gradsurgery._torch.compiler import never_compiled
from gradsurgery._torch.optimizers import is_inner_step
from gradsurgery._torch.scalers import stepped_by_scaler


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

    def __init__(self, session: Session, optimizers: Sequence[Optimizer]) -> None:
        self.metrics: dict[str, float] = {}
        """The tags and values of the last logged step."""
        self._session: Session | None = session
        self._optimizers = optimizers
        self._patches = Patches()
        self._handles = [optimizer.register_step_post_hook(self._after_step) for optimizer in optimizers]
        self._steps_taken = 0
        scaler = session.engine.context.host.scaler
        if scaler is None:
            self._handles += [optimizer.register_step_pre_hook(self._refuse_unknown_scaler) for optimizer in optimizers]
        else:
            self._patches.wrap(
                scaler, "step", lambda step, args, kwargs: self._step_through_scaler(step, *args, **kwargs)
            )

    def remove(self) -> None:
        """Take the rules off. A second call does nothing."""
        self._end(completed=True)

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self._end(completed=kind is None)

    def _end(self, *, completed: bool) -> None:
        session, self._session = self._session, None
        if session is None:
            return
        try:
            if completed:
                session.end(alone=True)
        finally:
            session.close()
            self._patches.undo()
            for handle in self._handles:
                handle.remove()

    @never_compiled
    def _refuse_unknown_scaler(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._steps_taken == 0 and stepped_by_scaler():
            raise RuleError(
                "the loop steps through a GradScaler that `attach` was not given, so rules and logs would see "
                "scaled gradients and miss skipped steps. Pass `scaler=` to `attach`."
            )

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        session = self._session
        if session is None or is_inner_step(optimizer):
            return
        self._steps_taken += 1
        self._advance(session, optimizer)

    def _step_through_scaler(self, step: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips never reaches the optimizer's hooks, and still counts."""
        before = self._steps_taken
        result = step(optimizer, *args, **kwargs)
        session = self._session
        if (
            session is not None
            and self._steps_taken == before
            and (hooks := session.engine.stepper.hooks_of(optimizer))
        ):
            hooks.announce(None)
            hooks.announced = False
            self._advance(session, hooks.optimizer)
        return result

    def _advance(self, session: Session, optimizer: Optimizer) -> None:
        if optimizer is self._optimizers[-1]:
            reading = session.end_step()
            self.metrics = self.metrics if reading is None else reading.scalars
            session.begin_step(session.steps_done)


def attach(
    model: torch.nn.Module,
    rules: Rules,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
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
    given = optimizer if isinstance(optimizer, Sequence) else [] if optimizer is None else [optimizer]
    optimizers = list({id(inner): inner for inner in map(innermost, given)}.values())
    if total_steps is not None and (
        isinstance(total_steps, bool) or not isinstance(total_steps, int) or total_steps < 1
    ):
        raise RuleError(f"`total_steps` must be a positive count of steps, not {total_steps!r}.")
    groups = [ddp.process_group for ddp in ddp_wrappers(model)]
    info = HostInfo(
        has_clock=bool(optimizers),
        unknown_length="Pass `total_steps=` to `attach`, or give a count of steps.",
        scaler=scaler if scaler is not None and scaler.is_enabled() else None,
        ranks=Ranks.of(groups[0] if groups else None),
        **facts_of_wrappers(model),
    )
    # Each rank reads the rules itself, so that attaching needs no collective.
    source = RuleSource(source_of(rules), allowed_packages(allow_imports), Ranks())
    session = Session(_Loop(model, info, optimizers), source)
    try:
        session.begin(0, total_steps)
        session.begin_step(0)
        return Attachment(session, optimizers)
    except BaseException:
        session.close()
        raise
