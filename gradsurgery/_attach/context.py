"""What the parts of one attachment share."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradsurgery._autograd.aliases import AliasWatch
from gradsurgery._errors import SurgeryWarning
from gradsurgery._measure.ranks import Ranks
from gradsurgery._torch.scalers import loss_scale

# Stands for the length of a run whose data is not loaded yet. At step 0 every length gives the same rules.
ANY_LENGTH = 1


@dataclass(frozen=True)
class HostInfo:
    """What a door, the callback or `attach`, knows about the run."""

    trains: bool = True  # False for evaluation, where only rules that change values hold.
    has_clock: bool = True
    total_steps: int | None = None
    unknown_length: str = ""  # What to do about a percentage, where `total_steps` is None.
    every_n_steps: int = 0  # Unless the rules say otherwise.
    can_log: bool = True
    clips: bool = False
    scaler: torch.amp.GradScaler | None = None
    ranks: Ranks = field(default_factory=Ranks)
    needs_every_gradient: bool = False  # As DDP does by default.
    hides_gradients: str | None = None  # The name of a strategy under which `.grad` is not the gradient.


class Context:
    def __init__(self, setting: HostInfo) -> None:
        self.setting = setting
        self.step = 0
        self.batch: Any = None
        self.measuring = False
        self.aliases = AliasWatch()
        # With an optimizer, its step shows a scaler that `attach` was not given.
        self.may_miss_scaler = setting.scaler is None and not setting.has_clock
        self._said: set[object] = set()

    def loss_scale(self) -> Tensor | None:
        return None if self.setting.scaler is None else loss_scale(self.setting.scaler)

    def warn(self, topic: object, message: str) -> None:
        """Once for each topic, and only on rank 0."""
        if topic not in self._said:
            self._said.add(topic)
            if self.setting.ranks.rank == 0:
                warnings.warn(message, SurgeryWarning, stacklevel=2)
