"""The tensors of a call that a site names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsurgery._attach.live import LiveSite
from gradsurgery._calls import containers
from gradsurgery._calls.arguments import Args, Kwargs
from gradsurgery._calls.containers import Found
from gradsurgery._calls.picks import Steps, picked
from gradsurgery._errors import Problem

_EVERYTHING: tuple[Steps, ...] = ((),)


def picked_inputs(at: LiveSite, args: Args, kwargs: Kwargs, picks: tuple[Steps, ...] | None) -> Found:
    if picks is None and not kwargs and len(args) == 1 and type(args[0]) is Tensor:
        return [((0,), args[0])] if containers.is_floating(args[0]) else []
    return _picked(at, lambda steps: at.planned.signature.picked(args, kwargs, steps), picks)


def picked_outputs(at: LiveSite, output: Any) -> Found:
    if at.planned.picks is None and type(output) is Tensor:
        return [((), output)] if containers.is_floating(output) else []
    return _picked(at, lambda steps: picked(output, steps), at.planned.picks)


def _picked(at: LiveSite, find: Callable[[Steps], Found], picks: tuple[Steps, ...] | None) -> Found:
    try:
        return list({path: tensor for steps in picks or _EVERYTHING for path, tensor in find(steps)}.items())
    except Problem as problem:
        if not torch.is_grad_enabled() and not at.live.rule.changes_values:
            return []
        raise at.error(problem) from None
