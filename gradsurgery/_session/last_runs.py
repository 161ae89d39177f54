"""What a callback has seen of fits and checkpoints, which later evaluation goes by."""

import contextlib
import dataclasses
import os
import tempfile
import uuid
import weakref
from pathlib import Path

import torch

from gradsurgery._session.run_state import RunState


class LastRuns:
    """The states of the last fit and of the model's weights. A spawned process hands them back in a file."""

    def __init__(self) -> None:
        self.fit: RunState | None = None
        self.weights: RunState | None = None  # Of the fit or the checkpoint that the model's weights last came from.
        self._owner = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"gradsurgery-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, _discard, self._path, self._owner)

    def hand_back(self) -> None:
        if os.getpid() == self._owner:
            return
        # A later spawned fit starts at step 0, so it needs no states.
        both = [run and dataclasses.replace(run, states={}).as_state() for run in (self.fit, self.weights)]
        self._path.touch(mode=0o600)
        torch.save(both, self._path)

    def collect(self) -> "LastRuns":
        if self._path.exists():
            both = torch.load(self._path, weights_only=True)
            self.fit, self.weights = (state and RunState.from_state(state) for state in both)
            _discard(self._path, self._owner)
        return self


def _discard(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            path.unlink()
