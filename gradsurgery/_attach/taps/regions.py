"""Stops a checkpoint from being recomputed after the rules that shaped its forward are gone."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from gradsurgery._attach.live import AnySite
from gradsurgery._attach.taps.tap import Call, Wrapper
from gradsurgery._calls.arguments import Args, Kwargs
from gradsurgery._errors import RuleError
from gradsurgery._torch.checkpoints import open_regions


class RegionGuard:
    """Guards the checkpointed regions in which the taps of one wiring ran."""

    def __init__(self) -> None:
        self.rules_are_gone = False
        self._guarded: weakref.WeakSet[Any] = weakref.WeakSet()

    def wrappers(self, sites: Sequence[AnySite]) -> list[Wrapper]:
        """The guard's wrapper for a call with these sites, if it needs one."""
        acting = [site for site in sites if site.rule.changes_graph]
        shaping = [site for site in acting if site.rule.changes_values or site.rule.drops_graph]
        return [functools.partial(self._guard, (shaping or acting)[0].label, bool(shaping))] if acting else []

    def _guard(self, label: str, shapes_forward: bool, call: Call, args: Args, kwargs: Kwargs) -> Any:
        """A reentrant region builds its graph when it is recomputed. Any other only computes its values again."""
        if (shapes_forward or not torch.is_grad_enabled()) and not is_compiling():
            for region in open_regions():
                if (shapes_forward or region.reentrant) and region.owner not in self._guarded:
                    self._guarded.add(region.owner)
                    region.around_recomputation(functools.partial(self._only_with_rules, label))
        return call(args, kwargs)

    def _only_with_rules(self, label: str, recompute: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            if self.rules_are_gone:
                raise RuleError(
                    f"{label}: the rules were removed between forward and backward, and a checkpoint would now "
                    "recompute this call without them. Call `backward()` while they are attached."
                )
            return recompute(*args)

        return run
