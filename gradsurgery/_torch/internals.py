"""Every private torch name that gradsurgery uses. `tests/torch/test_torch_internals.py` pins their behaviour."""

import gc
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

Node = Any  # Autograd's node classes are generated in C++ and share no usable base.
Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

# Tensors

version: Callable[[Tensor], int] = operator.attrgetter("_version")
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
_storage_address, _storage_users = torch._C._storage_address, torch._C._storage_Use_Count  # type: ignore[attr-defined]
unseen_by_modes = torch._C.DisableTorchFunction
keeping_version = torch.autograd.grad_mode._unsafe_preserve_version_counter


def base_of(tensor: Tensor) -> Tensor:
    """The tensor whose history an in-place op on `tensor` rewrites."""
    base = tensor._base
    return tensor if base is None else base


def version_watcher(tensor: Tensor) -> Tensor:
    """An empty tensor that shares the version counter of `tensor`, but not its memory."""
    watcher = tensor.detach()
    watcher.data = watcher.new_empty(0)
    return watcher


def with_unknown_sharers(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of those whose storage others use too, though they are no views. A DDP bucket's parts are."""
    try:
        if sum(map(_storage_users, map(_storage_address, tensors))) == len(tensors):
            return []
    except (RuntimeError, NotImplementedError):  # A sparse tensor has no storage.
        pass
    dense = ((at, one) for at, one in enumerate(tensors) if type(one) is Tensor and not one.is_sparse)
    # The storage's Python object counts as a user once it exists, so here it is made for all.
    return [at for at, one in dense if not one._is_view() and _storage_users(one.untyped_storage()._cdata) > 2]


def hand_over_memory(value: Tensor, heir: Tensor) -> bool:
    """Make `heir` hold the elements of `value` under its own history, if nothing but `value` uses their memory.

    The two do not share a version counter, so another user would not notice an in-place op on `heir`.
    """
    if _storage_users(_storage_address(value)) != 1:
        return False
    heir.data = value
    return True


def foreach_norm(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def multiply_each(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """In place, on dense tensors. The batched kernel rounds the factor to their precision, so half precision waits."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for (device, dtype), group in groups.items():
        near = factor.to(device) if isinstance(factor, Tensor) else factor
        if dtype.itemsize >= 4:
            torch._foreach_mul_(group, near)
        else:
            for tensor in group:
                tensor.copy_(tensor.float() * near)


def multiply_alike(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """`multiply_each` for tensors that are known to share one device and dtype."""
    if tensors[0].dtype.itemsize >= 4:
        torch._foreach_mul_(list(tensors), factor.to(tensors[0].device))
    else:
        multiply_each(tensors, factor)


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """Where this rank's shard of a DTensor starts, in each dimension."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])


# The graph

next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
sequence_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
backward_id: Callable[[], int] = torch._C._current_graph_task_id
NO_BACKWARD = -1
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def running_node() -> Node:
    return torch._C._current_autograd_node()


def result_shape(node: Node) -> Sequence[int]:
    return node._input_metadata[0].shape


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


def unchecked_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prelude, which serves only `torch.func` and costs a third of a call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


under_torch_func: Callable[[], bool] = torch._C._are_functorch_transforms_active


def records_plainly() -> bool:
    """Whether autograd is recording, with no compiler, no `torch.func` and no forward mode involved."""
    return not is_compiling() and is_grad_enabled() and not under_torch_func() and forward_ad._current_level < 0


# Saved tensors

_SLOT = "_raw_saved_"
_slots_by_type: dict[type, list[str]] = {}


def saved_slots(node: Node) -> Iterator[tuple[str, Any]]:
    """The name of each tensor that `node` saved, with what the pack hook made of it."""
    slots = _slots_by_type.get(type(node))
    if slots is None:
        slots = _slots_by_type[type(node)] = [name for name in dir(node) if name.startswith(_SLOT)]
    for slot in slots:
        try:
            saved = getattr(node, slot)
        except RuntimeError:  # A backward pass has freed it.
            continue
        for one in saved if isinstance(saved, tuple) else (saved,):
            if one is not None:
                yield slot[len(_SLOT) :], one.data


def saved_number(node: Node, name: str) -> float:
    return getattr(node, f"_saved_{name}")


def code_that_saves() -> CodeType | None:
    """For a pack hook to call: the Python function whose op is saving."""
    frame = sys._getframe(1).f_back
    return None if frame is None else frame.f_code


def innermost_hooks() -> Hooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def edit_hook_stack(edit: Callable[[list[Hooks]], list[Hooks]]) -> None:
    """Replace this thread's saved-tensor hooks, outermost first, by `edit` of them."""
    stack: list[Hooks] = []
    while (hooks := innermost_hooks()) is not None:
        stack.insert(0, hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    for hooks in edit(stack):
        torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


# Activation checkpointing

_REENTRANT_FORWARD = torch.utils.checkpoint.CheckpointFunction.forward.__code__


class Region:
    """A checkpointed region whose first forward pass is running."""

    def __init__(self, owner: Any, *, reentrant: bool) -> None:
        self.owner = owner  # Lives until the region can no longer be recomputed.
        self.reentrant = reentrant

    def around_recomputation(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        name = "run_function" if self.reentrant else "recompute_fn"
        setattr(self.owner, name, wrap(getattr(self.owner, name)))


def is_checkpoint_hook(hooks: Hooks | None) -> bool:
    return hooks is not None and getattr(hooks[0], "__module__", None) == torch.utils.checkpoint.__name__


def is_checkpoint_signal(error: Exception) -> bool:
    """A recomputation ends early by raising from a pack hook, through whatever code is running."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


def saving_for_checkpoint() -> bool:
    """Whether the op that is saving a tensor now is the entry to a checkpointed region."""
    for depth, frame in enumerate(_frames()):
        if frame.f_globals is vars(torch.utils.checkpoint):
            return True
        if depth == 4:
            break
    return False


def open_regions() -> list[Region]:
    regions: list[Region] = []

    def collect(stack: list[Hooks]) -> list[Hooks]:
        for hooks in filter(is_checkpoint_hook, stack):
            pack: Any = hooks[0]
            cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
            if "frame" in cells:
                regions.append(Region(cells["frame"].cell_contents, reentrant=False))
        return stack

    if innermost_hooks() is not None:
        edit_hook_stack(collect)
    if inside_function_forward():
        entries = (frame for frame in _frames() if frame.f_code is _REENTRANT_FORWARD)
        regions += [Region(frame.f_locals["ctx"], reentrant=True) for frame in entries]
    return regions


def inside_function_forward() -> bool:
    """Tells the `forward` of an `autograd.Function` from a plain `no_grad`, which leaves forward AD on."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


# Modules

CALL_ATTRIBUTES = ("_call_impl", "_compiled_call_impl")  # `Module.__call__` runs the second, if it is set.
_WRAPPED_UNDER = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module that a compile, checkpoint, FSDP, Fabric or DDP wrapper stands for."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return module.module
    children = module._modules
    return next((children[name] for name in _WRAPPED_UNDER if name in children), None)


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_children`, but a child that has two names comes twice."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def own_buffers(module: nn.Module) -> Iterator[Tensor]:
    return (buffer for buffer in module._buffers.values() if buffer is not None)


# The compiler


def forget_compiled_code() -> None:
    """Drop compiled graphs. Each change of rules would otherwise count toward the limit on recompiles."""
    if "torch._dynamo" in sys.modules and torch._dynamo.convert_frame.input_codes.seen:
        torch.compiler.reset()


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined]


@never_compiled
def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """Run without the compiler, also in the modules that were compiled on their own."""
    from torch._dynamo import eval_frame

    # `torch.compiler.set_stance` does this, but refuses to run below a compiled caller.
    before = eval_frame._set_stance(eval_frame.DynamoStance("force_eager"))
    try:
        return function(*args)
    finally:
        eval_frame._set_stance(before)


def break_graph(reason: str) -> None:
    """While the compiler traces. Under `fullgraph=True` its error quotes `reason`."""
    torch._dynamo.graph_break(msg=reason)


def compile_only_inline(code: CodeType) -> None:
    """Let this code be traced as part of a caller's graph, but never start a graph of its own."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(code)


def as_compilable(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler starts no graph in torch's own code. It gives a model like `Sequential` this frame to start in."""
    from torch._dynamo.external_utils import wrap_inline

    return wrap_inline(forward) if getattr(forward, "__module__", "").startswith("torch.nn.") else forward


def is_traced(tensor: Tensor) -> bool:
    return torch._subclasses.fake_tensor.is_fake(tensor)


# Optimizers and loss scalers


def runs_step_hooks(optimizer: object) -> bool:
    return "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ())


def is_inner_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the running `step` was reached through `super().step()`, which fires the hooks again."""
    steps = (
        frame
        for frame in _frames()
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
    )
    return sum(frame.f_locals.get("self") is optimizer for frame in steps) > 1


def stepped_by_scaler() -> bool:
    code = torch.amp.GradScaler.step.__code__
    return any(frame.f_code is code and frame.f_locals["self"].is_enabled() for frame in _frames())


def backward_seems_scaled() -> bool:
    """Whether the running backward began at a product with a constant, in a process where a scaler has scaled."""
    nodes = (getattr(root, "grad_fn", None) for root in roots_of_running_backward())
    if not any(node and node.name() == "MulBackward0" and node.next_functions[1][0] is None for node in nodes):
        return False
    scalers = (one for one in gc.get_objects() if issubclass(type(one), torch.amp.GradScaler))
    return any(getattr(scaler, "_scale", None) is not None for scaler in scalers)


def loss_scale(scaler: torch.amp.GradScaler) -> Tensor | None:
    """The current scale, on its device: `get_scale` would wait for it."""
    return scaler._get_scale_async()


def is_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"] is not torch.amp.grad_scaler.OptState.READY


# Torch function modes, and custom Functions

function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack  # Outermost first.
under_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
shares_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
set_grad_mode: Callable[[bool], None] = torch._C._set_grad_enabled  # A tenth of the cost of `with enable_grad()`.
# Not None below a compiled caller, also where `is_compiling()` is false: the next Python frame would be compiled.
frame_compiler: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def call_backward_directly(function: type[torch.autograd.Function]) -> None:
    """Spare each of its nodes the search for `backward` or `vjp`."""
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
