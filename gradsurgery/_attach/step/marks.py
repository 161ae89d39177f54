"""Tells whether a gradient is still the one that the rules left."""

import itertools
import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor

from gradsurgery._torch.tensors import gradients_of
from gradsurgery._torch.versions import version

_Mark = tuple[weakref.ref[Tensor], int, object]


class GradientMarks:
    """For each parameter, its gradient's identity and version, and the optimizer that has finished a step on it."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._known: dict[int, _Mark] = {}
        self._noted: list[Iterable[tuple[int, _Mark]]] = []  # Most steps never ask, so these are filed on demand.

    def note(self, parameters: Sequence[Tensor], finished_by: object = None) -> None:
        grads = gradients_of(parameters)
        if len(grads) < len(parameters):
            parameters = [parameter for parameter in parameters if parameter.grad is not None]
        marks = zip(list(map(weakref.ref, grads)), list(map(version, grads)), itertools.repeat(finished_by))
        self._noted.append(zip(map(id, parameters), marks, strict=True))

    @property
    def _marks(self) -> dict[int, _Mark]:
        while self._noted:
            self._known.update(self._noted.pop(0))
        return self._known

    def is_same_tensor(self, parameter: Tensor) -> bool:
        mark = self._marks.get(id(parameter))
        return mark is not None and mark[0]() is parameter.grad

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
