"""What a `GradScaler` has done so far.

A scaler has no hooks and no registry, so one that we were not given is sought on the stack or among all objects.
"""

import gc

import torch
from torch import Tensor

from gradsurgery._torch.backward import roots_of_running_backward
from gradsurgery._torch.frames import callers


def stepped_by_scaler() -> bool:
    """Whether the running optimizer step was called by an enabled scaler."""
    code = torch.amp.GradScaler.step.__code__
    return any(frame.f_code is code and frame.f_locals["self"].is_enabled() for frame in callers())


def backward_seems_scaled() -> bool:
    """Whether the running backward began at a product with a constant, in a process where a scaler has scaled."""
    nodes = (getattr(root, "grad_fn", None) for root in roots_of_running_backward())
    if not any(node and node.name() == "MulBackward0" and node.next_functions[1][0] is None for node in nodes):
        return False
    scalers = (found for found in gc.get_objects() if issubclass(type(found), torch.amp.GradScaler))
    return any(getattr(scaler, "_scale", None) is not None for scaler in scalers)


def loss_scale(scaler: torch.amp.GradScaler) -> Tensor | None:
    """The current scale, on its device: `get_scale` would wait for it."""
    return scaler._get_scale_async()


def is_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"] is not torch.amp.grad_scaler.OptState.READY
