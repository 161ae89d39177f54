"""The step, and whether it is measured."""


class Clock:
    """The one owner of the step count and of the answer to "is this measured?"."""

    def __init__(self) -> None:
        self.step = 0
        self.every_n_steps = 0
        self.measuring = False  # An attribute, since each site reads it in each backward.
        self._is_in_batch = False

    @property
    def is_logged_step(self) -> bool:
        return self.every_n_steps > 0 and (self.step + 1) % self.every_n_steps == 0

    def begin_batch(self) -> None:
        self._is_in_batch = True
        self.resume()

    def end_batch(self) -> None:
        self._is_in_batch = self.measuring = False

    def pause(self) -> None:
        """Measure nothing until `resume`, as in the further passes of an optimizer that calls its closure again."""
        self.measuring = False

    def resume(self) -> None:
        self.measuring = self._is_in_batch and self.is_logged_step
