"""Runs the rules on parameters when their optimizer steps."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradsurgery._attach.context import Context
from gradsurgery._attach.live import LiveRule
from gradsurgery._errors import Misfit, RuleError
from gradsurgery._rules.base import GradientRule, UpdateRule
from gradsurgery._torch import internals, norms, shards


def gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _owned(live: LiveRule, owned: set[int]) -> dict[str, Tensor]:
    return {one.name: one.thing for one in live.planned.parameters if id(one.thing) in owned}


class ParameterRules:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._copies: dict[int, list[tuple[LiveRule, str, Tensor, Tensor]]] = {}
        self._changed: dict[int, tuple[int, weakref.ref[Tensor], int]] = {}

    @torch.no_grad()
    def change_gradients(
        self,
        rules: Sequence[LiveRule],
        optimizer: Optimizer,
        parameters: list[Tensor],
        scale: Tensor | None,
        *,
        first: bool,
    ) -> None:
        """Under LBFGS this runs after each call of the closure, and only the `first` is logged or remembered."""
        owned = {id(one) for one in parameters if one.grad is not None and not self._is_done(one, optimizer)}
        overflowed: bool | None = None
        for live in rules:
            rule, chosen = live.rule, _owned(live, owned)
            if not isinstance(rule, GradientRule) or not chosen:
                continue
            if not live.stepped and (advice := rule.advice(optimizer)) is not None:
                self._context.warn((live.planned.name, "advice"), f"{live.planned.label}: {advice}")
            live.stepped.update(chosen)
            if rule.keeps_state and live.has_loss_scaler and overflowed is None:
                overflowed = self.has_overflowed(parameters)
            self._measure(live, "before", chosen, scale, first)
            if not (rule.keeps_state and overflowed):  # The scaler skips this step, so no state may see it.
                self._change(live, rule, chosen, None if rule.linear else scale, first)
            self._measure(live, "after", chosen, scale, first)

    def _measure(self, live: LiveRule, tag: str, chosen: dict[str, Tensor], scale: Tensor | None, first: bool) -> None:
        if live.measuring and first:
            grads = gradients_of(list(chosen.values()))
            live.norm(tag).add_parameters(grads or [next(iter(chosen.values())).new_zeros(())], scale)

    def _change(
        self, live: LiveRule, rule: GradientRule, chosen: dict[str, Tensor], scale: Tensor | None, first: bool
    ) -> None:
        grads = [] if scale is None else gradients_of(list(chosen.values()))
        for grad in grads:
            shards.local(grad).div_(scale.to(grad.device))  # type: ignore[union-attr]
        try:
            with live.as_aside(not first):
                rule.change_parameters(chosen, live)
        except Misfit as misfit:
            raise RuleError(f"{live.planned.label}: {misfit}") from misfit.__cause__
        for grad in [] if scale is None else gradients_of(list(chosen.values())):
            shards.local(grad).mul_(scale.to(grad.device))  # type: ignore[union-attr]

    def has_overflowed(self, parameters: list[Tensor]) -> bool:
        """Waits for the device, as the loss scaler itself does."""
        found = norms.norms(gradients_of(parameters) or [parameters[0].new_zeros(())])
        return self._context.setting.ranks.any([not bool(found.isfinite().all())], found.device)[0]

    def _is_done(self, parameter: Tensor, optimizer: Optimizer) -> bool:
        """Whether another optimizer that also owns it has just stepped on this very gradient."""
        done = self._changed.get(id(parameter))
        grad = parameter.grad
        return (
            done is not None
            and grad is not None
            and done[0] != id(optimizer)
            and done[1]() is grad
            and done[2] == internals.version(grad)
        )

    def note_shared(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                self._changed[id(parameter)] = (
                    id(optimizer),
                    weakref.ref(parameter.grad),
                    internals.version(parameter.grad),
                )

    @torch.no_grad()
    def before_update(self, rules: Sequence[LiveRule], optimizer: Optimizer, parameters: list[Tensor]) -> None:
        owned = {id(one) for one in parameters if not torch.nn.parameter.is_lazy(one)}
        copies = self._copies[id(optimizer)] = []
        for live in sorted(rules, key=lambda live: getattr(live.rule, "has_last_word", False)):
            rule = live.rule
            if not isinstance(rule, UpdateRule):
                continue
            for name, parameter in _owned(live, owned).items():
                if rule.watches(parameter, optimizer):
                    try:
                        copy = shards.local(parameter).clone() if rule.slice is None else rule.slice.read(parameter)
                    except Misfit as misfit:
                        raise RuleError(f"{live.planned.label}: at {name!r}, {misfit}") from None
                    copies.append((live, name, parameter, copy))

    @torch.no_grad()
    def after_update(self, optimizer: Optimizer) -> None:
        for live, name, parameter, before in self._copies.pop(id(optimizer), ()):
            rule = live.rule
            assert isinstance(rule, UpdateRule)
            live.stepped.add(name)
            after = shards.local(parameter) if rule.slice is None else rule.slice.read(parameter)
            revised = rule.revised(before, after, live)
            if live.measuring and not isinstance(rule, GradientRule):
                live.norm("before").add_shard(after - before, parameter)
                live.norm("after").add_shard(revised - before, parameter)
            after.copy_(revised) if rule.slice is None else rule.slice.write(parameter, revised)
