"""Decides which tensors in an object a rule takes, where no `pick` names them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution

from gradsurgery._attach.live import AnySite
from gradsurgery._calls.containers import Found, Path, extras_of, is_dataclass, is_object, tensors_in
from gradsurgery._calls.store_copies import can_be_copied, stores_on
from gradsurgery._calls.stores import held_by, is_layer_cache, needing_gradients
from gradsurgery._errors import Problem, listed


def stored_tensors(site: AnySite, holder: Any, path: Path, *, is_input: bool) -> Found:
    """The tensors in `holder` that need a gradient. One that the model never reads gets none, and so does no harm."""
    is_cache = is_layer_cache(holder)
    # With all the layers before its own, the cost would grow with the square of the model's depth.
    layers = _layers_of(site.planned.module) if is_cache and is_input else []
    found = needing_gradients(held_by(holder, layers)) if is_object(holder) else _beside_entries(site, holder)
    if not found:
        return []
    if isinstance(holder, Distribution) and not all(tensor.is_leaf for _, tensor in found):
        raise Problem(
            f"a {type(holder).__name__} holds tensors that need a gradient, and a distribution may derive one from "
            f"another. Name the tensors that you mean with `pick`, such as {_picks(path, found)}."
        )
    taken: Found = []
    for place, tensor in found:
        obstacle = _obstacle(site, holder, place, tensor)
        if obstacle is None:
            taken.append(((*path, *place), tensor))
        elif is_input or not is_cache:  # A model returns its cache whether or not anyone reads it.
            left = f"it leaves out {_picks(path, [(place, tensor)])} in a {type(holder).__name__}, since {obstacle}."
            site.warn("object", f"{left} Name the tensors that you mean with `pick`.")
    return taken


def _beside_entries(site: AnySite, container: Any) -> Found:
    """The tensors in a container's other attributes. Only those of a dataclass have a path."""
    found = needing_gradients(held_by(extras_of(container)))
    if not found or (is_dataclass(container) and not isinstance(container, Mapping)):
        return found
    entries = [item for _, item in tensors_in(container, and_objects=True) if item is not container]
    entries += [tensor for item in entries if is_object(item) for _, tensor in needing_gradients(held_by(item))]
    if left := [(place, tensor) for place, tensor in found if not any(tensor is entry for entry in entries)]:
        cause = f"a {type(container).__name__} has it as an attribute, and rules take only its entries"
        site.warn("attribute", f"it leaves out {_picks((), left)}, since {cause}. Make it an entry.")
    return []


def _obstacle(site: AnySite, holder: Any, place: Path, tensor: Tensor) -> str | None:
    """Why the rule cannot take this tensor unasked. It may never be read, so that is no reason to stop."""
    if site.rule.changes_values:
        return "values in such objects are changed only on request"
    if not all(can_be_copied(store) for store in stores_on(holder, place)):
        return "that object cannot be copied safely"
    if (part := getattr(site.rule, "part", None)) is not None:
        try:
            part.runs(tuple(tensor.shape))
        except Problem:
            return "the `slice` does not fit it"
    return None


def _layers_of(module: nn.Module) -> list[int]:
    """The layers of a transformers cache that this module reads. Empty if it does not say."""
    indices = [getattr(member, "layer_idx", None) for member in module.modules()]
    return [index for index in indices if isinstance(index, int)]


def _picks(path: Path, found: Found) -> str:
    return listed([".".join(map(str, (*path, *place))) for place, _ in found])
