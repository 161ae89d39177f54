"""Orders the places that have a non-finite gradient by how near the loss they are."""

import functools

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradsurgery._plan.index import ModelIndex

_MOST_PLACES = 3


class BackwardOrder:
    """Records in which order the first measured backward reaches each place. A model may define them in any."""

    def __init__(self, index: ModelIndex) -> None:
        self._index = index
        self._ranks: dict[str, int] = {}
        self._handles: list[RemovableHandle] | None = None

    def start(self) -> None:
        if self._handles is None:
            self._handles = [
                one.thing.register_post_accumulate_grad_hook(
                    functools.partial(self.note, f"the parameters of {(one.parent or one).name!r}")
                )
                for one in self._index.parameters
                if one.thing.requires_grad and not nn.parameter.is_lazy(one.thing)
            ]

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def note(self, place: str, parameter: Tensor | None = None) -> None:
        self._ranks.setdefault(place, len(self._ranks))

    def complaint(self, step: int, places: list[str]) -> str:
        """`places` are in model order, which backwards is the best guess for those that were not recorded."""
        nearest = places[::-1]
        nearest.sort(key=lambda place: self._ranks.get(place, len(self._ranks)))
        rest = f", and {len(places) - _MOST_PLACES} more behind them" if len(places) > _MOST_PLACES else ""
        return (
            f"non-finite gradient at step {step}. Nearest the loss it is in {', '.join(nearest[:_MOST_PLACES])}{rest}. "
            "It arises at the first of these or just after it in forward. To narrow that down, add modules "
            "to `log.activations`, or run that step under `torch.autograd.detect_anomaly()`."
        )
