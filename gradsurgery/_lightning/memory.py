"""What outlasts a fit: the callback's state in checkpoints, and what later evaluation goes by."""

import contextlib
import dataclasses
import os
import tempfile
import uuid
import warnings
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gradsurgery._errors import Misfit, RuleError, SurgeryWarning
from gradsurgery._lightning.states import States, storable

VERSION = 1
_KINDS: dict[str, Any] = {"steps_done": int, "total_steps": int | None, "revisions": list, "states": dict}


@dataclass(frozen=True)
class Memory:
    steps_done: int = 0
    total_steps: int | None = None
    revisions: list[dict[str, Any]] = field(default_factory=list)  # Each has a `step` and a `config`.
    states: States = field(default_factory=dict)  # They belong to the last revision.
    is_from_failure: bool = False

    @property
    def last_step(self) -> int:
        return max(self.steps_done - 1, 0)

    def config_at(self, step: int) -> dict[str, Any]:
        revision = next((one for one in reversed(self.revisions) if one["step"] <= step), self.revisions[0])
        return revision["config"]

    def as_state(self) -> dict[str, Any]:
        states = {}
        for name, of_ranks in self.states.items():
            try:
                states[name] = storable(of_ranks)
            except Misfit as misfit:
                if not self.is_from_failure:
                    raise RuleError(f"rule {name!r}: {misfit}") from None
                # This is the last chance to save the weights.
                warnings.warn(f"rule {name!r}: {misfit} This checkpoint leaves it out.", SurgeryWarning, stacklevel=2)
        return {
            "version": VERSION,
            "steps_done": self.steps_done,
            "total_steps": self.total_steps,
            "revisions": storable(self.revisions),
            "states": states,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Memory":
        version = state.get("version")
        if isinstance(version, int) and version > VERSION:
            raise RuleError(
                f"the checkpoint holds gradsurgery state of version {version}, and this gradsurgery reads "
                f"version {VERSION}. Upgrade gradsurgery."
            )
        if version != VERSION or not all(isinstance(state.get(key, ...), kind) for key, kind in _KINDS.items()):
            raise RuleError(
                "the checkpoint's gradsurgery state is damaged. Use another checkpoint, or delete "
                "`checkpoint['callbacks']['GradSurgery']` to go on without the rules' states and history."
            )
        return cls(**{key: state[key] for key in _KINDS})


class Past:
    """What a callback has seen so far. Under `ddp_spawn` a copy of it does the work, so this comes back in a file."""

    def __init__(self) -> None:
        self.fit: Memory | None = None
        self.weights: Memory | None = None  # Of the fit or the checkpoint that the model's weights last came from.
        self._owner = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"gradsurgery-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, _discard, self._path, self._owner)

    def hand_back(self) -> None:
        if os.getpid() == self._owner:
            return
        # A later spawned fit starts at step 0, so it needs no states.
        both = [one and dataclasses.replace(one, states={}).as_state() for one in (self.fit, self.weights)]
        self._path.touch(mode=0o600)
        torch.save(both, self._path)

    def collect(self) -> "Past":
        if self._path.exists():
            both = torch.load(self._path, weights_only=True)
            self.fit, self.weights = (one and Memory.from_state(one) for one in both)
            _discard(self._path, self._owner)
        return self


def _discard(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            path.unlink()
