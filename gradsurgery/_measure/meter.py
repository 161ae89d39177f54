"""Collects a step's measurements on the device, and reads them with one collective and one transfer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from gradsurgery._measure.ranks import Ranks
from gradsurgery._torch.norms import widest

Floats = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Sums:
    """What was added to each slot on all ranks, and how many values that were."""

    totals: Floats
    counts: Floats


class Meter:
    """Numbered slots that sum measurements. They follow from the plan, so all ranks agree on them whatever each ran."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._size = 0
        self.clear()

    def reserve(self, width: int = 1) -> int:
        """The first of `width` new slots."""
        self._size += width
        return self._size - width

    def add(self, slots: Sequence[int], values: Tensor, weights: Sequence[float], *, squared: bool) -> None:
        """Add a weighted value to each slot. Squares are taken later in double precision, so as not to overflow."""
        self._values.append(values.reshape(-1))
        self._slots += slots
        self._weights += weights
        self._squared += [squared] * len(slots)

    def add_number(self, slot: int, value: float) -> None:
        self._on_host[slot] = self._on_host.get(slot, 0) + value

    def clear(self) -> None:
        self._values: list[Tensor] = []
        self._slots: list[int] = []
        self._weights: list[float] = []
        self._squared: list[bool] = []
        self._on_host: dict[int, float] = {}

    def read(self, device: torch.device) -> Sums:
        dtype, slots = widest(device), np.array(self._slots, dtype=np.int64)
        known = np.zeros((2, self._size))
        known[1] = np.bincount(slots, minlength=self._size)
        for slot, value in self._on_host.items():
            known[:, slot] += value, 1
        sums = _sent(known, device, dtype)
        if self._values:
            values = torch.cat([part.to(device, dtype) for part in self._values])
            values = torch.where(_sent(np.array(self._squared), device, torch.bool), values.square(), values)
            weights = _sent(np.array(self._weights), device, dtype)
            sums[0].index_add_(0, _sent(slots, device, torch.int64), values * weights)
        self.clear()
        totals, counts = self.ranks.sum(sums).cpu().double().numpy()
        return Sums(totals, counts)


def _sent(array: npt.NDArray[np.generic], device: torch.device, dtype: torch.dtype) -> Tensor:
    """The array on `device`. NumPy reads a long list several times faster than `torch.tensor` does."""
    return torch.from_numpy(array).to(dtype).to(device)
