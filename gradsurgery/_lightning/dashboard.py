"""Writes a fit's numbers to the Trainer's loggers. Exists on rank 0 only."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch.loggers import Logger

from gradsurgery._attach.monitor import Reading
from gradsurgery._plan.plan import Plan


class Dashboard:
    def __init__(self, loggers: Sequence[Logger]) -> None:
        self._loggers = loggers

    def on_rules(self, step: int, plan: Plan, config: dict[str, Any], *, is_edit: bool) -> None:
        """These rules hold from `step` on. `config` is their resolved form."""

    def on_reading(self, reading: Reading) -> None:
        if reading.scalars:
            for logger in self._loggers:
                logger.log_metrics(dict(reading.scalars), step=reading.step)

    def close(self) -> None:
        """The fit has ended, or failed."""
