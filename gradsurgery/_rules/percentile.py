"""An exact running percentile, in logarithmic time for each new value."""

import heapq
import math
from typing import Any


def add_and_find(state: dict[str, Any], value: float, percentile: float) -> float:
    """The percentile of all finite values so far, this one included, interpolated as NumPy does.

    `state` holds two heaps that meet at the percentile: the lower values, negated, and the upper ones.
    """
    if not math.isfinite(value):
        return math.inf
    lower, upper = state.setdefault("lower", []), state.setdefault("upper", [])
    heapq.heappush(upper, -heapq.heappushpop(lower, -value))
    position = (len(lower) + len(upper) - 1) * percentile / 100
    while len(lower) <= position and upper:
        heapq.heappush(lower, -heapq.heappop(upper))
    below: float = -lower[0]
    return below + (upper[0] - below) * (position - math.floor(position)) if upper else below
