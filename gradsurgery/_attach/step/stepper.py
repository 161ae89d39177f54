"""What happens around each optimizer's step: rules on parameters, then measurements."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from gradsurgery._attach.checks.unreached import UnreachedParameters
from gradsurgery._attach.context import Context
from gradsurgery._attach.live import LiveRule
from gradsurgery._attach.monitor import Monitor
from gradsurgery._attach.step.optimizers import OptimizerHooks, innermost, parameters_of
from gradsurgery._attach.step.parameters import ParameterRules


class Stepper:
    def __init__(self, context: Context, unreached: UnreachedParameters) -> None:
        self._context, self._unreached = context, unreached
        self._parameter_rules = ParameterRules(context)
        self._hooks: dict[int, OptimizerHooks] = {}
        self._monitor: Monitor | None = None
        self._rules: list[LiveRule] = []
        self._stateful: list[LiveRule] = []  # Rules on activations, whose state changes during backward.
        self._states_at_start: list[Any] = []
        self._states_to_keep: list[Any] = []
        self._updating: set[int] = set()
        self._was_measuring = False

    def watch(self, optimizers: Iterable[Any]) -> None:
        wanted = {id(one): one for one in map(innermost, optimizers)}
        for key in self._hooks.keys() - wanted.keys():
            self._hooks.pop(key).remove()
        for key in wanted.keys() - self._hooks.keys():
            self._hooks[key] = OptimizerHooks(wanted[key], self)

    def hooks_of(self, optimizer: Any) -> OptimizerHooks | None:
        return self._hooks.get(id(innermost(optimizer)))

    def begin_step(self, active: list[LiveRule], monitor: Monitor) -> None:
        self._monitor = monitor
        self._rules = [live for live in active if live.planned.parameters]
        self._stateful = [live for live in active if live.sites and live.rule.keeps_state]
        self._updating.clear()
        for hooks in self._hooks.values():
            hooks.announced = False
        if self._context.setting.scaler is not None:
            self._states_at_start = [copy.deepcopy(live.states) for live in self._stateful]

    def on_gradients(self, optimizer: Optimizer, loss_scale: Tensor | None) -> None:
        context, monitor = self._context, self._monitor
        if monitor is None:
            return
        first = id(optimizer) not in self._updating
        measures = first and (context.measuring or monitor.measures_every_step)
        if not (self._rules or measures or self._unreached.is_pending or self._states_at_start):
            return
        parameters = parameters_of(optimizer)
        if context.setting.hides_gradients is None:
            self._unreached.check(parameters)
        if self._states_at_start and self._parameter_rules.has_overflowed(parameters):
            self._set_states(copy.deepcopy(self._states_at_start))
        if self._rules:
            self._parameter_rules.change_gradients(self._rules, optimizer, parameters, loss_scale, first=first)
        if measures:
            monitor.on_gradients(parameters, loss_scale)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._rules:
            self._parameter_rules.before_update(self._rules, optimizer, parameters_of(optimizer))
        if self._monitor is not None and self._context.measuring and self._monitor.looks_at_updates:
            self._monitor.before_update(id(optimizer), parameters_of(optimizer), getattr(optimizer, "grad_scale", None))
        # LBFGS calls its closure again and again. Logs and states take only the first call.
        self._updating.add(id(optimizer))
        self._was_measuring, self._context.measuring = self._context.measuring, False
        self._states_to_keep = [live.states for live in self._stateful]
        if isinstance(optimizer, LBFGS):
            self._set_states(copy.deepcopy(self._states_to_keep))

    def after_update(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._updating or self._monitor is None:
            return
        self._updating.remove(id(optimizer))
        self._context.measuring = self._was_measuring
        self._set_states(self._states_to_keep)
        self._parameter_rules.after_update(optimizer)
        if len(self._hooks) > 1 and self._rules:
            self._parameter_rules.note_shared(optimizer, parameters_of(optimizer))
        self._monitor.after_update(id(optimizer))

    def _set_states(self, states: list[Any]) -> None:
        for live, state in zip(self._stateful, states, strict=True):
            live.states = state
