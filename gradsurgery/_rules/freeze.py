"""`freeze`: values stay bit-identical, in spite of weight decay and momentum."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gradsurgery._rules.base import GradientRule, Run, UpdateRule


class Freeze(UpdateRule, GradientRule):
    """Holds parameters, or slices of them, exactly as they are. Saves no backward work."""

    linear = True
    withholds_gradients = True
    has_last_word = True
    logs_update = False

    @property
    def is_idempotent(self) -> bool:
        return True

    def effect(self) -> str:
        return "holds the values as they are"

    def change_parameters(self, parameters: Mapping[str, Tensor], run: Run) -> None:
        for parameter in parameters.values():
            if self.slice is None:
                parameter.grad = None  # Zeros would enter Adam's averages, and skew it when the parameter thaws.
            elif parameter.grad is not None:
                self.slice.change_in_place(parameter.grad, torch.zeros_like)

    def holds(self, run: Run) -> bool:
        return True

    def revised(self, before: Tensor, after: Tensor, run: Run) -> Tensor:
        return before
