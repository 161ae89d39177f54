"""Puts the wrappers of the active rules onto the model, and takes them off again."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from gradsurgery._attach.checks.unreached import UnreachedParameters
from gradsurgery._attach.context import Context
from gradsurgery._attach.kinds.functions import Replacement
from gradsurgery._attach.kinds.gradients import InputRules, OutputRules
from gradsurgery._attach.kinds.heads import Heads
from gradsurgery._attach.kinds.saving import Budget, SavedScope, SiteClaimant
from gradsurgery._attach.kinds.shortcuts import shortened
from gradsurgery._attach.kinds.transfer_pairs import PairTransfer
from gradsurgery._attach.kinds.transfers import ModuleTransfer
from gradsurgery._attach.live import LiveRule, LiveSite
from gradsurgery._attach.probes import Probe
from gradsurgery._attach.taps import ops, tracing
from gradsurgery._attach.taps.observe import Observe
from gradsurgery._attach.taps.patches import Patches
from gradsurgery._attach.taps.regions import RegionGuard
from gradsurgery._attach.taps.tap import Call, Tap, Wrapper
from gradsurgery._autograd.saved.saver import Saver
from gradsurgery._calls.arguments import Args, Kwargs
from gradsurgery._plan.index import Entry, ModelIndex
from gradsurgery._plan.structure import called_below
from gradsurgery._rules.base import GradientRule
from gradsurgery._rules.combine import Combine
from gradsurgery._rules.replace_saved import ReplaceSaved
from gradsurgery._rules.transfer import Transfer


class Stage(enum.IntEnum):
    """Wrappers from the outside in. A gradient meets those on outputs downwards, then those on inputs upwards."""

    MODEL = enum.auto()
    HEAD = enum.auto()
    TRUNK = enum.auto()
    SOURCE_OUTPUT = enum.auto()
    OUTPUT_RULES = enum.auto()
    OBSERVE = enum.auto()
    TARGET = enum.auto()
    INPUT_RULES = enum.auto()
    SOURCE_INPUT = enum.auto()
    TRANSFER = enum.auto()
    SAVED = enum.auto()
    FUNCTION = enum.auto()
    OPS = enum.auto()


@dataclass
class _Wanted:
    """What is asked of one call: a module's own, a method's, or an op's inside either."""

    entry: Entry
    wrappers: list[tuple[Stage, int, Wrapper]] = field(default_factory=list)
    sites: list[LiveSite] = field(default_factory=list)
    claimants: list[SiteClaimant] | None = None
    observer: Probe | None = None

    def __add__(self, other: "_Wanted") -> "_Wanted":
        claimants = (
            None if self.claimants is other.claimants is None else [*(self.claimants or ()), *(other.claimants or ())]
        )
        return _Wanted(
            self.entry,
            self.wrappers + other.wrappers,
            self.sites + other.sites,
            claimants,
            self.observer or other.observer,
        )


