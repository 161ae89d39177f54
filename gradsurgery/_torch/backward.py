"""The backward pass that is running."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from gradsurgery._torch.nodes import Node

backward_id: Callable[[], int] = torch._C._current_graph_task_id
NO_BACKWARD = -1
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def running_node() -> Node:
    return torch._C._current_autograd_node()


def _running_backwards() -> Iterator[FrameType]:
    """Of all threads, since a device's nodes run on one of their own."""
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame is not None:
            if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
                yield frame
            frame = frame.f_back


def roots_of_running_backward() -> list[Any]:
    """The tensors or gradient edges from which backward was started."""
    return [root for frame in _running_backwards() for root in frame.f_locals["t_outputs"]]


def is_whole_backward() -> bool:
    """Whether it fills every `.grad`: it has no `inputs`, and is not that of one reentrant checkpoint."""
    return torch.autograd._is_checkpoint_valid() and len(list(_running_backwards())) == 1


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
