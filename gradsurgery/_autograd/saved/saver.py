"""The saved-tensor hooks of `replace_saved`. Only the innermost hooks apply, so all rules share these.

Each saved tensor needs a claim (which rule may replace it: `site_tensors`) and a role (what backward does with
it: `roles`, `pending`). Once it has both, `encoding` chooses the form in which it is held.
"""

import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType

import torch
from torch import Tensor

from gradsurgery._autograd.saved.encoding import choose_encoding
from gradsurgery._autograd.saved.origins import Weights, is_plain
from gradsurgery._autograd.saved.pending import Next, Pending
from gradsurgery._autograd.saved.records import INPUT, MODULE, OUTPUT, Candidate, Claim, Claimant, Share, StorageRecord
from gradsurgery._autograd.saved.roles import Role, role_by_caller
from gradsurgery._autograd.saved.saved_tensor import SavedTensor
from gradsurgery._autograd.saved.site_tensors import Outputs, SiteTensor
from gradsurgery._errors import Problem, RuleError
from gradsurgery._torch.backward import NO_BACKWARD, backward_id, running_node
from gradsurgery._torch.checkpoints import is_checkpoint_hook, saving_for_checkpoint
from gradsurgery._torch.modes import unseen_by_modes
from gradsurgery._torch.nodes import Node
from gradsurgery._torch.saved_hooks import Hooks, code_that_saves, edit_hook_stack, innermost_hooks
from gradsurgery._torch.versions import version

_AROUND_CHECKPOINT = (
    "it replaces the inputs of a checkpointed region, so the whole region is recomputed from replaced values. "
    "To keep them exact, move the rule off the module that calls `checkpoint`."
)
_UNDER_OTHER_HOOKS = (
    "other saved-tensor hooks are on, so users of this output outside the model's modules keep the original. "
    "Move that code into a module, or out of those hooks."
)


class Scope:
    """The hooks of one call, with the claims that hold during it."""

    def __init__(self, saver: "Saver", outside: Hooks | None) -> None:
        parent = getattr(outside[0], "__self__", None) if outside else None
        self.saver = saver
        self.module: Claim | None = None
        self.inputs: list[SiteTensor] = []
        self.outer = outside  # The user's own hooks.
        self.is_tail = False
        self.is_outermost = True
        if isinstance(parent, Scope) and parent.saver is saver:
            self.module, self.inputs, self.outer = parent.module, list(parent.inputs), parent.outer
            self.is_outermost = parent.is_tail

    def pack(self, tensor: Tensor) -> SavedTensor:
        caller = code_that_saves()
        with unseen_by_modes():
            return self.saver.pack(self, tensor, caller)


