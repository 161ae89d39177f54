"""What a session asks of the framework that runs it. The events that go the other way are `Session`'s methods."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from gradsurgery._attach.context import HostInfo
from gradsurgery._dashboard.dashboard import Dashboard


class Outlets(NamedTuple):
    """Where a run's plans, history and numbers go."""

    prints: bool = False
    folder: str | None = None
    dashboard: Dashboard | None = None


class Host(Protocol):
    """A Lightning Trainer, or a loop of the user's own."""

    model: nn.Module
    info: HostInfo

    def optimizers(self) -> Sequence[Any]:
        """Asked at each step, since they may be replaced."""

    def outlets(self, *, is_live: bool) -> Outlets:
        """Asked once, on every rank. `is_live` says that the run takes edits, which must be recorded somewhere."""
