"""Tells whether a gradient is still the one that the rules left."""

import weakref
from collections.abc import Iterable

from torch import Tensor

from gradsurgery._torch.versions import version


class GradientMarks:
    """For each parameter, its gradient's identity and version, and the optimizer that has finished a step on it."""

    def __init__(self) -> None:
        self._marks: dict[int, tuple[weakref.ref[Tensor] | None, int, object]] = {}

    def __bool__(self) -> bool:
        return bool(self._marks)

    def note(self, parameters: Iterable[Tensor], finished_by: object = None) -> None:
        for parameter in parameters:
            grad = parameter.grad
            self._marks[id(parameter)] = (
                (None, 0, None) if grad is None else (weakref.ref(grad), version(grad), finished_by)
            )

    def is_unchanged(self, parameter: Tensor) -> bool:
        """A gradient that is gone counts as unchanged: there is nothing to act on."""
        grad, (marked, at_version, _) = parameter.grad, self._marks.get(id(parameter), (None, 0, None))
        return grad is None or (marked is not None and marked() is grad and at_version == version(grad))

    def needing_rules(self, parameters: list[Tensor], optimizer: object) -> list[Tensor]:
        """Without those that are ruled already: for another optimizer that shares them, or for a step that raised."""
        if not self._marks:
            return parameters
        return [
            parameter
            for parameter in parameters
            if not self.is_unchanged(parameter)
            or (parameter.grad is not None and self._marks[id(parameter)][2] is optimizer)
        ]
