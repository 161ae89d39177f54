"""The backward pass that is running. Torch tells neither its roots nor its nesting, so stack frames are asked."""

import inspect
import sys
import threading
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch

from gradsurgery._torch.nodes import Node

backward_id: Callable[[], int] = torch._C._current_graph_task_id
NO_BACKWARD = -1  # The `backward_id` outside a backward pass.
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
running_node: Callable[[], Node] = torch._C._current_autograd_node
_APPLY = inspect.unwrap(torch.autograd.Function.apply).__code__


def _running_backwards() -> list[FrameType]:
    """The frames that started the running backward and those around it, innermost first.

    A device's nodes run on a thread that Python did not start. Then the frames of all threads are asked.
    """
    stacks = sys._current_frames()
    own = [stacks.pop(threading.get_ident())]
    is_device_thread = isinstance(threading.current_thread(), threading._DummyThread)
    frames = (
        frame for top in [*own, *stacks.values()][: None if is_device_thread else 1] for frame, _ in walk_stack(top)
    )
    return [frame for frame in frames if frame.f_code is torch.autograd.graph._engine_run_backward.__code__]


def is_training_backward() -> bool:
    """Whether the running pass computes the training gradient, and not a value for the model to go on with.

    `.backward()` does. So does `autograd.grad` where a Function gets its own gradient that way, as tiled and reversible
    layers do: in its backward or ahead of it in its forward, and with no graph of its own.
    """
    if torch.autograd._is_checkpoint_valid():  # This pass and all around it are `.backward()` without `inputs`.
        return True
    frames = _running_backwards()
    if not frames:
        return True
    innermost, outermost = (frame.f_locals for frame in (frames[0], frames[-1]))
    is_for_a_value = not innermost["kwargs"].get("accumulate_grad") and innermost["args"][2] > outermost["args"][2]
    if outermost["kwargs"].get("accumulate_grad"):
        return not is_for_a_value  # The third argument is `create_graph`.
    in_function = any(frame.f_code is _APPLY for frame, _ in walk_stack(frames[-1]))
    return in_function and not outermost["args"][2]


def roots_of_running_backward() -> list[Any]:
    """The tensors or gradient edges from which backward was started."""
    return [root for frame in _running_backwards() for root in frame.f_locals["t_outputs"]]


def is_whole_backward() -> bool:
    """Whether the running backward fills every `.grad`: it has no `inputs`, and is not a reentrant checkpoint's."""
    return torch.autograd._is_checkpoint_valid() and len(_running_backwards()) == 1


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
