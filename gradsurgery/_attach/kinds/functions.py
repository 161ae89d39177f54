"""The wrapper of `function`."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradsurgery._attach.checks.unreached import UnreachedParameters
from gradsurgery._attach.live import LiveSite, Progress
from gradsurgery._attach.probes import Probe
from gradsurgery._attach.taps.tap import Call
from gradsurgery._calls import containers
from gradsurgery._calls.arguments import Args, Kwargs
from gradsurgery._errors import Problem, RuleError
from gradsurgery._rules.function import SwapFunction
from gradsurgery._torch.compiler import frame_compiler, never_compiled


class Replacement:
    def __init__(self, at: LiveSite, unreached: UnreachedParameters) -> None:
        assert isinstance(at.live.rule, SwapFunction)
        self._at, self._rule, self._unreached = at, at.live.rule, unreached
        self._context = at.live.context
        self._parameters = [operator.attrgetter(name) for name in self._rule.parameters]
        self._before, self._after = (Probe(self._context, at.live.norm(tag)) for tag in ("before", "after"))
        self._has_had_gradient = False

    def __call__(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        below_compiler = is_compiling() or frame_compiler() is not None
        return (self._uncompiled if below_compiler else self._run)(args, kwargs)

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        at, site = self._at, self._at.planned
        at.reach(Progress.ACTED)
        parameters = tuple(get(site.module) for get in self._parameters)
        try:
            output = self._rule.call(site.signature, args, kwargs, parameters)
        except (Problem, RuleError) as problem:
            raise at.error(Problem(str(problem))) from problem.__cause__
        if torch.is_grad_enabled() and (self._context.measuring or not self._has_had_gradient):
            for node in {tensor.grad_fn for _, tensor in containers.tensors_in(output)} - {None}:
                node.register_hook(self._on_gradient)  # type: ignore[union-attr]
        return output

    _uncompiled = never_compiled(_run)

    def _on_gradient(self, leaving: tuple[Tensor | None, ...], entering: tuple[Tensor | None, ...]) -> None:
        for probe, grads in ((self._before, entering), (self._after, leaving)):
            for grad in grads:
                if grad is not None:
                    probe(grad)
        if not self._has_had_gradient:
            self._has_had_gradient = True
            self._unreached.on_gradient(self._at)
