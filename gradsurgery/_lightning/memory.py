"""What outlasts a fit: the callback's state in checkpoints, and what later evaluation goes by."""

import json
import os
import tempfile
import uuid
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from gradsurgery._errors import Misfit, RuleError

VERSION = 1


@dataclass
class Memory:
    step: int = 0  # The last one that was trained.
    total_steps: int | None = None
    revisions: list[dict[str, Any]] = field(default_factory=list)  # Each has a `step` and a `config`.
    states: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # By rule, then rank, then site.
    is_from_checkpoint: bool = False

    def config_at(self, step: int) -> dict[str, Any]:
        revision = next((one for one in reversed(self.revisions) if one["step"] <= step), self.revisions[0])
        return revision["config"]

    def as_state(self) -> dict[str, Any]:
        kept = ("step", "total_steps", "revisions", "states")
        return {"version": VERSION, **{name: storable(getattr(self, name)) for name in kept}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Memory":
        version = state.get("version")
        if version != VERSION:
            raise RuleError(
                f"the checkpoint holds gradsurgery state of version {version!r}, and this gradsurgery reads "
                f"version {VERSION}. Upgrade gradsurgery."
            )
        return cls(state["step"], state["total_steps"], state["revisions"], state["states"], is_from_checkpoint=True)


def storable(value: Any) -> Any:
    """A copy on the host, of only what `torch.load(weights_only=True)` accepts."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (dict, OrderedDict):
        return {storable(key): storable(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(storable, value))
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return value
    raise Misfit(
        f"its state holds a {type(value).__name__}, which a checkpoint could not load with `weights_only=True`. "
        "Keep only tensors, numbers, strings, and lists and dicts of those."
    )


def on_device(state: Any, device: torch.device) -> Any:
    return apply_to_collection(state, Tensor, lambda tensor: tensor.to(device))


class Handover:
    """Under `ddp_spawn` a copy of the callback trains. This brings its memory back for later evaluation."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"gradsurgery-{uuid.uuid4().hex}.json")
        weakref.finalize(self, _discard, self._path, self._owner)

    def leave(self, memory: Memory) -> None:
        if os.getpid() == self._owner:
            self._path.unlink(missing_ok=True)
        else:
            self._path.write_text(json.dumps([memory.step, memory.total_steps, memory.revisions]))

    def collect(self) -> Memory | None:
        return Memory(*json.loads(self._path.read_text())) if self._path.exists() else None


def _discard(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
