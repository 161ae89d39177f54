"""What the engine needs to know about a Trainer."""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer

from gradsurgery._attach.checks.strategies import hider_of_gradients, needs_every_gradient
from gradsurgery._attach.context import HostInfo
from gradsurgery._measure.ranks import Ranks


def is_a(thing: object, *names: str) -> bool:
    """By name, since `lightning.pytorch` and `pytorch_lightning` each have a class of their own."""
    return any(base.__name__ in names for base in type(thing).__mro__)


def callbacks_of(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def has_loggers(trainer: Trainer) -> bool:
    return any(not is_a(logger, "DummyLogger") for logger in trainer.loggers)


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks.of() if trainer.world_size > 1 else Ranks()


def wrapped_model(trainer: Trainer) -> torch.nn.Module:
    return trainer.lightning_module if trainer.strategy.model is None else trainer.strategy.model


def saves_on_exception(trainer: Trainer) -> bool:
    callbacks = callbacks_of(trainer)
    return any(is_a(one, "OnExceptionCheckpoint") or getattr(one, "save_on_exception", False) for one in callbacks)


def setting_of(trainer: Trainer, *, trains: bool, total_steps: int | None) -> HostInfo:
    model = wrapped_model(trainer)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return HostInfo(
        trains=trains,
        total_steps=total_steps,
        unknown_length="Set the Trainer's `max_steps`, or give a count of steps.",
        every_n_steps=trainer.log_every_n_steps,  # type: ignore[attr-defined]
        can_log=has_loggers(trainer),
        clips=bool(trainer.gradient_clip_val),
        scaler=scaler if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled() else None,
        ranks=ranks_of(trainer),
        needs_every_gradient=needs_every_gradient(model),
        hides_gradients=hider_of_gradients(model, trainer.strategy),
    )


def is_endless(trainer: Trainer) -> bool:
    """Known before the data is loaded."""
    return trainer.max_steps < 0 and (trainer.max_epochs is None or trainer.max_epochs < 0)


def length_of(trainer: Trainer) -> int | None:
    """In steps, once the data is loaded.

    `estimated_stepping_batches` is wrong for several optimizers, and for an accumulation that changes.
    """
    limits = [_steps_in_max_steps(trainer), _steps_in_epochs(trainer)]
    return min((limit for limit in limits if limit is not None), default=None)


def assumed_pace(trainer: Trainer) -> int | None:
    """How fast `global_step` must move for `length_of` to be right, where only the model decides that."""
    rests_on_max_steps = trainer.max_steps > 0 and length_of(trainer) == _steps_in_max_steps(trainer)
    is_manual = not trainer.lightning_module.automatic_optimization
    return len(trainer.optimizers) if is_manual and rests_on_max_steps else None


def _steps_in_max_steps(trainer: Trainer) -> int | None:
    """`max_steps` counts each optimizer."""
    return math.ceil(trainer.max_steps / max(len(trainer.optimizers), 1)) if trainer.max_steps > 0 else None


def _steps_in_epochs(trainer: Trainer) -> int | None:
    epochs, batches = trainer.max_epochs, trainer.num_training_batches
    if epochs is None or epochs <= 0 or not math.isfinite(batches):
        return None
    scheduler = None
    for callback in callbacks_of(trainer):
        if is_a(callback, "StochasticWeightAveraging"):
            epochs = callback.swa_end + 1  # It may add an epoch that only updates batch norms.
        elif is_a(callback, "GradientAccumulationScheduler"):
            scheduler = callback
    if scheduler is None:
        return epochs * math.ceil(batches / trainer.accumulate_grad_batches)
    return sum(math.ceil(batches / scheduler.get_accumulate_grad_batches(epoch)) for epoch in range(epochs))
