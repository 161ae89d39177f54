"""What the engine needs to know about a Trainer."""

import math

import torch
from lightning.pytorch import Trainer

from gradsurgery._attach.context import Setting
from gradsurgery._attach.fitness import hider_of_gradients, needs_every_gradient
from gradsurgery._measure.ranks import Ranks


def is_a(thing: object, *names: str) -> bool:
    """By name, since `lightning.pytorch` and `pytorch_lightning` each have a class of their own."""
    return any(base.__name__ in names for base in type(thing).__mro__)


def has_loggers(trainer: Trainer) -> bool:
    return any(not is_a(logger, "DummyLogger") for logger in trainer.loggers)


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks.of() if trainer.world_size > 1 else Ranks()


def setting_of(trainer: Trainer, *, trains: bool, total_steps: int | None) -> Setting:
    model = trainer.strategy.model or trainer.lightning_module
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return Setting(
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


def length_of(trainer: Trainer) -> int | None:
    """In steps, once the data is loaded. `estimated_stepping_batches` misses the two cases handled here."""
    limits = []
    if trainer.max_steps > 0:
        limits.append(math.ceil(trainer.max_steps / max(len(trainer.optimizers), 1)))  # It counts each optimizer.
    epochs, batches = trainer.max_epochs, trainer.num_training_batches
    if epochs is not None and epochs > 0 and math.isfinite(batches):
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        scheduler = next((one for one in callbacks if is_a(one, "GradientAccumulationScheduler")), None)
        if scheduler is None:
            limits.append(epochs * math.ceil(batches / trainer.accumulate_grad_batches))
        else:
            limits.append(sum(math.ceil(batches / scheduler.get_accumulate_grad_batches(at)) for at in range(epochs)))
    return min(limits, default=None)
