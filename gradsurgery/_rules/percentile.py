"""An exact running percentile, whose cost hardly grows with the number of values."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_RECENT = 256


def add_and_find(state: dict[str, Any], value: Tensor, percentile: float) -> float:
    """The percentile of all finite values so far, this one included, interpolated as NumPy does.

    `state` holds a sorted tensor, which a checkpoint stores and loads in one piece, and the few values that
    have come since it was last sorted.
    """
    number = float(value)
    if not math.isfinite(number):
        return math.inf
    recent: list[float] = state.setdefault("recent", [])
    recent.append(number)
    settled = state["settled"].cpu() if "settled" in state else torch.empty(0, device="cpu")
    if len(recent) >= _MOST_RECENT:
        settled = torch.cat([settled, torch.tensor(recent, dtype=value.dtype, device="cpu")])
        settled.numpy().sort(kind="stable")  # Takes one pass over a part that is sorted already.
        recent.clear()
    state["settled"] = settled
    rank, fraction = divmod((len(settled) + len(recent) - 1) * percentile / 100, 1)
    # Each recent value moves a settled one up by at most one rank, so only these can hold the two that count.
    first = max(int(rank) - len(recent), 0)
    near = np.sort(np.concatenate([settled.numpy()[first : int(rank) + 2], recent]))[int(rank) - first :]
    return float(near[0] + (near[1] - near[0]) * fraction if fraction else near[0])
