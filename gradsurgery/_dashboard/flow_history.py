"""The layers' norms over a run of any length, in a table of bounded size."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gradsurgery._measure.meter import Floats

MOST_COLUMNS = 256


class FlowHistory:
    """A table of norms by layer and step. A cell holds the largest of its steps, so that merging loses no spike.

    NaN stands for no gradient and inf for a non-finite one, which lets `fmax` merge all cases.
    """

    def __init__(self, layers: Sequence[str], first_step: int) -> None:
        self.layers = layers
        self.readings = 0
        self.readings_per_column = 1
        self.latest: Floats = np.full(len(layers), np.nan)
        self.edges = [first_step]  # Column i has the steps from edges[i] up to, but without, edges[i + 1].
        self._columns: Floats = np.empty((MOST_COLUMNS, len(layers)))

    def add(self, step: int, norms: Mapping[str, float]) -> None:
        self.latest = np.array([norms.get(name, -1.0) for name in self.layers], dtype=np.float64)
        self.latest[np.isnan(self.latest)] = math.inf
        self.latest[self.latest < 0] = math.nan
        if self.readings == MOST_COLUMNS * self.readings_per_column:
            self._columns[: MOST_COLUMNS // 2] = np.fmax(self._columns[::2], self._columns[1::2])
            self.edges = self.edges[::2]
            self.readings_per_column *= 2
        column, filled = divmod(self.readings, self.readings_per_column)
        self._columns[column] = np.fmax(self._columns[column], self.latest) if filled else self.latest
        self.edges[column + 1 :] = [step + 1]
        self.readings += 1

    @property
    def table(self) -> Floats:
        """Layers by columns."""
        return self._columns[: len(self.edges) - 1].T
