"""Optimizers' step hooks. Torch tells a hook nothing about the `step` around it, so stack frames are asked."""

import torch

from gradsurgery._torch.frames import callers


def runs_step_hooks(optimizer: object) -> bool:
    return "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ())


def is_inner_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the running `step` was reached through `super().step()`, which fires the hooks again."""
    steps = (
        frame
        for frame in callers()
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
    )
    return sum(frame.f_locals.get("self") is optimizer for frame in steps) > 1
