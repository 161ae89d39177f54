"""The engine behind both doors: rules on a model, a clock, and the numbers of each logged step."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsurgery._attach.checks.edits import check_edit
from gradsurgery._attach.checks.idle import PATIENCE, warn_of_idle
from gradsurgery._attach.checks.refusals import check_fitness
from gradsurgery._attach.checks.unreached import UnreachedParameters
from gradsurgery._attach.context import Context, HostInfo
from gradsurgery._attach.kinds.saving import Budget
from gradsurgery._attach.live import LiveRule, Progress
from gradsurgery._attach.monitor import Monitor, Reading
from gradsurgery._attach.step.stepper import Stepper
from gradsurgery._attach.taps.wiring import Wiring
from gradsurgery._autograd.saved.saver import Saver
from gradsurgery._errors import Problem
from gradsurgery._measure.meter import Meter
from gradsurgery._plan.index import ModelIndex
from gradsurgery._plan.plan import Plan, make_plan
from gradsurgery._rules.replace_saved import ReplaceSaved
from gradsurgery._spec.load import Spec
from gradsurgery._torch.compiler import forget_compiled_code

_attached: weakref.WeakSet["Engine"] = weakref.WeakSet()


class Prepared(NamedTuple):
    """Rules that are known to fit."""

    plan: Plan
    budgets: dict[str, Budget]


class Engine:
    def __init__(self, index: ModelIndex, setting: HostInfo) -> None:
        self.index = index
        self.context = Context(setting)
        self.plan: Plan | None = None
        self.rules: list[LiveRule] = []
        self._saver = Saver(self.index.model)
        self._unreached = UnreachedParameters(self.context, self.index)
        self.stepper = Stepper(self.context, self._unreached)
        self._wiring: Wiring | None = None
        self._wired: list[LiveRule] | None = None
        self._budgets: dict[str, Budget] = {}
        self._unjudged: list[LiveRule] = []
        self._last_step: int | None = None

    # Rules

    def prepare(self, spec: Spec, *, is_edit: bool = False) -> Prepared:
        """Raise every problem with these rules on this model and in this run. Changes nothing."""
        plan = make_plan(spec, self.index)
        check_fitness(plan, self.context.setting, (one.plan for one in _attached if one.plan and one is not self))
        if is_edit and self.plan is not None:
            check_edit(plan, self.plan, self.context.setting)
        budgets = {}
        for planned in plan.rules:
            if isinstance(planned.rule, ReplaceSaved) and self.context.setting.trains:
                kept = self._budgets[planned.name] if self._unchanged(planned.name, planned.rule) else None
                try:
                    budgets[planned.name] = kept or Budget(planned.rule.codec(), self._saver)
                except Problem as problem:
                    spec.document.report(("rules", planned.name, "with"), str(problem))
        spec.document.raise_problems()
        return Prepared(plan, budgets)

    def adopt(self, prepared: Prepared) -> None:
        """Take these rules from the next `move_to` on. Unchanged ones keep their state."""
        plan, budgets = prepared
        context, meter = self.context, Meter(self.context.setting.ranks)
        rules, unjudged = [], []
        for planned in plan.rules:
            if context.setting.trains or planned.rule.changes_values:
                rules.append(LiveRule(planned, context, meter))
                earlier = self._unchanged(planned.name, planned.rule)
                if earlier is not None:
                    rules[-1].continue_from(earlier)
                unjudged += [rules[-1]] if earlier is None or earlier in self._unjudged else []
        earlier_monitor = None if self.plan is None else self.monitor
        if earlier_monitor is not None:
            earlier_monitor.order.stop()
        self.plan, self.rules, self._unjudged, self._budgets = plan, rules, unjudged, budgets
        self._wired = None
        self.monitor: Monitor = Monitor(plan, context, meter, earlier_monitor)
        _attached.add(self)
        for warning in plan.warnings:
            context.warn(warning, warning)

    def _unchanged(self, name: str, rule: object) -> LiveRule | None:
        return next((live for live in self.rules if live.planned.name == name and live.rule == rule), None)

    def remove(self) -> None:
        self.context.measuring, self.context.batch = False, None
        self._unwire()
        self.stepper.watch(())
        self.context.aliases.clear()
        if self.plan is not None:
            self.monitor.order.stop()
        _attached.discard(self)

    def _unwire(self) -> None:
        if self._wiring is not None:
            self._wiring.remove()
        self._wiring = self._wired = None
        self._saver.close()

    # The clock

    def move_to(self, step: int) -> None:
        """Put on the rules that hold at this step, with their numbers."""
        self.context.step = step
        for live in self.rules:
            live.move_to(step)
        wanted = [live for live in self.rules if live.is_active and not live.planned.parameters]
        if wanted != self._wired:
            if self._wiring is not None and (self._wiring.has_taps or wanted):
                forget_compiled_code()
            self._unwire()
            self._wiring, self._wired = Wiring(self.context, self.index, self._saver, self._unreached), wanted
            self._wiring.install(wanted, self._budgets, self.monitor.observers)

    def begin_step(self, step: int) -> None:
        self.move_to(step)
        self._saver.restart(step * self.context.setting.ranks.size + self.context.setting.ranks.rank)
        self.stepper.begin_step([live for live in self.rules if live.is_active], self.monitor)
        self.begin_batch(None)

    def begin_batch(self, batch: Any) -> None:
        self.context.batch = batch
        self.context.measuring = self.monitor.logs(self.context.step)
        if self.context.measuring:
            self.monitor.order.start()

    def before_backward(self, loss: Tensor) -> None:
        self.context.aliases.check_forward(loss)
        self._saver.finish([loss])

    def end_batch(self) -> None:
        self.context.measuring, self.context.batch = False, None
        self._saver.close()
        if self._wiring is not None:
            self._wiring.forget_sources()

    def end_step(self) -> Reading | None:
        self.end_batch()
        self._last_step = self.context.step
        active = [live for live in self.rules if live.is_active]
        for live in active:
            live.active_steps += 1
        self._judge([live for live in self._unjudged if live.active_steps >= PATIENCE])
        return self.monitor.end_step(active, self.device)

    @property
    def device(self) -> torch.device:
        return self.index.parameters[0].member.device if self.index.parameters else torch.device("cpu")

    # Rules that never acted

    def judge_active_rules(self) -> None:
        self._judge([live for live in self._unjudged if live.active_steps])

    def judge_at_end(self, *, alone: bool) -> None:
        """With `alone`, other ranks are not asked, since they may not be here too."""
        if self._last_step is not None:
            self._judge([live for live in self._unjudged if live.active_steps], alone=alone)
            for live in self._unjudged:
                if live.window[0] > self._last_step:
                    message = (
                        f"it never acted, because the run ended at step {self._last_step}, before its 'from_step'."
                    )
                    self.context.warn((live.planned.label, "idle"), f"{live.planned.label}: {message}")
        elif self._wiring is not None and self._wiring.model_ran:
            # No step was taken, and perhaps no backward, so it is enough that a site was ready for one.
            warn_of_idle(self.context, self._wired or [], None, Progress.READY)

    def _judge(self, due: list[LiveRule], *, alone: bool = False) -> None:
        if due:
            self._unjudged = [live for live in self._unjudged if live not in due]
            warn_of_idle(self.context, due, None if alone else self.device, Progress.ACTED)
