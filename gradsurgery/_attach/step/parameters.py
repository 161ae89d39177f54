"""Runs the rules on parameters when their optimizer steps."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradsurgery._attach.context import Context
from gradsurgery._attach.live import AnyRule, LiveRule
from gradsurgery._errors import Problem, RuleError
from gradsurgery._rules.base import GradientRule, UpdateRule
from gradsurgery._torch import norms, shards
from gradsurgery._torch.storages import with_unknown_sharers
from gradsurgery._torch.tensors import gradients_of
from gradsurgery._torch.versions import version


def _owned(live: AnyRule, owned: set[int]) -> dict[str, Tensor]:
    return {entry.name: entry.member for entry in live.planned.parameters if id(entry.member) in owned}


def _rescale(chosen: dict[str, Tensor], apply: Callable[[Tensor, Tensor], Tensor], scale: Tensor) -> None:
    for grad in gradients_of(chosen.values()):
        apply(shards.local(grad), scale.to(grad.device).reshape(()))


def _may_move(parameter: Tensor, optimizer: Optimizer) -> bool:
    """Most of torch's optimizers skip a parameter that has no gradient. Of others that is not known."""
    skips = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)
    return parameter.grad is not None or not skips


class ParameterRules:
    """The rules on parameters that hold in one step."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.on_gradients: list[LiveRule[GradientRule]] = []
        self.on_updates: list[LiveRule[UpdateRule]] = []
        self._copies: dict[int, list[tuple[LiveRule[UpdateRule], Tensor, Tensor]]] = {}
        self._changed: dict[int, tuple[int, weakref.ref[Tensor], int]] = {}

    def __bool__(self) -> bool:
        return bool(self.on_gradients or self.on_updates)

    @torch.no_grad()
    def change_gradients(self, optimizer: Optimizer, parameters: list[Tensor], scale: Tensor | None) -> None:
        rules = self.on_gradients
        fresh = (
            [weight for weight in parameters if not self._is_done(weight, optimizer)] if self._changed else parameters
        )
        owned = {id(weight) for weight in fresh if weight.grad is not None}
        # No state may see a step that the scaler skips. Only `freeze` acts then, since a fused optimizer still runs,
        # and must not meet a gradient for which it has no state.
        guards_state = any(live.rule.keeps_state and live.has_loss_scaler for live in rules)
        overflowed = guards_state and self.has_overflowed(parameters)
        for live in rules:
            chosen = _owned(live, owned)
            if not chosen:
                continue
            if not live.stepped and (advice := live.rule.advice(optimizer)) is not None:
                self._context.warn((live.name, "advice"), f"{live.planned.label}: {advice}")
            live.stepped.update(chosen)
            self._measure(live, "before", chosen, scale)
            if not overflowed or live.rule.withholds_gradients:
                self._change(live, chosen, scale)
            self._measure(live, "after", chosen, scale)
            if live.rule.withholds_gradients:
                frozen = {id(weight) for weight in chosen.values() if weight.grad is None}
                owned -= frozen
                if live.rule.until_step is not None and live.active_steps == 0:
                    # These will thaw, so a rule that waits for them is not idle.
                    for other in (*rules, *self.on_updates):
                        other.awaited.update(_owned(other, frozen))
        if overflowed and scale is not None and not self.has_overflowed(parameters):
            for grad in gradients_of(parameters):  # `freeze` took the overflow away, and the scaler has yet to look.
                norms.elements(grad).fill_(torch.inf)

    def _measure(self, live: AnyRule, tag: str, chosen: dict[str, Tensor], scale: Tensor | None) -> None:
        if live.measuring:
            parameters = list(chosen.values())
            grads = gradients_of(parameters) or [torch.zeros((), device=parameters[0].device)]
            live.norm(tag).add_parameters(grads, scale)

    def _change(self, live: LiveRule[GradientRule], chosen: dict[str, Tensor], scale: Tensor | None) -> None:
        rule = live.rule
        # Rules work in place, and after `a[None] + b[None]` autograd gives both gradients the same memory.
        parameters = list(chosen.values())
        grads = gradients_of(parameters)
        for position in with_unknown_sharers(grads):
            parameters[position].grad = grads[position].clone()
        if scale is not None and not rule.linear:
            _rescale(chosen, Tensor.div_, scale)
        try:
            rule.change_parameters(chosen, live)
        except Problem as problem:
            raise RuleError(f"{live.planned.label}: {problem}") from problem.__cause__
        if scale is not None and not rule.linear:
            _rescale(chosen, Tensor.mul_, scale)

    def has_overflowed(self, parameters: list[Tensor]) -> bool:
        """Waits for the device, as the loss scaler itself does."""
        grads = gradients_of(parameters)
        # Norms are quick, but can overflow where no element does.
        found = bool(grads) and not norms.norms(grads).isfinite().all() and not norms.peaks(grads).isfinite().all()
        return self._context.host.ranks.any([found], parameters[0].device)[0]

    def _is_done(self, parameter: Tensor, optimizer: Optimizer) -> bool:
        """Whether another optimizer that also owns it has just stepped on this very gradient."""
        done = self._changed.get(id(parameter))
        grad = parameter.grad
        return (
            done is not None
            and grad is not None
            and done[0] != id(optimizer)
            and done[1]() is grad
            and done[2] == version(grad)
        )

    def note_shared(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                self._changed[id(parameter)] = id(optimizer), weakref.ref(parameter.grad), version(parameter.grad)

    @torch.no_grad()
    def before_update(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        owned = {id(weight) for weight in parameters if not torch.nn.parameter.is_lazy(weight)}
        copies = self._copies[id(optimizer)] = []
        for live in sorted(self.on_updates, key=lambda live: live.rule.has_last_word):
            rule = live.rule
            watched = {name: weight for name, weight in _owned(live, owned).items() if _may_move(weight, optimizer)}
            live.stepped.update(watched)
            for name, parameter in () if rule.leaves_update_alone(live) and not live.measuring else watched.items():
                try:
                    copy = shards.local(parameter).clone() if rule.slice is None else rule.slice.read(parameter)
                except Problem as problem:
                    raise RuleError(f"{live.planned.label}: at {name!r}, {problem}") from None
                copies.append((live, parameter, copy))

    @torch.no_grad()
    def after_update(self, optimizer: Optimizer) -> None:
        for live, parameter, before in self._copies.pop(id(optimizer), ()):
            rule = live.rule
            after = shards.local(parameter) if rule.slice is None else rule.slice.read(parameter)
            revised = rule.revised(before, after, live)
            if live.measuring and rule.logs_update:
                for tag, values in (("before", after), ("after", revised)):  # A mask of -inf has not moved.
                    live.norm(tag).add_shard((values - before).masked_fill_(before.isinf(), 0), parameter)
            after.copy_(revised) if rule.slice is None else rule.slice.write(parameter, revised)
