"""The backward pass that is running. Torch tells neither its roots nor its nesting, so stack frames are asked."""

import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from gradsurgery._torch.nodes import Node

backward_id: Callable[[], int] = torch._C._current_graph_task_id
NO_BACKWARD = -1  # The `backward_id` outside a backward pass.
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
running_node: Callable[[], Node] = torch._C._current_autograd_node


def _running_backwards() -> Iterator[FrameType]:
    """The frames that started a backward pass, in all threads, since a device's nodes run on one of their own."""
    frames = (frame for innermost in sys._current_frames().values() for frame, _ in traceback.walk_stack(innermost))
    return (frame for frame in frames if frame.f_code is torch.autograd.graph._engine_run_backward.__code__)


def roots_of_running_backward() -> list[Any]:
    """The tensors or gradient edges from which backward was started."""
    return [root for frame in _running_backwards() for root in frame.f_locals["t_outputs"]]


def is_whole_backward() -> bool:
    """Whether the running backward fills every `.grad`: it has no `inputs`, and is not a reentrant checkpoint's."""
    return torch.autograd._is_checkpoint_valid() and len(list(_running_backwards())) == 1


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