class Saver:
    """Packs and unpacks all that one model saves for backward, for all of its rules."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._weights = Weights(model)
        self._records: weakref.WeakKeyDictionary[torch.UntypedStorage, StorageRecord] = weakref.WeakKeyDictionary()
        self._outputs = Outputs()
        self._pending = Pending()
        self._tail: Scope | None = None  # Hooks below all others, for code outside the model's modules.
        self._draws = itertools.count()
        self._shares: weakref.WeakSet[Share] = weakref.WeakSet()

    def restart(self, seed: int) -> None:
        """Begin a step. Rounding depends on `seed` and on nothing before it, so a resumed run repeats."""
        self.close()
        self._draws = itertools.count(seed << 32)
        self._weights.forget()

    def close(self) -> None:
        """End a batch. Graphs that are still alive stay usable."""
        self._records.clear()
        self._outputs = Outputs()
        tail, self._tail = self._tail, None
        if tail is not None:
            edit_hook_stack(lambda stack: [hooks for hooks in stack if hooks[0] != tail.pack])

    # Forward

    @contextmanager
    def scope(self, module: Claimant | None, inputs: Iterable[tuple[Tensor, Claimant]]) -> Iterator[Scope]:
        """Have the hooks on for one call, in which `module` claims all that is saved and `inputs` their tensors."""
        scope = Scope(self, innermost_hooks())
        if scope.is_outermost:
            self._pending.start_afresh()
        if module is not None:
            scope.module = Claim(MODULE, module)
        for tensor, claimant in inputs:
            if is_plain(tensor):
                scope.inputs.append(SiteTensor(INPUT, claimant, tensor, self._record(tensor)))
        try:
            with torch.autograd.graph.saved_tensors_hooks(scope.pack, self._unpack):
                yield scope
        except BaseException:
            if scope.is_outermost:  # Further in, the model may yet catch it.
                self.close()
            raise

    def mark_output(self, tensor: Tensor, claimant: Claimant) -> None:
        """Claim `tensor` wherever it was saved, and wherever it will be."""
        if not is_plain(tensor) or self._weights.made(tensor):
            return
        site_tensor = SiteTensor(OUTPUT, claimant, tensor, self._record(tensor))
        self._outputs.add(site_tensor, tensor)
        for saved in site_tensor.record.candidates.within(site_tensor.footprint):
            if saved.claim is None or site_tensor.claim.precedence < saved.claim.precedence:
                saved.claim = site_tensor.claim
                if saved.role is not None:
                    self._encode(saved, saved.geometry.on(tensor.detach()))

    def follow_outputs(self, claimant: Claimant) -> None:
        """Keep hooks on for code outside any module that saves a marked output, such as a loss."""
        if self._tail is not None:
            return
        tail = self._tail = Scope(self, None)
        tail.is_tail = True

        def below(stack: list[Hooks]) -> list[Hooks]:
            foreign.extend(hooks for hooks in stack if hooks[1] != self._unpack and not is_checkpoint_hook(hooks))
            return [(tail.pack, self._unpack), *stack]

        foreign: list[Hooks] = []
        edit_hook_stack(below)
        if foreign:
            claimant.warn("other hooks", _UNDER_OTHER_HOOKS)

    def leave_idle_tail(self) -> None:
        """Take those hooks off if no marked output is left for them to see."""
        if self._tail is not None and not any(record.outputs for record in self._records.values()):
            self.close()

    def finish(self, results: Sequence[Tensor]) -> None:
        """Encode what was saved on the way to `results`."""
        if not self._pending.waiting:
            return
        self._identify([tensor.grad_fn for tensor in results], Next.UNSEEN)
        # The rest is on a side branch, or its node is hidden. A user's own function asks only that it be no
        # statistic, and those have no history. All else waits for a later tensor, or for backward.
        for saved in sorted(self._pending.waiting, key=lambda saved: saved.draw):
            if saved.claim is None or (saved.tracked and not saved.claim.claimant.codec.built_in):
                self._give_up_on(saved)

    def pack(self, scope: Scope, tensor: Tensor, caller: CodeType | None) -> SavedTensor:
        if backward_id() != NO_BACKWARD or not is_plain(tensor) or self._weights.made(tensor):
            exact = SavedTensor(tensor, scope.outer)
            exact.keep(tensor.detach())
            return exact
        if self._pending.waiting:
            self._identify([tensor.grad_fn], Next.UNFINISHED)
        saved = Candidate(tensor, scope.outer, self._record(tensor), next(self._draws))
        saved.record.candidates.add(saved)
        claims = self._outputs.claims(saved, tensor, scope.inputs) if scope.inputs or self._outputs.any else ()
        claim = saved.claim = min(claims, key=lambda claim: claim.precedence, default=scope.module)
        saved.role = role_by_caller(caller, tensor)
        enters_checkpoint = claim is not None and saving_for_checkpoint()
        if enters_checkpoint:
            saved.role = Role.VALUE
        elif scope.is_tail and (claim is None or not claim.claimant.codec.built_in):
            saved.role = saved.role or Role.FRAGILE  # Its role would change nothing.
        if saved.role is None:
            self._pending.waiting.add(saved)
        else:
            self._encode(saved, saved.original)
        if claim is not None and enters_checkpoint and not saved.is_exact:
            claim.claimant.warn("around checkpoint", _AROUND_CHECKPOINT)
        return saved

    def _record(self, tensor: Tensor) -> StorageRecord:
        storage = tensor.untyped_storage()
        record = self._records.get(storage)
        if record is None or record.dtype is not tensor.dtype or record.version != version(tensor):
            record = self._records[storage] = StorageRecord(tensor)
        return record

    def _identify(self, nodes: list[Node], after: Next) -> None:
        for saved in self._pending.identify(nodes, after):
            self._encode(saved, saved.original)

    def _give_up_on(self, saved: Candidate) -> None:
        """Stop waiting for its node, and assume the most careful role."""
        self._pending.waiting.discard(saved)
        saved.role = Role.FRAGILE
        self._encode(saved, saved.original)

    def _encode(self, saved: Candidate, tensor: Tensor | None) -> None:
        assert tensor is not None
        claim = saved.claim
        if claim is None or saved.role is Role.STATISTIC or saved.is_stale or self._is_buffer(saved, tensor):
            saved.keep(tensor)
            return
        try:
            with torch.no_grad(), unseen_by_modes():
                choose_encoding(saved, tensor, claim, self._join_share(saved, claim.claimant.order))
        except Problem as problem:
            raise RuleError(f"{claim.claimant.label}: {problem}") from problem.__cause__

    def _is_buffer(self, saved: Candidate, tensor: Tensor) -> bool:
        return not saved.tracked and self._weights.share_memory_with(tensor)

    def _join_share(self, saved: Candidate, order: int) -> Share:
        record = saved.record
        if saved.share is not None:
            saved.share.members.discard(saved)
        share = record.shares[order]() if order in record.shares else None
        if share is None or share.is_read:
            share = Share(record, order)
            record.shares[order] = weakref.ref(share)
            self._shares.add(share)
        share.members.add(saved)
        saved.share = share
        return share

    # Backward

    def shares_of(self, order: int) -> list[tuple[Share, bool]]:
        """What the rule at this position holds, each with whether the original is gone, or may yet go."""
        waiting = {saved.record for saved in self._pending.waiting if saved.claim and saved.tracked}
        shares = (share for share in self._shares if share.order == order)
        return [(share, share.record.storage() is None or share.record in waiting) for share in shares]

    def _unpack(self, saved: SavedTensor) -> Tensor:
        if not isinstance(saved, Candidate) or (claim := saved.claim) is None:
            return saved.restore()
        if saved.role is None:  # Nothing came after it to reveal its node, as with a loss in the user's own loop.
            self._identify([running_node()], Next.UNSEEN)
        if saved.role is None:
            self._give_up_on(saved)
        share, claimant = saved.share, claim.claimant
        if share is not None and not share.is_read:
            share.is_read = True
            claimant.account(share)
        if saved.is_exact:
            return saved.restore()
        claimant.replaced()
        try:
            with torch.no_grad(), unseen_by_modes():
                return saved.restore()
        except Problem as problem:
            raise RuleError(f"{claimant.label}: {problem}") from problem.__cause__
