"""Answers a session's questions about a Trainer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer

from gradsurgery._attach.checks.strategies import facts_of_wrappers
from gradsurgery._attach.context import HostInfo
from gradsurgery._dashboard.board import Board
from gradsurgery._dashboard.dashboard import Dashboard
from gradsurgery._lightning.internals import tag_prefix
from gradsurgery._measure.ranks import Ranks
from gradsurgery._session.host import Outlets

_STOCK_TENSORBOARD = ("lightning.fabric.loggers.tensorboard", "lightning_fabric.loggers.tensorboard")


class TrainerHost:
    """A Trainer as a `Host`. A `quiet` one logs, prints and writes nothing."""

    def __init__(self, trainer: Trainer, total_steps: int | None, *, quiet: bool = False) -> None:
        self._trainer, self._quiet = trainer, quiet
        self.model: torch.nn.Module = trainer.lightning_module
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.info = HostInfo(
            total_steps=total_steps,
            unknown_length="Set the Trainer's `max_steps`, or give a count of steps.",
            every_n_steps=trainer.log_every_n_steps,  # type: ignore[attr-defined]
            can_log=not quiet and any(not is_a(logger, "DummyLogger") for logger in trainer.loggers),
            clips=bool(trainer.gradient_clip_val),
            saves_on_exception=not quiet and any(map(_saves_on_exception, callbacks_of(trainer))),
            scaler=scaler if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled() else None,
            ranks=ranks_of(trainer),
            **facts_of_wrappers(
                self.model if trainer.strategy.model is None else trainer.strategy.model, trainer.strategy
            ),
        )

    def optimizers(self) -> Sequence[Any]:
        return self._trainer.optimizers

    def outlets(self, *, is_live: bool) -> Outlets:
        if self._quiet:
            return Outlets()
        trainer, can_log = self._trainer, self.info.can_log
        folder = trainer.log_dir  # A collective, so every rank asks.
        if is_live and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            folder = folder or trainer.default_root_dir
        elif not can_log:
            folder = None
        return Outlets(True, folder, dashboard_for(trainer.loggers) if can_log and self.info.ranks.rank == 0 else None)


def dashboard_for(loggers: Sequence[Any]) -> Dashboard:
    boards = [board_of(logger) for logger in loggers]
    return Dashboard(list(map(_scalar_writer, loggers, boards)), list(filter(None, boards)))


def board_of(logger: Any) -> Board | None:
    if not is_a(logger, "TensorBoardLogger"):
        return None
    from torch.utils.tensorboard import SummaryWriter  # Imports TensorFlow, where that is installed.

    # A subclass may bring a writer of another kind, such as tensorboardX's, which takes other protocol buffers.
    is_torch_writer = isinstance(logger.experiment, SummaryWriter)
    return Board(lambda: logger.experiment, tag_prefix(logger)) if is_torch_writer else None


def _scalar_writer(logger: Any, board: Board | None) -> Callable[[dict[str, float], int], None]:
    """A board is quicker than `log_metrics`. But an override of that may filter or rename, so it must run."""
    if board is not None and "log_metrics" not in vars(logger):
        owner = next(base for base in type(logger).__mro__ if "log_metrics" in vars(base))
        if owner.__module__ in _STOCK_TENSORBOARD:
            return board.scalars
    return lambda scalars, step: logger.log_metrics(scalars, step=step)


def is_a(instance: object, *names: str) -> bool:
    """`isinstance` by name, since `lightning.pytorch` and `pytorch_lightning` each have a class of their own."""
    return any(base.__name__ in names for base in type(instance).__mro__)


def callbacks_of(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks.of() if trainer.world_size > 1 else Ranks()


def _saves_on_exception(callback: object) -> bool:
    return is_a(callback, "OnExceptionCheckpoint") or getattr(callback, "save_on_exception", False)
