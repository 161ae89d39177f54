"""Writes a run's numbers to its loggers, and more to TensorBoard. Exists on rank 0 only."""

from collections.abc import Callable, Sequence
from typing import Any

from gradsurgery._attach.monitor import Reading
from gradsurgery._dashboard.board import Board
from gradsurgery._dashboard.flow import Flow
from gradsurgery._dashboard.layout import Layout
from gradsurgery._dashboard.panel import revision_text
from gradsurgery._plan.plan import Plan
from gradsurgery._spec.record import difference


class Dashboard:
    """Each of the `loggers` takes a step's scalars and the step. The `boards` get all the rest."""

    def __init__(self, loggers: Sequence[Callable[[dict[str, float], int], None]], boards: Sequence[Board]) -> None:
        self._loggers, self._boards = loggers, boards
        self._layout = Layout()
        self._flow: Flow | None = None
        self._config: dict[str, Any] | None = None

    def on_rules(self, step: int, plan: Plan, config: dict[str, Any], *, is_edit: bool) -> None:
        """These rules hold from `step` on. `config` is their resolved form."""
        if not self._boards:
            return
        self._flow = self._flow or Flow(plan, step)
        self._flow.on_rules(step, plan, is_edit=is_edit)
        has_new_charts = self._layout.add(plan)
        text = revision_text(step, plan, config, "" if self._config is None else difference(self._config, config))
        self._config = config
        for board in self._boards:
            if has_new_charts:
                board.layout(self._layout, step)
            # A tag for each revision, since TensorBoard keeps only a sample of one tag's steps.
            board.text(f"gradsurgery/rules_from_step_{step}", text, step)
            board.flush()

    def on_reading(self, reading: Reading) -> None:
        if reading.scalars:
            for log in self._loggers:
                log(dict(reading.scalars), reading.step)
        if reading.histograms:
            for board in self._boards:
                board.histograms(reading.histograms, reading.step)
        if self._flow is not None:
            self._flow.on_reading(reading)
            if self._flow.is_due:
                self._draw(self._flow)

    def close(self) -> None:
        """Draw the last picture. The run has ended, or failed."""
        if self._flow is not None:
            self._draw(self._flow)

    def _draw(self, flow: Flow) -> None:
        if (png := flow.picture()) is not None:
            for board in self._boards:
                board.image("gradient_flow", png, flow.step)
                board.flush()
