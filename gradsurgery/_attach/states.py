"""What rules remember from one step to the next."""

import copy
from collections.abc import Collection, Iterable
from typing import Any

from gradsurgery._attach.clock import Clock
from gradsurgery._attach.passes import Passes

SiteStates = dict[str, dict[str, Any]]  # A rule's state at each of its sites.
Snapshot = dict[str, SiteStates]  # By the name of the rule.


class RuleStates:
    """The one owner of all rules' state. Others take snapshots, and put them back.

    Side passes work on a copy, which becomes the state only if the step has no training pass. Passes between
    batches, as in validation, work on one that is thrown away.
    """

    def __init__(self, passes: Passes, clock: Clock) -> None:
        self._passes, self._clock = passes, clock
        self._states: Snapshot = {}
        self._aside: Snapshot = {}
        self._between_batches: Snapshot = {}

    def in_use(self, rule: str) -> SiteStates:
        """The states that the rule works on in the running pass."""
        if not self._clock.is_in_batch:
            if rule not in self._between_batches:
                self._between_batches |= self.snapshot([rule])
            return self._between_batches[rule]
        self._between_batches.clear()
        if not self._passes.is_side_pass():
            self._aside.pop(rule, None)
            return self._states.setdefault(rule, {})
        if rule not in self._aside:
            self._aside[rule] = copy.deepcopy(self._states.get(rule, {}))
        return self._aside[rule]

    def of(self, rule: str) -> SiteStates:
        """The states that the rule would keep if the step ended now."""
        if rule in self._aside and not self._passes.has_trained:
            return self._aside[rule]
        return self._states.get(rule, {})

    def end_passes(self) -> None:
        self.restore({rule: self.of(rule) for rule in self._aside})

    def keep_only(self, rules: Collection[str]) -> None:
        self._states, self._aside = {rule: self.of(rule) for rule in rules}, {}

    def snapshot(self, rules: Iterable[str]) -> Snapshot:
        return {rule: copy.deepcopy(self.of(rule)) for rule in rules}

    def restore(self, snapshot: Snapshot) -> None:
        """The snapshot becomes the state, so it can serve only once."""
        self._states |= snapshot
        for rule in snapshot:
            self._aside.pop(rule, None)
