"""The tensors of a call that a site names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsurgery._attach.live import AnySite
from gradsurgery._attach.taps.objects import stored_tensors
from gradsurgery._calls import containers
from gradsurgery._calls.arguments import Args, Kwargs
from gradsurgery._calls.containers import Found
from gradsurgery._calls.picks import Steps, picked
from gradsurgery._errors import Problem

_EVERYTHING: tuple[Steps, ...] = ((),)


def picked_inputs(site: AnySite, args: Args, kwargs: Kwargs, picks: tuple[Steps, ...] | None) -> Found:
    if picks is None and not kwargs and len(args) == 1 and type(args[0]) is Tensor:
        return [((0,), args[0])] if containers.is_floating(args[0]) else []
    return _picked(site, lambda steps: site.planned.signature.picked(args, kwargs, steps), picks, is_input=True)


def picked_outputs(site: AnySite, output: Any) -> Found:
    if site.planned.picks is None and type(output) is Tensor:
        return [((), output)] if containers.is_floating(output) else []
    return _picked(site, lambda steps: picked(output, steps), site.planned.picks, is_input=False)


def _picked(site: AnySite, find: Callable[[Steps], Found], picks: tuple[Steps, ...] | None, *, is_input: bool) -> Found:
    """Those that objects keep come last, so that a cache or a config never supplies a call's first tensor."""
    try:
        found = [entry for steps in picks or _EVERYTHING for entry in find(steps)]
        tensors = {path: item for path, item in found if isinstance(item, Tensor)}
        for path, item in found if len(tensors) < len(found) and torch.is_grad_enabled() else ():
            if not isinstance(item, Tensor):
                tensors.update(stored_tensors(site, item, path, is_input=is_input))
        return list(tensors.items())
    except Problem as problem:
        if not torch.is_grad_enabled() and not site.rule.changes_values:
            return []
        raise site.error(problem) from None
