"""The saved-tensor hooks of `replace_saved`.

A pack hook is not told which op is saving, and some ops fill a tensor only after saving it. So a holder
keeps the original until its node turns up in the graph behind a later tensor, usually one op on. Then its
role is known and it is settled. Only the innermost hooks apply, so all rules share these.
"""

import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from gradsurgery._autograd.saved.geometry import Footprint, Geometry
from gradsurgery._autograd.saved.holders import INPUT, MODULE, OUTPUT, Claim, Claimant, Holder, Record
from gradsurgery._autograd.saved.origins import Edge, Weights, edge_of, is_plain, lineage
from gradsurgery._autograd.saved.roles import Role, role_of
from gradsurgery._autograd.saved.settle import settle
from gradsurgery._errors import Misfit, RuleError
from gradsurgery._torch import internals
from gradsurgery._torch.internals import Hooks, Node, sequence_number

_AROUND_CHECKPOINT = (
    "it replaces the inputs of a checkpointed region, so the whole region is recomputed from replaced values. "
    "To keep them exact, move the rule off the module that calls `checkpoint`."
)
_UNDER_OTHER_HOOKS = (
    "other saved-tensor hooks are on, so users of this output outside the model's modules keep the original. "
    "Move that code into a module, or out of those hooks."
)


class _Scope:
    """The hooks of one call, with the claims that hold during it."""

    def __init__(self, saver: "Saver", outside: Hooks | None) -> None:
        parent = getattr(outside[0], "__self__", None) if outside else None
        self.saver = saver
        self.module: Claim | None = None
        self.inputs: list[tuple[Record | None, Edge | None, Claim]] = []
        self.outer = outside
        self.waiting: weakref.WeakSet[Holder] = weakref.WeakSet()
        self.since = internals.next_sequence_number()
        self.walked: set[int] = set()
        if isinstance(parent, _Scope) and parent.saver is saver:
            self.module, self.inputs, self.outer = parent.module, list(parent.inputs), parent.outer

    def pack(self, tensor: Tensor) -> Holder:
        return self.saver.pack(self, tensor)


