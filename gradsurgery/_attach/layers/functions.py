"""The layer of `function`."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradsurgery._attach.cut_off import CutOff
from gradsurgery._attach.live import LiveSite, Progress
from gradsurgery._attach.probes import Probe
from gradsurgery._attach.taps import Call
from gradsurgery._autograd import containers
from gradsurgery._autograd.arguments import Args, Kwargs
from gradsurgery._errors import Misfit, RuleError
from gradsurgery._rules.function import SwapFunction
from gradsurgery._torch import internals


class Replacement:
    def __init__(self, at: LiveSite, cut_off: CutOff) -> None:
        assert isinstance(at.live.rule, SwapFunction)
        self._at, self._rule, self._cut_off = at, at.live.rule, cut_off
        self._context = at.live.context
        self._parameters = [operator.attrgetter(name) for name in self._rule.parameters]
        self._before, self._after = (Probe(self._context, at.live.norm(tag)) for tag in ("before", "after"))
        self._has_had_gradient = False

    def __call__(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        below_compiler = is_compiling() or internals.frame_compiler() is not None
        return (self._uncompiled if below_compiler else self._run)(args, kwargs)

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        at, site = self._at, self._at.site
        at.reach(Progress.ACTED)
        parameters = tuple(get(site.module) for get in self._parameters)
        try:
            output = self._rule.call(site.signature, args, kwargs, parameters)
        except (Misfit, RuleError) as problem:
            raise at.error(Misfit(str(problem))) from problem.__cause__
        if torch.is_grad_enabled() and (self._context.measuring or not self._has_had_gradient):
            for node in {tensor.grad_fn for _, tensor in containers.tensors_in(output)} - {None}:
                node.register_hook(self._on_gradient)  # type: ignore[union-attr]
        return output

    _uncompiled = internals.never_compiled(_run)

    def _on_gradient(self, leaving: tuple[Tensor | None, ...], entering: tuple[Tensor | None, ...]) -> None:
        for probe, grads in ((self._before, entering), (self._after, leaving)):
            for grad in grads:
                if grad is not None:
                    probe(grad)
        if not self._has_had_gradient:
            self._has_had_gradient = True
            self._cut_off.on_gradient(self._at)
