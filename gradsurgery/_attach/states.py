"""What rules remember from one step to the next."""

import copy
from collections.abc import Collection, Iterable
from typing import Any

SiteStates = dict[str, dict[str, Any]]  # A rule's state at each of its sites.
Snapshot = dict[str, SiteStates]  # By the name of the rule.


class RuleStates:
    """The one owner of all rules' state. Others take snapshots, and put them back."""

    def __init__(self) -> None:
        self._states: Snapshot = {}

    def of(self, rule: str) -> SiteStates:
        return self._states.setdefault(rule, {})

    def keep_only(self, rules: Collection[str]) -> None:
        self._states = {rule: states for rule, states in self._states.items() if rule in rules}

    def snapshot(self, rules: Iterable[str]) -> Snapshot:
        return {rule: copy.deepcopy(self.of(rule)) for rule in rules}

    def restore(self, snapshot: Snapshot) -> None:
        """The snapshot becomes the state, so it can serve only once."""
        self._states |= snapshot