class Wiring:
    """Lasts as long as the set of active rules does. Outside its window a rule leaves nothing on the model."""

    def __init__(self, context: Context, index: ModelIndex, saver: Saver, unreached: UnreachedParameters) -> None:
        self._context, self._index, self._saver, self._unreached = context, index, saver, unreached
        self._wanted: dict[tuple[int, str | None, str | None], _Wanted] = {}
        self._patches = Patches()
        self._taps: list[Tap] = []
        self._pairs: list[PairTransfer] = []
        self._guard = RegionGuard()
        self._has_ops = False
        self.model_ran = False

    def install(self, rules: Sequence[LiveRule], budgets: dict[str, Budget], observers: dict[Entry, Probe]) -> None:
        for live in rules:
            self._add_rule(live, budgets)
        if self._wanted:
            self._at(self._index.root).wrappers.append((Stage.MODEL, 0, self._around_model))
        for entry, probe in observers.items():
            self._at(entry).observer = probe
        if not self._wanted:
            return
        tracing.prepare()
        self._fold_ops()
        for module, method in dict.fromkeys((module, method or "forward") for module, method, _ in self._wanted):
            entry = self._index.names_of[module][0]
            direct = self._wanted.get((module, method, None), _Wanted(entry))
            called = self._wanted.get((module, None, None), _Wanted(entry)) + direct if method == "forward" else None
            wrappers = self._wrappers(called) if called else [], self._wrappers(direct)
            tap = Tap(getattr(entry.member, method), *wrappers, is_root=entry.parent is None)
            tap.install(self._patches, entry.member, method)
            self._taps.append(tap)

    @property
    def has_taps(self) -> bool:
        return bool(self._taps)

    def remove(self) -> None:
        self._guard.rules_are_gone = True
        self._patches.undo()
        for tap in self._taps:
            tap.switch_off()
        self.forget_sources()

    def forget_sources(self) -> None:
        for pair in self._pairs:
            pair.forget()

    def _at(self, entry: Entry, method: str | None = None, op: str | None = None) -> _Wanted:
        return self._wanted.setdefault((id(entry.member), method, op), _Wanted(entry))

    def _place(self, at: LiveSite, stage: Stage | None = None, wrapper: Wrapper | None = None) -> _Wanted:
        wanted = self._at(at.planned.entry, at.planned.method, at.planned.op)
        wanted.sites.append(at)
        if stage is not None and wrapper is not None:
            wanted.wrappers.append((stage, at.live.planned.order, wrapper))
        if at.live.rule.changes_values:
            self._leave_fast_paths(at.planned.entry)
        return wanted

    def _add_rule(self, live: LiveRule, budgets: dict[str, Budget]) -> None:
        rule = live.rule
        if isinstance(rule, Combine):
            heads = Heads(live)
            for at in live.sites:
                self._place(at, Stage.TRUNK, functools.partial(heads.trunk_wrapper, at))
            for position, at in enumerate(live.partners):
                self._place(at, Stage.HEAD, functools.partial(heads.head_wrapper, position))
            return
        for at in live.sites:
            if isinstance(rule, GradientRule):
                self._place(at)
            elif isinstance(rule, ReplaceSaved):
                wanted = self._place(at)
                wanted.claimants = [*(wanted.claimants or ()), SiteClaimant(at, budgets[live.planned.name])]
            elif isinstance(rule, Transfer):
                self._place(at, Stage.TRANSFER, ModuleTransfer(at, self._unreached))
            else:
                self._place(at, Stage.FUNCTION, Replacement(at, self._unreached))
        if isinstance(rule, Transfer) and live.partners:
            source, target = live.partners
            pair = PairTransfer(source, target, self._unreached)
            self._pairs.append(pair)
            self._place(
                source,
                Stage.SOURCE_INPUT if source.planned.side == "input" else Stage.SOURCE_OUTPUT,
                pair.source_wrapper,
            )
            self._place(target, Stage.TARGET, pair.target_wrapper)
        if isinstance(rule, ReplaceSaved) and rule.site == "output":
            for entry in [self._index.root, *called_below(self._index.root)]:
                wanted = self._at(entry)
                wanted.claimants = wanted.claimants or []

    def _leave_fast_paths(self, entry: Entry) -> None:
        """In evaluation torch's encoder runs one fused kernel, which calls none of its modules."""
        for above in (entry, *entry.ancestors()):
            if isinstance(above.member, nn.TransformerEncoderLayer):
                self._patches.set(above.member, "activation_relu_or_gelu", 0)
            elif isinstance(above.member, nn.TransformerEncoder):
                self._patches.set(above.member, "use_nested_tensor", False)

    def _fold_ops(self) -> None:
        """Turn what is asked of ops into one wrapper on the call that they run in."""
        asked: dict[tuple[Entry, str | None], dict[str, _Wanted]] = {}
        self._has_ops = any(op is not None for _, _, op in self._wanted)
        for key in [key for key in self._wanted if key[2] is not None]:
            wanted = self._wanted.pop(key)
            asked.setdefault((wanted.entry, key[1]), {})[str(key[2])] = wanted
        scopes = ops.OpScopes(self._wrappers)
        for (entry, method), of_ops in asked.items():
            sites = [at for wanted in of_ops.values() for at in wanted.sites]
            wrappers = [*tracing.graph_breaker(sites), scopes.wrapper(of_ops)]
            self._at(entry, method).wrappers += [(Stage.OPS, order, wrapper) for order, wrapper in enumerate(wrappers)]

    def _wrappers(self, wanted: _Wanted) -> list[Wrapper]:
        staged = list(wanted.wrappers)
        sites = sorted(wanted.sites, key=lambda at: at.live.planned.order)
        rules = {
            side: [at for at in sites if isinstance(at.live.rule, GradientRule) and at.planned.side == side]
            for side in ("input", "output")
        }
        if rules["input"]:
            staged.append((Stage.INPUT_RULES, 0, InputRules(self._context, rules["input"])))
        if rules["output"]:
            staged.append((Stage.OUTPUT_RULES, 0, OutputRules(self._context, rules["output"])))
        if wanted.observer is not None:
            observe = Observe(self._context, wanted.observer, is_cut_next=bool(rules["output"]))
            staged.append((Stage.OBSERVE, 0, observe))
        if wanted.claimants is not None:
            staged.append(
                (Stage.SAVED, 0, SavedScope(self._saver, sorted(wanted.claimants, key=lambda one: one.order)))
            )
        wrappers = [shortened(wrapper) for _, _, wrapper in sorted(staged, key=lambda staged: staged[:2])]
        acting = [at for at in sites if not isinstance(at.live.rule, ReplaceSaved)]
        if acting:
            shaping = [at for at in acting if at.live.rule.changes_values or isinstance(at.live.rule, Transfer)]
            wrappers.insert(0, functools.partial(self._guard.wrapper, (shaping or acting)[0].label, bool(shaping)))
        wrappers[:0] = tracing.graph_breaker([at for at in sites if at.planned.op is None])
        return [ops.hide, *wrappers, ops.reveal] if self._has_ops and wrappers else wrappers

    def _around_model(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        for pair in self._pairs:
            pair.forget_last_model_call()
            pair.in_model_call = True
        try:
            output = call(args, kwargs)
        finally:
            for pair in self._pairs:
                pair.in_model_call = False
        if not is_compiling() and torch.is_grad_enabled():
            self.model_ran = True
            self._context.aliases.check_forward(output)
            self._saver.leave_idle_tail()
        return output
