"""Finds the two moments of an optimizer's step: when its gradients are final, and when it has moved."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradsurgery._errors import RuleError
from gradsurgery._torch.compiler import never_compiled
from gradsurgery._torch.optimizers import is_inner_step, runs_step_hooks


class Listener(Protocol):
    """Who is told of these moments."""

    def on_gradients(self, optimizer: Optimizer, loss_scale: Tensor | None) -> None:
        """Backward is done. `loss_scale` is what the gradients are still multiplied by."""

    def before_update(self, optimizer: Optimizer) -> None:
        """Once in a step, after any clipping."""

    def after_update(self, optimizer: Optimizer) -> None: ...


def innermost(optimizer: Any) -> Optimizer:
    """Lightning's and Fabric's wrappers do not run step hooks, but the optimizer inside does."""
    while not runs_step_hooks(optimizer):
        inner = getattr(optimizer, "optimizer", None)
        if inner is None:
            raise RuleError(f"a {type(optimizer).__name__} runs no step hooks. Pass a `torch.optim.Optimizer`.")
        optimizer = inner
    return optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Read at each step, since groups can be added in mid-run."""
    return list({id(weight): weight for group in optimizer.param_groups for weight in group["params"]}.values())


class OptimizerHooks:
    """The hooks on one optimizer."""

    def __init__(self, optimizer: Optimizer, listener: Listener) -> None:
        self.optimizer, self._listener = optimizer, listener
        self.announced = False  # The listener has had these gradients.
        self._updating = False
        self._handles: list[RemovableHandle] = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]

    def announce(self, loss_scale: Tensor | None) -> None:
        """For a host that sees the gradients before `step` does, as Lightning's does before it clips."""
        self.announced = True
        self._listener.on_gradients(self.optimizer, loss_scale)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_inner_step(optimizer):
            return None
        self._updating = False
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._followed(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._followed(args[1]), *args[2:]), kwargs
        self._gradients_are_final()
        return None

    def _followed(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            self.announced = False
            loss = closure()
            self._gradients_are_final()
            return loss

        return run

    def _gradients_are_final(self) -> None:
        if not self.announced:
            # A loss scaler leaves the unscaling to a fused optimizer, and hands it the scale this way.
            self.announce(getattr(self.optimizer, "grad_scale", None))
        if not self._updating:
            self._updating = True
            self._listener.before_update(self.optimizer)

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_inner_step(optimizer):
            self.announced = False
            self._listener.after_update(optimizer)
