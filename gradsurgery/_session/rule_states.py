"""The states of rules, on their way into a checkpoint and back."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from gradsurgery._attach.engine import Engine
from gradsurgery._errors import Problem
from gradsurgery._spec.record import plain

if TYPE_CHECKING:
    from gradsurgery._session.run_state import RunState

States = dict[str, list[dict[str, Any]]]  # By rule, then rank, then site.
_SCALARS = {type(None), bool, int, float, complex, str, bytes}


def own_states(surgery: Engine, *, copy: bool = False) -> States:
    """This rank's. No other is asked."""
    states = {live.planned.name: [live.states] for live in surgery.rules if live.states}
    return _rebuilt(states, lambda one: one.detach().clone() if isinstance(one, Tensor) else one) if copy else states


def gathered_states(surgery: Engine) -> States:
    """Those of activations differ between ranks, so all ranks must ask together."""
    states = {}
    for live in surgery.rules:
        if live.rule.keeps_state:
            try:
                own = storable(live.states)
            except Problem:  # No error until a checkpoint is written.
                own = None
            of_ranks = surgery.context.setting.ranks.gathered(own) if live.sites else [own]
            states[live.planned.name] = [live.states] if None in of_ranks else of_ranks
    return {name: of_ranks for name, of_ranks in states.items() if any(of_ranks)}


def restore_states(surgery: Engine, earlier: "RunState") -> None:
    """Of the rules that have not changed since."""
    before = earlier.revisions[-1]["config"]["rules"] if earlier.revisions else {}
    ranks = surgery.context.setting.ranks
    for live in surgery.rules:
        name = live.planned.name
        of_ranks = earlier.states.get(name)
        if not of_ranks or before.get(name) != plain(live.rule):
            continue
        live.states = _rebuilt(
            of_ranks[ranks.rank % len(of_ranks)],
            lambda one: one.to(surgery.device, copy=True) if isinstance(one, Tensor) else one,
        )
        if live.sites and len(of_ranks) != ranks.size:
            surgery.context.warn(
                (name, "ranks"),
                f"{live.planned.label}: each rank has a state of its own, and the checkpoint holds {len(of_ranks)} "
                f"for {ranks.size} rank(s). They are dealt out in turn, so this run will not repeat the earlier one.",
            )


def storable(value: Any) -> Any:
    """A copy on the host, of only what `torch.load(weights_only=True)` accepts."""
    return _rebuilt(value, _on_host)


def _on_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic) and type(value.item()) in _SCALARS:
        return value.item()
    raise Problem(
        f"its state holds a {type(value).__name__}, which a checkpoint could not load with `weights_only=True`. "
        "Keep only tensors, numbers, strings, and lists and dicts of those."
    )


def _rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """With new containers, and `change` applied to all that is neither one of those nor a scalar."""
    kind = type(value)
    if kind in (dict, OrderedDict):
        return kind((_rebuilt(key, change), _rebuilt(item, change)) for key, item in value.items())
    if kind in (list, tuple, set):
        # A percentile keeps a float for every step so far.
        return kind(value if set(map(type, value)) <= _SCALARS else (_rebuilt(item, change) for item in value))
    return value if kind in _SCALARS else change(value)
