"""The layers of a `transfer` whose source and target are two calls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from gradsurgery._attach.cut_off import CutOff
from gradsurgery._attach.layers.passing import call_with
from gradsurgery._attach.layers.picking import picked_inputs, picked_outputs
from gradsurgery._attach.layers.transfers import ACROSS_REENTRANT, Grafter, Source
from gradsurgery._attach.live import LiveSite, Progress
from gradsurgery._attach.taps import Call
from gradsurgery._autograd.arguments import Args, Kwargs
from gradsurgery._autograd.containers import Found
from gradsurgery._torch import internals


class PairTransfer(Grafter):
    """Pairs each call of the target with the latest call of the source in that forward."""

    def __init__(self, source: LiveSite, target: LiveSite, cut_off: CutOff) -> None:
        super().__init__(target, cut_off)
        self._source = source
        self.in_model_call = False
        # Two places, so that a new call of the model can drop its last source without first reading it.
        self._from_model_call: Source | None = None
        self._from_elsewhere: Source | None = None

    def forget_last_model_call(self) -> None:
        self._from_model_call = None

    def forget(self) -> None:
        self._from_model_call = self._from_elsewhere = None

    def on_gradient(self) -> None:
        super().on_gradient()
        self._source.reach(Progress.ACTED)
        internals.after_this_backward(self.forget)

    def source_layer(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        at = self._source
        if at.site.side == "input":
            self._put(lambda: picked_inputs(at, args, kwargs, at.site.picks))
            return call(args, kwargs)
        output = call(args, kwargs)
        self._put(lambda: picked_outputs(at, output))
        return output

    def target_layer(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        at = self.at
        if not torch.is_grad_enabled():
            return call(args, kwargs)
        if at.site.side == "input":
            swaps = self.swaps(self._take(), picked_inputs(at, args, kwargs, at.site.picks))
            return call_with(self.aliases, call, args, kwargs, swaps) if swaps else call(args, kwargs)
        return self.grafted(self._take, call, args, kwargs)

    def _put(self, find: Callable[[], Found]) -> None:
        source = Source(None)
        if torch.is_grad_enabled():
            at = self._source
            at.reach(Progress.READY)
            source = self.capture(at, find())
            if not is_compiling():
                regions = tuple(id(region.owner) for region in internals.open_regions())
                source = Source(source.tensor, source.version, internals.backward_id(), regions)
        self._from_model_call, self._from_elsewhere = (source, None) if self.in_model_call else (None, source)

    def _take(self) -> Source:
        source = self._from_model_call if self._from_model_call is not None else self._from_elsewhere
        if not is_compiling() and source is not None and source.backward != internals.backward_id():
            source = None
        if source is None:
            if not is_compiling() and internals.backward_id() != internals.NO_BACKWARD:
                raise self.at.error(ACROSS_REENTRANT)
            raise self.at.error(
                f"the target ran, but its source, {self._source.site}, has not run before it in this forward. "
                "Name a source that is computed first."
            )
        for region in () if is_compiling() else internals.open_regions():
            if id(region.owner) not in source.regions and not region.reentrant:
                region.around_recomputation(functools.partial(self._with_source, source))
        return source

    def _with_source(self, source: Source, recompute: Callable[..., Any]) -> Callable[..., Any]:
        """A region with the target inside and the source outside needs that source again."""

        def run(*args: Any) -> Any:
            kept = self._from_model_call, self._from_elsewhere
            again = Source(source.tensor, source.version, internals.backward_id())
            self._from_model_call, self._from_elsewhere = again, None
            try:
                return recompute(*args)
            finally:
                self._from_model_call, self._from_elsewhere = kept

        return run
