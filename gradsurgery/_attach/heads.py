"""The layers of `combine`: the shared tensor gets a branch for each head, and their gradients meet in one node."""

import functools
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsurgery._attach.live import LiveRule, LiveSite, Progress
from gradsurgery._attach.sides import Swap, call_with, picked_inputs, picked_outputs
from gradsurgery._attach.taps import Call
from gradsurgery._autograd import containers
from gradsurgery._autograd.arguments import Args, Kwargs
from gradsurgery._autograd.cut import Fan
from gradsurgery._errors import Misfit
from gradsurgery._rules.combine import Combine
from gradsurgery._torch import internals, norms


@dataclass(frozen=True)
class _Shared:
    tensor: weakref.ref[Tensor]
    version: int
    branches: tuple[Tensor, ...]  # Empty where the tensor needs no gradient.


class Heads:
    def __init__(self, live: LiveRule) -> None:
        assert isinstance(live.rule, Combine)
        self._live, self._context = live, live.context
        self._names = [at.site.name for at in live.partners]
        self._merge = live.rule.merger(self._names)
        self._only_measures = live.rule.callee.name == "sum"
        self._shared: dict[int, _Shared] = {}

    def trunk_layer(self, at: LiveSite, call: Call, args: Args, kwargs: Kwargs) -> Any:
        return self._fan_out(at, call(args, kwargs))

    def head_layer(self, position: int, call: Call, args: Args, kwargs: Kwargs) -> Any:
        swaps = self._branches_for(position, args, kwargs) if torch.is_grad_enabled() else []
        return call_with(self._context.aliases, call, args, kwargs, swaps) if swaps else call(args, kwargs)

    @internals.never_compiled
    def _fan_out(self, at: LiveSite, output: Any) -> Any:
        if torch.is_inference_mode_enabled():
            return output
        made: dict[int, Tensor] = {}
        changes = []
        for path, old in picked_outputs(at, output):
            at.reach(Progress.CALLED)
            if not (old.requires_grad and torch.is_grad_enabled()):
                self._remember(old, ())
                continue
            if id(old) not in made:
                at.reach(Progress.READY)
                site = ":".join([at.site.name, *map(str, path)])
                new, *branches = Fan.apply(old, len(self._names) + 1, functools.partial(self._meet, at, site))
                for one in (new, *branches):
                    self._context.aliases.link(old, one, at.label)
                self._remember(new, tuple(branches))
                made[id(old)] = new
            changes.append((path, made[id(old)]))
        return containers.replaced(output, changes) if changes else output

    def _remember(self, tensor: Tensor, branches: tuple[Tensor, ...]) -> None:
        key = id(tensor)
        self._shared[key] = _Shared(
            weakref.ref(tensor, lambda _: self._shared.pop(key, None)), internals.version(tensor), branches
        )

    @internals.never_compiled
    def _branches_for(self, position: int, args: Args, kwargs: Kwargs) -> list[Swap]:
        at = self._live.partners[position]
        found = [(path, tensor, self._shared.get(id(tensor))) for path, tensor in picked_inputs(at, args, kwargs, None)]
        swaps: list[Swap] = [
            (path, tensor, shared.branches[position], True)
            for path, tensor, shared in found
            if shared is not None and shared.branches and shared.version == internals.version(tensor)
        ]
        at.reach(Progress.READY if swaps else Progress.CALLED)
        is_frozen = any(shared is not None and not tensor.requires_grad for _, tensor, shared in found)
        is_recomputing = internals.backward_id() != internals.NO_BACKWARD and internals.is_checkpoint_hook(
            internals.innermost_hooks()
        )
        if not (swaps or is_frozen or is_recomputing):
            raise at.error(
                f"this head does not receive the very tensor that is {self._live.sites[0].site}. Something lies "
                "between them, such as a reshape, an in-place op or a reentrant checkpoint. Put `output` on the "
                "last module that the heads share, or name as heads the modules that it feeds."
            )
        return swaps

    def _meet(self, at: LiveSite, site: str, rest: Tensor | None, *heads: Tensor | None) -> Tensor | None:
        """`rest` comes from the tensor's other users."""
        self._context.aliases.check()
        present = [grad for grad in heads if grad is not None]
        if not present:
            return rest
        for place, grad in zip((at, *self._live.partners), (present[0], *heads), strict=True):
            if grad is not None:
                place.reach(Progress.ACTED)
        if self._only_measures and not self._context.measuring:
            return functools.reduce(torch.add, present if rest is None else [*present, rest])
        like, scale = present[0], self._context.loss_scale()
        rows = [(torch.zeros_like(like) if grad is None else grad).reshape(-1) for grad in heads]
        matrix = torch.stack(rows).to(torch.promote_types(like.dtype, torch.float32))
        matrix = matrix if scale is None else matrix / scale
        if self._context.measuring:
            self._measure_heads(matrix.detach())
            self._measure("before", matrix.detach().sum(0), rest, scale)
        try:
            with torch.autocast(like.device.type, enabled=False):
                merged = self._merge(matrix, site, self._live)
        except Misfit as misfit:
            raise at.error(misfit) from misfit.__cause__
        if self._context.measuring:
            self._measure("after", merged.detach(), rest, scale)
        if scale is not None:  # An overflow must reach the scaler.
            merged = torch.where(matrix.isfinite().all(0), merged, torch.nan) * scale
        merged = merged.to(like.dtype).view(like.shape)
        return merged if rest is None else merged + rest

    def _measure(self, tag: str, merged: Tensor, rest: Tensor | None, scale: Tensor | None) -> None:
        if rest is not None:
            merged = merged + rest.detach().reshape(-1).to(merged.dtype) / (1 if scale is None else scale)
        self._live.report(tag, norms.norm(merged))

    def _measure_heads(self, matrix: Tensor) -> None:
        products = matrix @ matrix.T
        for row, name in enumerate(self._names):
            self._live.report(f"norm/{name}", products[row, row].sqrt())
        for (row, one), (column, other) in itertools.combinations(enumerate(self._names), 2):
            parts = [products[row, column], products[row, row], products[column, column]]
            self._live.report(f"cosine/{one}/{other}", torch.stack(parts))
