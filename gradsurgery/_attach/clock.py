"""The step, and whether it is measured."""

from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    """The one owner of the step count and of the answer to "is this measured?"."""

    def __init__(self) -> None:
        self.step = 0
        self.every_n_steps = 0
        self.measuring = False  # An attribute, since each site reads it in each backward.
        self.is_in_batch = False

    @property
    def is_logged_step(self) -> bool:
        return self.every_n_steps > 0 and (self.step + 1) % self.every_n_steps == 0

    def begin_batch(self) -> None:
        self.is_in_batch, self.measuring = True, self.is_logged_step

    def end_batch(self) -> None:
        self.is_in_batch = self.measuring = False

    @contextmanager
    def overruled(self, measuring: bool) -> Iterator[None]:
        """Measure, or do not, whatever the step: for an optimizer that missed a logged step, or for a repeat."""
        before, self.measuring = self.measuring, measuring
        try:
            yield
        finally:
            self.measuring = before
