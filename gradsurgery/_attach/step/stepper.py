"""What happens around each optimizer's step: rules on parameters, then measurements."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from gradsurgery._attach.checks.unreached import UnreachedParameters
from gradsurgery._attach.context import Context
from gradsurgery._attach.live import AnyRule
from gradsurgery._attach.monitor import Monitor
from gradsurgery._attach.states import Snapshot
from gradsurgery._attach.step.optimizers import OptimizerHooks, innermost, parameters_of
from gradsurgery._attach.step.parameters import ParameterRules
from gradsurgery._torch.scalers import is_unscaled


class Stepper:
    """Listens to the optimizers of one run."""

    def __init__(self, context: Context, unreached: UnreachedParameters) -> None:
        self._context, self._unreached = context, unreached
        self._rules = ParameterRules(context)
        self._hooks: dict[int, OptimizerHooks] = {}
        self._monitor: Monitor | None = None
        self._stateful: list[str] = []  # Rules on activations, whose state changes during backward.
        self._states_at_start: Snapshot = {}
        self._states_to_keep: Snapshot = {}
        self._updating: set[int] = set()

    def watch(self, optimizers: Iterable[Any]) -> None:
        wanted = {id(optimizer): optimizer for optimizer in map(innermost, optimizers)}
        for key in self._hooks.keys() - wanted.keys():
            self._hooks.pop(key).remove()
        for key in wanted.keys() - self._hooks.keys():
            self._hooks[key] = OptimizerHooks(wanted[key], self)

    def hooks_of(self, optimizer: Any) -> OptimizerHooks | None:
        return self._hooks.get(id(innermost(optimizer)))

    def apply_rules(self, optimizer: Any) -> None:
        """Act on this optimizer's gradients now, ahead of the host's clipping. Its step does not repeat that."""
        scaler, hooks = self._context.host.scaler, self.hooks_of(optimizer)
        if hooks is not None:
            is_scaled = scaler is not None and not is_unscaled(scaler, hooks.optimizer)  # As for a fused optimizer.
            hooks.announce(self._context.loss_scale() if is_scaled else None)

    def begin_step(self, active: list[AnyRule], rules: ParameterRules, monitor: Monitor) -> None:
        self._rules, self._monitor = rules, monitor
        self._stateful = [live.name for live in active if live.sites and live.rule.keeps_state]
        self._updating.clear()
        for hooks in self._hooks.values():
            hooks.announced = False
        if self._context.host.scaler is not None:
            self._states_at_start = self._context.states.snapshot(self._stateful)

    def on_gradients(self, optimizer: Optimizer, loss_scale: Tensor | None) -> None:
        context, monitor, rules = self._context, self._monitor, self._rules
        if monitor is None:
            return
        first = id(optimizer) not in self._updating
        measures = first and (context.clock.measuring or monitor.measures_every_step)
        if not (rules or measures or self._unreached.is_pending or self._states_at_start):
            return
        parameters = parameters_of(optimizer)
        if context.host.hides_gradients is None:
            self._unreached.check(parameters)
        if self._states_at_start and rules.has_overflowed(parameters):
            context.states.restore(copy.deepcopy(self._states_at_start))
        if rules.on_gradients:
            # LBFGS calls its closure again and again. Logs and states take only the first call.
            kept = context.states.snapshot([] if first else [live.name for live in rules.on_gradients])
            rules.change_gradients(optimizer, parameters, loss_scale)
            context.states.restore(kept)
        if measures:
            monitor.on_gradients(parameters, loss_scale)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._rules.on_updates:
            self._rules.before_update(optimizer, parameters_of(optimizer))
        if self._monitor is not None and self._context.clock.measuring and self._monitor.looks_at_updates:
            self._monitor.before_update(id(optimizer), parameters_of(optimizer), getattr(optimizer, "grad_scale", None))
        self._updating.add(id(optimizer))
        self._context.clock.pause()
        self._states_to_keep = self._context.states.snapshot(self._stateful if isinstance(optimizer, LBFGS) else [])

    def after_update(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._updating or self._monitor is None:
            return
        self._updating.remove(id(optimizer))
        self._context.clock.resume()
        self._context.states.restore(self._states_to_keep)
        self._rules.after_update(optimizer)
        if len(self._hooks) > 1 and self._rules:
            self._rules.note_shared(optimizer, parameters_of(optimizer))
        self._monitor.after_update(id(optimizer))
