"""Notices parameters that a rule leaves without any gradient."""

from collections.abc import Iterable

from torch import Tensor

from gradsurgery._attach.context import Context
from gradsurgery._attach.live import AnySite
from gradsurgery._autograd.graph import leaves_behind
from gradsurgery._errors import listed
from gradsurgery._plan.index import parameters_below
from gradsurgery._torch.backward import after_this_backward, is_whole_backward

_UNDER_DDP = (
    "DDP waits for a gradient of every parameter. Pass `find_unused_parameters=True` (in Lightning, "
    "`strategy='ddp_find_unused_parameters_true'`), or freeze them with `requires_grad_(False)`."
)
_OTHERWISE = "They keep `grad=None` and will not train. If that is meant, freeze them with `requires_grad_(False)`."


class UnreachedParameters:
    """The parameters behind graphs that rules dropped. Other paths may reach them, so they are only suspects."""

    def __init__(self, context: Context) -> None:
        self._context, self._index = context, context.index
        self._examined: set[AnySite] = set()
        self._reached: set[AnySite] = set()
        self._walked: set[object] = set()
        self._suspects: dict[int, tuple[Tensor, AnySite]] = {}

    @property
    def is_pending(self) -> bool:
        return bool(self._suspects)

    def examine(self, site: AnySite, dropped: Tensor) -> None:
        """Once for a site, look behind the tensor whose graph it drops."""
        if site not in self._examined:
            self._examined.add(site)
            self._suspect(site, leaves_behind(dropped, self._walked))

    def _suspect(self, site: AnySite, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) in self._index.names_of:
                self._suspects.setdefault(id(parameter), (parameter, site))

    def on_gradient(self, site: AnySite) -> None:
        """Backward has reached a site. Its own parameters are suspects even where no graph could be examined."""
        if site not in self._reached:
            self._reached.add(site)
            if site.planned.is_whole_module:
                self._suspect(site, (entry.member for entry in parameters_below([site.planned.entry])))
        if self._suspects and not self._context.host.has_clock and is_whole_backward():
            after_this_backward(self.check)

    def check(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Judge the suspects among `parameters`, whose optimizer is about to step."""
        if not self._suspects:
            return
        self._walked.clear()
        by_rule: dict[str, tuple[AnySite, list[str]]] = {}
        for key in list(self._suspects) if parameters is None else map(id, parameters):
            parameter, site = self._suspects.pop(key, (None, None))
            if parameter is not None and site is not None and parameter.requires_grad and parameter.grad is None:
                by_rule.setdefault(site.live.planned.name, (site, []))[1].append(self._index.names_of[key][0].name)
        for site, names in by_rule.values():
            found = f"it cuts off the parameters {listed(names, 12)} from the loss."
            if self._context.host.needs_every_gradient:
                raise site.error(f"{found} {_UNDER_DDP}")
            site.warn(f"cut off {names}", f"{found} {_OTHERWISE}")
