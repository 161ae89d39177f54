"""A histogram that is counted on the device, and travels to the host with the step's other numbers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gradsurgery._measure.gauges import unscaled
from gradsurgery._measure.meter import Meter, Sums
from gradsurgery._torch import norms, shards

_BINS = 64
_WIDTH = 4 + _BINS


@dataclass(frozen=True)
class Counts:
    """A histogram of a gradient's finite elements, as the host reads it."""

    low: float
    high: float
    total: float
    squares: float
    counts: list[float]

    @property
    def upper_edges(self) -> list[float]:
        return [float(edge) for edge in np.linspace(self.low, self.high, len(self.counts) + 1)[1:]]


class Histogram:
    """The slots of a meter that hold one gradient's bounds, sums and bins."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._slot = meter.reserve(_WIDTH)

    def add(self, grad: Tensor, loss_scale: Tensor | None) -> None:
        whole = shards.whole(grad)
        if self._meter.ranks.rank != 0 or grad.numel() == 0:
            return
        stored = norms.elements(whole)
        wide = norms.widest(stored.device)
        # One more zero stands for all that a sparse gradient leaves out.
        values = (stored.abs() if stored.is_complex() else stored).reshape(-1).to(wide)
        values = unscaled(torch.cat([values, values.new_zeros(1)]), loss_scale)
        weights = values.isfinite().to(wide)
        weights[-1] = whole.numel() - stored.numel()
        absent = weights == 0
        low, high = values.masked_fill(absent, torch.inf).amin(), values.masked_fill(absent, -torch.inf).amax()
        values = values.masked_fill(absent, 0)
        bins = ((values - low) / (high - low) * _BINS).nan_to_num(0).clamp(0, _BINS - 1).long()
        counts = values.new_zeros(_BINS).index_add(0, bins, weights)
        summary = torch.cat([torch.stack([low, high, values.sum(), values.square().sum()]), counts])
        self._meter.add(range(self._slot, self._slot + _WIDTH), summary, [1.0] * _WIDTH)

    def value(self, sums: Sums) -> Counts | None:
        low, high, total, squares, *counts = sums.totals[self._slot : self._slot + _WIDTH].tolist()
        if not any(counts):
            return None
        return Counts(low, high, total, squares, counts if low < high else [sum(counts)])
