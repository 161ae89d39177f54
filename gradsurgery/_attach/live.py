"""A rule while it is attached: its numbers, its state, its gauges, and whether it has acted."""

import copy
import enum
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradsurgery._attach.context import Context
from gradsurgery._errors import Problem, RuleError
from gradsurgery._measure.gauges import Cosine, Gauge, Largest, Mean, Norm, Total
from gradsurgery._measure.meter import Meter
from gradsurgery._plan.plan import PlannedRule
from gradsurgery._plan.sites import Site
from gradsurgery._torch.scalers import backward_seems_scaled

_GAUGES: dict[str, type[Gauge]] = {"norm": Norm, "max": Largest, "mean": Mean, "total": Total, "cosine": Cosine}
_MISSING_SCALER = (
    "the loss seems to come from a GradScaler that `attach` was not given, so the rule acts on scaled gradients. "
    "Pass `scaler=` to `attach`."
)


class Progress(enum.IntEnum):
    """How far a site has ever come."""

    UNCALLED = 0
    CALLED = 1
    READY = 2  # Its backward work was set up.
    ACTED = 3


class LiveSite:
    def __init__(self, live: "LiveRule", site: Site) -> None:
        self.live, self.planned = live, site
        self.label = f"{live.planned.label}, at {site}"
        self.progress = Progress.UNCALLED

    def reach(self, progress: Progress) -> None:
        if not is_compiling() and self.progress < progress:  # Read in a graph, it would cause a recompile.
            self.progress = progress

    def loss_scale(self) -> Tensor | None:
        """For a rule whose result depends on it, during backward."""
        context = self.live.context
        if context.may_miss_scaler:
            context.may_miss_scaler = False  # The search is slow, so only the first backward is judged.
            if backward_seems_scaled():
                self.warn("scaler", _MISSING_SCALER)
        return context.loss_scale()

    def error(self, problem: Problem | str) -> RuleError:
        error = RuleError(f"{self.label}: {problem}")
        error.__cause__, error.__suppress_context__ = getattr(problem, "__cause__", None), True
        return error

    def warn(self, topic: str, message: str) -> None:
        self.live.context.warn((self.live.planned.name, topic), f"{self.label}: {message}")


class LiveRule:
    """The `Run` that a rule is handed."""

    def __init__(self, planned: PlannedRule, context: Context, meter: Meter) -> None:
        self.planned, self.rule, self.context = planned, planned.rule, context
        self.sites = [LiveSite(self, site) for site in planned.sites]
        self.partners = [LiveSite(self, site) for sites in planned.partners.values() for site in sites]
        self.stepped: set[str] = set()  # The parameters that it has acted on.
        self.awaited: set[str] = set()  # Those that another rule holds frozen for a while.
        self.states: dict[str, dict[str, Any]] = {}
        self.gauges = {
            tag: _GAUGES[how](meter) for tag, how in self.rule.tags([at.planned.name for at in self.partners]).items()
        }
        self.window = self.rule.window(context.setting.total_steps)
        self.is_active = False
        self._draws: dict[str, tuple[int, int]] = {}
        self.active_steps = 0
        self._schedules = self.rule.schedules
        self.numbers = {key: value for key, value in self.rule if type(value) is float}
        # With `dynamic=True` the compiler makes a symbol of a float, and then fails on it in a Function's backward.
        self._texts = {key: repr(value) for key, value in self.numbers.items()}
        # A compiled graph would be compiled again for each new float, but not for a new value in a tensor.
        with torch.inference_mode(False):
            self._tensors = {key: torch.zeros((), dtype=torch.float64, device="cpu") for key in self._schedules}

    def continue_from(self, earlier: "LiveRule") -> None:
        """Take over from the same rule in an earlier revision."""
        self.states, self.stepped, self.active_steps = earlier.states, earlier.stepped, earlier.active_steps
        self.awaited = earlier.awaited
        pairs = zip([*self.sites, *self.partners], [*earlier.sites, *earlier.partners], strict=True)
        for at, before in pairs:
            at.progress = before.progress

    def move_to(self, step: int) -> None:
        self.is_active = self.window[0] <= step < self.window[1]
        for key, schedule in self._schedules.items():
            value = schedule.at(step - self.window[0], self.context.setting.total_steps)
            if self.numbers.get(key) != value:
                self.numbers[key] = value
                # Through NumPy, since a new version would invalidate graphs that have saved the tensor.
                self._tensors[key].numpy()[()] = value

    @property
    def step(self) -> int:
        return self.context.step

    @property
    def batch(self) -> Any:
        return self.context.batch

    @property
    def rank(self) -> int:
        return self.context.setting.ranks.rank

    @property
    def measuring(self) -> bool:
        return self.context.measuring

    @property
    def has_loss_scaler(self) -> bool:
        return self.context.setting.scaler is not None

    def number(self, key: str) -> float | Tensor:
        if not is_compiling():
            return self.numbers[key]
        return self._tensors[key] if key in self._tensors else float(self._texts[key])

    def state(self, site: str) -> dict[str, Any]:
        return self.states.setdefault(site, {})

    def seed(self, site: str, seed: int, *, per_rank: bool) -> int:
        step, calls = self._draws.get(site, (self.step, 0))
        call = calls if step == self.step else 0
        self._draws[site] = self.step, call + 1
        key = repr((self.planned.name, site, seed, self.step, call, self.rank if per_rank else 0))
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest(), "big")

    @contextmanager
    def as_aside(self, aside: bool) -> Iterator[None]:
        """Let the rule act without a trace in its state or in the logs."""
        kept = self.states, self.context.measuring
        if aside:
            self.states, self.context.measuring = copy.deepcopy(self.states), False
        try:
            yield
        finally:
            self.states, self.context.measuring = kept

    def report(self, tag: str, value: Tensor) -> None:
        if self.measuring:
            gauge: Any = self.gauges[tag]
            (gauge.add_activation if isinstance(gauge, Norm) else gauge.add)(value.detach())

    def norm(self, tag: str) -> Norm:
        gauge = self.gauges[tag]
        assert isinstance(gauge, Norm)
        return gauge
