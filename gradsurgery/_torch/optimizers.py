"""Optimizers' step hooks. Torch tells a hook nothing about the `step` around it, so stack frames are asked."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from gradsurgery._torch.frames import callers

_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__


def has_hook_tables(optimizer: object) -> bool:
    return "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ())


def runs_step_hooks(optimizer: object) -> bool:
    """A class gets the hooks into its `step` from `Optimizer.__init__`, which wrappers often leave out."""
    return has_hook_tables(optimizer) and getattr(getattr(type(optimizer), "step", None), "hooked", False)


def pre_hooks_after(optimizer: Any, handle: RemovableHandle) -> list[Any]:
    return [hook for key, hook in optimizer._optimizer_step_pre_hooks.items() if key > handle.id]


def hooked_steps() -> list[Any]:
    """The optimizers whose `step` is running hooks in this thread. One that called `super().step()` comes twice."""
    return [frame.f_locals.get("self") for frame in callers() if frame.f_code is _HOOKED_STEP]
