"""The layer behind `activation_grad_norm/*`. It only looks, so a logged run equals an unlogged one."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradsurgery._attach.context import Context
from gradsurgery._attach.probes import Probe
from gradsurgery._attach.taps import Call
from gradsurgery._autograd import containers, traced_aliases
from gradsurgery._autograd.arguments import Args, Kwargs
from gradsurgery._autograd.cut import cut
from gradsurgery._autograd.saved.geometry import Geometry
from gradsurgery._torch import internals


class Observe:
    """Lies inside the output rules, so the gradient has passed them when it arrives."""

    def __init__(self, context: Context, probe: Probe, name: str, *, is_cut_next: bool) -> None:
        self._context, self._probe, self._is_cut_next = context, probe, is_cut_next
        self._label = f"log: the output of {name!r} under torch.compile"

    def __call__(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        output = call(args, kwargs)
        if not torch.is_grad_enabled() or not (is_compiling() or self._context.measuring):
            return output
        seen: list[tuple[Tensor, Tensor]] = []
        changes = []
        for path, tensor in containers.tensors_in(output):
            new = next((new for old, new in seen if old is tensor), None)
            if new is None and tensor.requires_grad:
                new = self._observed(tensor)
                seen.append((tensor, new))
            if new is not None and new is not tensor:
                changes.append((path, new))
        return containers.replaced(output, changes) if changes else output

    def _observed(self, tensor: Tensor) -> Tensor:
        if is_compiling():
            new = cut(tensor, None, self._probe)
            traced_aliases.link(tensor, new, self._label)
            return new
        # A view sees only what comes through this output, where the tensor has other users too.
        tensor = tensor.view_as(tensor) if tensor.is_leaf or self._is_cut_next else tensor
        base = internals.base_of(tensor)
        if base is tensor or base.grad_fn is None or base.dtype is not tensor.dtype:
            _on_gradient(tensor, self._probe)
            return tensor
        # An in-place op on a view drops the view's own node, and then the gradient reaches only the base's.
        watcher, version = internals.version_watcher(tensor), internals.version(tensor)
        whole, part = Geometry.of(base), Geometry.of(tensor)
        measured_in: list[int] = []

        def at_view(grad: Tensor) -> None:
            if (
                self._is_cut_next or internals.version(watcher) == version
            ):  # A cut keeps the node that it was made from.
                measured_in.append(internals.backward_id())
                self._probe(grad)

        def at_base(grad: Tensor) -> None:
            if internals.version(watcher) != version and internals.backward_id() not in measured_in:
                laid_out = grad.new_empty_strided(whole.shape, whole.strides).copy_(grad.detach())
                self._probe(part._replace(offset=part.offset - whole.offset).on(laid_out))

        _on_gradient(tensor, at_view)
        _on_gradient(base, at_base)
        return tensor


def _on_gradient(tensor: Tensor, look: Any) -> None:
    output = tensor.output_nr

    def hook(grads: tuple[Tensor | None, ...]) -> None:
        if grads[output] is not None:
            look(grads[output])

    assert tensor.grad_fn is not None
    tensor.grad_fn.register_prehook(hook)
