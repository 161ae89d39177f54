"""Passes on other tensors in place of a call's inputs or outputs."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from gradsurgery._attach.taps.tap import Call
from gradsurgery._autograd import traced_aliases
from gradsurgery._autograd.aliases import AliasWatch
from gradsurgery._calls import containers
from gradsurgery._calls.arguments import Args, Kwargs, with_arguments
from gradsurgery._calls.containers import Found, Path
from gradsurgery._calls.rebuild import refill, replaced
from gradsurgery._calls.stores import held_by, is_layer_cache, needing_gradients, parts_of
from gradsurgery._torch.modes import under_torch_func
from gradsurgery._torch.nodes import next_sequence_number
from gradsurgery._torch.transforms import levels_of
from gradsurgery._torch.versions import version

Swap = tuple[Path, Tensor, Tensor, bool]  # Where, the old tensor, the new one, and whether they share memory.
Snapshot = dict[Any, Any] | None  # What a container or an object held. None for one that is there to be written to.
Passed = list[tuple[Any, Snapshot]]  # Each mutable container and each object in a call's arguments, before the call.
_MOST_WATCHED = 512  # Values in one object. Every tapped call pays for them, also one that only logs.


def link(aliases: AliasWatch, old: Tensor, new: Tensor, label: str) -> None:
    """Have the two names of one memory watched, in eager mode or while the compiler traces."""
    if is_compiling():
        traced_aliases.link(old, new, label)
    elif not under_torch_func():  # There a cut is a copy.
        aliases.link(old, new, label)


def call_with(aliases: AliasWatch, call: Call, args: Args, kwargs: Kwargs, swaps: list[Swap]) -> Any:
    """Call with other inputs. What the call does to them in place reaches the caller's own, as it did before."""
    copies: list[tuple[Any, Any]] = []
    args, kwargs = with_arguments(args, kwargs, [(path, new) for path, _, new, _ in swaps], copies)
    mutable = [(original, copy) for original, copy in copies if copy is not kwargs and not isinstance(copy, tuple)]
    filled = [(original, copy, containers.contents(copy), _snapshot(copy)) for original, copy in mutable]
    shared = [(old, new, _history(new)) for _, old, new, aliased in swaps if aliased]
    since = 0 if is_compiling() else next_sequence_number()
    output = call(args, kwargs)
    written: list[Tensor] = []
    for old, new, history in shared:
        if any(new is done for done in written):
            continue
        written.append(new)
        if is_compiling():
            traced_aliases.write_back(old, new)
        elif under_torch_func():
            if _history(new) != history:
                old.copy_(new)
        elif new.grad_fn is not history:
            output = written_back(aliases, old, new, output, since)
    for original, copy, entries, _ in filled:
        if _differ(containers.contents(copy), entries):
            _pass_back_edits(original, copy, [(old, new) for _, old, new, _ in swaps] + copies)
    edited = [(original, copy) for original, copy, _, before in filled if _was_edited(copy, before)]
    return _with_originals(output, edited) if edited else output


def _history(tensor: Tensor) -> Any:
    """Something that an in-place op on the tensor changes."""
    if is_compiling():
        return None
    return [version(level) for level in levels_of(tensor)] if under_torch_func() else tensor.grad_fn


def passed_containers(args: Args, kwargs: Kwargs) -> Passed:
    passed: Passed = []
    for value in (*args, *kwargs.values()):
        if type(value) is not Tensor:
            passed += [(found, _snapshot(found)) for _, found in containers.mutables_in(value)]
    return passed


def output_with(output: Any, changes: Found, passed: Passed) -> Any:
    """The output with other tensors in it. A container that the call was given to write to stays the caller's own."""
    if not changes:
        return output
    return replaced(output, changes, keep=[given for given, before in passed if _was_edited(given, before)])


def _snapshot(container: Any) -> Snapshot:
    """Its entries, and those of its own stores: a write to one of them is a write to the container."""
    if not containers.has_own_stores(container):
        return containers.contents(container)
    if is_layer_cache(container):
        return None
    if is_compiling():  # A walk through any object that passes by would bring guards and graph breaks.
        return {} if containers.is_object(container) else dict(containers.entries_of(container))
    return {(key,): part for key, part in parts_of(container).items()} | dict(held_by(container, most=_MOST_WATCHED))


def _was_edited(container: Any, before: Snapshot) -> bool:
    after = _snapshot(container)
    return before is None or after is None or _differ(after, before)


def _differ(after: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return list(after) != list(before) or any(after[key] is not before[key] for key in after)


def written_back(aliases: AliasWatch, old: Tensor, new: Tensor, output: Any, since: int) -> Any:
    """The output of a call that changed `new` in place, once the caller's `old` knows of the change."""
    aliases.write_back(old, new, _all_tensors(output), since)
    return old if output is new else output


def _all_tensors(output: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    for _, found in containers.tensors_in(output, and_objects=True):
        tensors += [found] if isinstance(found, Tensor) else [held for _, held in needing_gradients(held_by(found))]
    return tensors


def _pass_back_edits(original: Any, copy: Any, pairs: list[tuple[Any, Any]]) -> None:
    """The call appended to a list or wrote to a dict, of which it got a copy."""
    items = containers.contents(copy).items()
    refill(original, {key: next((old for old, new in pairs if new is item), item) for key, item in items})


def _with_originals(output: Any, edited: list[tuple[Any, Any]]) -> Any:
    """A call that returns what it wrote to returns the caller's own."""
    returned = [
        (path, original)
        for path, found in containers.mutables_in(output)
        for original, copy in edited
        if type(copy) is type(found) and copy is found
    ]
    return replaced(output, returned) if returned else output