class Saver:
    def __init__(self, model: torch.nn.Module) -> None:
        self._weights = Weights(model)
        self._records: weakref.WeakKeyDictionary[torch.UntypedStorage, Record] = weakref.WeakKeyDictionary()
        self._outputs: dict[Edge, Claim] = {}
        self._tail: _Scope | None = None
        self._draws = itertools.count()
        self.live: weakref.WeakSet[Record] = weakref.WeakSet()

    def restart(self, seed: int) -> None:
        """Begin a step. Rounding depends on `seed` and on nothing before it, so a resumed run repeats."""
        self.close()
        self._draws = itertools.count(seed << 24)
        self._weights.forget()

    def close(self) -> None:
        self._records.clear()
        self._outputs.clear()
        tail, self._tail = self._tail, None
        if tail is not None:
            internals.edit_hook_stack(lambda stack: [hooks for hooks in stack if hooks[0] != tail.pack])

    @contextmanager
    def scope(self, module: Claimant | None, inputs: Iterable[tuple[Tensor, Claimant]]) -> Iterator[_Scope]:
        scope = _Scope(self, internals.innermost_hooks())
        if module is not None:
            scope.module = Claim(MODULE, module)
        scope.inputs += [
            (self._record(tensor), edge_of(tensor), Claim(INPUT, claimant, Geometry.of(tensor)))
            for tensor, claimant in inputs
            if is_plain(tensor)
        ]
        del inputs
        try:
            with torch.autograd.graph.saved_tensors_hooks(scope.pack, self._unpack):
                yield scope
        except BaseException:
            self.close()
            raise

    def mark_output(self, tensor: Tensor, claimant: Claimant) -> None:
        """Claim `tensor` wherever it was saved, and wherever it will be."""
        if not is_plain(tensor) or self._weights.include(tensor):
            return
        claim, record = Claim(OUTPUT, claimant, Geometry.of(tensor)), self._record(tensor)
        record.outputs.append(claim)
        if (edge := edge_of(tensor)) is not None:
            self._outputs.setdefault(edge, claim._replace(geometry=None))
        footprint = Footprint.of(Geometry.of(tensor))
        for holder in list(record.holders):
            if footprint.covers(holder.footprint) and (not holder.claim or claim.precedence < holder.claim.precedence):
                holder.claim = claim
                if holder.role is not None:
                    self._settle(holder, holder.geometry.on(tensor.detach()))

    def follow_outputs(self, claimant: Claimant) -> None:
        """Keep hooks on, below all others, for code outside any module that saves a marked output."""
        if self._tail is not None:
            return
        tail = self._tail = _Scope(self, None)

        def below(stack: list[Hooks]) -> list[Hooks]:
            if any(hooks[1] != self._unpack and not internals.is_checkpoint_hook(hooks) for hooks in stack):
                claimant.warn("other hooks", _UNDER_OTHER_HOOKS)
            return [(tail.pack, self._unpack), *stack]

        internals.edit_hook_stack(below)

    def leave_idle_tail(self) -> None:
        if self._tail is not None and not any(record.outputs for record in self._records.values()):
            self.close()

    def finish(self, results: Sequence[Tensor], scope: _Scope | None = None) -> None:
        """Settle all that the scope, or the code outside modules, saved on the way to `results`."""
        scope = scope or self._tail
        if scope is None:
            return
        self._walk(scope, [tensor.grad_fn for tensor in results])
        for holder in list(scope.waiting):
            # Its node is hidden or on a side branch. Without a history it may be a statistic.
            holder.role = Role.FRAGILE if holder.tracked else Role.STATISTIC
            self._settle(holder, holder.original)
        scope.waiting.clear()

    def pack(self, scope: _Scope, tensor: Tensor) -> Holder:
        holder = Holder(tensor, scope.outer)
        if scope.waiting:
            self._walk(scope, [tensor.grad_fn], unfinished=tensor.grad_fn)
        if not is_plain(tensor) or internals.backward_id() != internals.NO_BACKWARD or self._weights.include(tensor):
            holder.keep(tensor.detach())
            return holder
        record = self._record(tensor)
        holder.describe(record, tensor)
        claim = holder.claim = self._claim(scope, holder, record, tensor)
        if claim is not None and internals.saving_for_checkpoint():
            claim.claimant.warn("around checkpoint", _AROUND_CHECKPOINT)
            holder.role = Role.VALUE
        elif _is_result_of_op_on_view(tensor):
            holder.role = Role.SIGNED_VALUE
        elif scope is self._tail and (claim is None or not claim.claimant.codec.built_in):
            holder.role = Role.VALUE if claim else Role.FRAGILE  # Nothing may follow that would reveal its node.
        if holder.role is None:
            scope.waiting.add(holder)
        else:
            self._settle(holder, holder.original)
        return holder

    def _unpack(self, holder: Holder) -> Tensor:
        claim, record = holder.claim, holder.record
        if claim is None or record is None:
            return holder.restore()
        claimant = claim.claimant
        if claimant.order not in record.accounted:
            record.accounted.add(claimant.order)
            claimant.account(record)
        if not holder.is_exact:
            claimant.replaced()
        try:
            with torch.no_grad():
                return holder.restore()
        except Misfit as misfit:
            raise RuleError(f"{claimant.label}: {misfit}") from misfit.__cause__

    def _record(self, tensor: Tensor) -> Record:
        storage = tensor.untyped_storage()
        record = self._records.get(storage)
        fresh = record is not None and not record.accounted and record.dtype is tensor.dtype
        if record is None or not fresh or record.version != internals.version(tensor):
            record = self._records[storage] = Record(tensor)
            self.live.add(record)
        return record

    def _claim(self, scope: _Scope, holder: Holder, record: Record, tensor: Tensor) -> Claim | None:
        marks = [claim for marked, _, claim in scope.inputs if marked is record] + record.outputs
        claims = [one for one in marks if one.geometry and Footprint.of(one.geometry).covers(holder.footprint)]
        if scope.inputs or self._outputs:
            edges = [(sequence_number(node), output) for node, output in lineage(tensor)]
            claims += [claim._replace(geometry=None) for _, edge, claim in scope.inputs if edge in edges]
            claims += [self._outputs[edge] for edge in edges if edge in self._outputs]
        return min(claims, key=lambda claim: claim.precedence, default=scope.module)

    def _walk(self, scope: _Scope, waiting: list[Node], unfinished: Node = None) -> None:
        while waiting and scope.waiting:
            node = waiting.pop()
            if node is None:
                continue
            number = sequence_number(node)
            if number < scope.since or number in scope.walked:
                continue
            if node is not unfinished:
                scope.walked.add(number)
            slots = list(internals.saved_slots(node))
            for slot, holder in slots:
                if isinstance(holder, Holder) and holder.original is not None and holder in scope.waiting:
                    scope.waiting.discard(holder)
                    holder.role = role_of(node, slot, holder.original, tracked=holder.tracked)
                    holder.detail = _detail(node, holder.role, dict(slots))
                    self._settle(holder, holder.original)
            waiting += [before for before, _ in node.next_functions]

    def _settle(self, holder: Holder, tensor: Tensor | None) -> None:
        assert tensor is not None
        assert holder.record is not None
        if holder.role is Role.STATISTIC or internals.version(tensor) != holder.version:
            holder.claim = None
        if holder.claim is None:
            holder.keep(tensor)
            return
        try:
            with torch.no_grad(), internals.unseen_by_modes():
                settle(holder, tensor, holder.record, holder.claim, next(self._draws))
        except Misfit as misfit:
            raise RuleError(f"{holder.claim.claimant.label}: {misfit}") from misfit.__cause__


def _is_result_of_op_on_view(tensor: Tensor) -> bool:
    node = internals.base_of(tensor).grad_fn
    # The op's own node came just before this wrapper of it, and the view's new node just after.
    return type(node).__name__ == "CopySlices" and sequence_number(node) == internals.next_sequence_number() - 2


def _detail(node: Node, role: Role, slots: dict[str, object]) -> object:
    if role is Role.RANGE:
        return internals.saved_number(node, "min_val"), internals.saved_number(node, "max_val")
    pooled = slots.get("self")
    if role is Role.INDICES and isinstance(pooled, Holder) and pooled.record is not None:
        return math.prod(pooled.geometry.shape[-3 if "3D" in type(node).__name__ else -2 :])
    return None
