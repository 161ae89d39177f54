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
from gradsurgery._torch.nodes import next_sequence_number

Swap = tuple[Path, Tensor, Tensor, bool]  # Where, the old tensor, the new one, and whether they share memory.
Passed = list[tuple[Any, dict[Any, Any]]]  # Each mutable container in a call's arguments, with what it held before.


def link(aliases: AliasWatch, old: Tensor, new: Tensor, label: str) -> None:
    """Have the two names of one memory watched, in eager mode or while the compiler traces."""
    if is_compiling():
        traced_aliases.link(old, new, label)
    else:
        aliases.link(old, new, label)


def call_with(aliases: AliasWatch, call: Call, args: Args, kwargs: Kwargs, swaps: list[Swap]) -> Any:
    """Call with other inputs. What the call does to them in place reaches the caller's own, as it did before."""
    copies: list[tuple[Any, Any]] = []
    args, kwargs = with_arguments(args, kwargs, [(path, new) for path, _, new, _ in swaps], copies)
    filled = [(original, copy, containers.contents(copy)) for original, copy in copies if copy is not kwargs]
    shared = [(old, new, None if is_compiling() else new.grad_fn) for _, old, new, aliased in swaps if aliased]
    since = 0 if is_compiling() else next_sequence_number()
    output = call(args, kwargs)
    written: list[Tensor] = []
    for old, new, history in shared:
        if any(new is done for done in written):
            continue
        written.append(new)
        if is_compiling():
            traced_aliases.write_back(old, new)
        elif new.grad_fn is not history:
            output = written_back(aliases, old, new, output, since)
    edited = [(original, copy) for original, copy, before in filled if _was_edited(copy, before)]
    return _pass_back_edits(edited, [(old, new) for _, old, new, _ in swaps] + copies, output) if edited else output


def passed_containers(args: Args, kwargs: Kwargs) -> Passed:
    passed: Passed = []
    for value in (*args, *kwargs.values()):
        if type(value) is not Tensor:
            passed += [(found, containers.contents(found)) for _, found in containers.mutables_in(value)]
    return passed


def output_with(output: Any, changes: Found, passed: Passed) -> Any:
    """The output with other tensors in it. A container that the call was given to write to stays the caller's own."""
    if not changes:
        return output
    return replaced(output, changes, keep=[given for given, before in passed if _was_edited(given, before)])


def _was_edited(container: Any, before: dict[Any, Any]) -> bool:
    after = containers.contents(container)
    return list(after) != list(before) or any(after[key] is not before[key] for key in after)


def written_back(aliases: AliasWatch, old: Tensor, new: Tensor, output: Any, since: int) -> Any:
    """The output of a call that changed `new` in place, once the caller's `old` knows of the change."""
    aliases.write_back(old, new, [tensor for _, tensor in containers.tensors_in(output)], since)
    return old if output is new else output


def _pass_back_edits(edited: list[tuple[Any, Any]], pairs: list[tuple[Any, Any]], output: Any) -> Any:
    """The call appended to a list or wrote to a dict, of which it got a copy, and may have returned that copy."""
    for original, copy in edited:
        items = containers.contents(copy).items()
        refill(original, {key: next((old for old, new in pairs if new is item), item) for key, item in items})
    originals = {id(copy): original for original, copy in edited}
    returned = [
        (path, originals[id(found)]) for path, found in containers.mutables_in(output) if id(found) in originals
    ]
    return replaced(output, returned) if returned else output
