"""Drives the engine's clock from a Trainer's hooks."""

import dataclasses
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from gradsurgery._attach.context import ANY_LENGTH, HostInfo
from gradsurgery._attach.engine import Engine
from gradsurgery._lightning import internals
from gradsurgery._lightning.host import setting_of
from gradsurgery._plan.index import ModelIndex
from gradsurgery._session.rule_states import restore_states
from gradsurgery._session.run_state import RunState
from gradsurgery._spec.load import Spec
from gradsurgery._torch.scalers import is_unscaled


class Steps:
    def __init__(self, trainer: Trainer, setting: HostInfo) -> None:
        self._trainer = trainer
        self.surgery = Engine(ModelIndex(trainer.lightning_module), setting)
        self._is_in_step = False

    def begin_batch(self, batch: Any) -> None:
        if not self._is_in_step:
            step = self._turn_to_next_step()
            if self.surgery.context.setting.hides_gradients is None:
                self.surgery.stepper.watch(self._trainer.optimizers)
            self.surgery.begin_step(step)
            self._is_in_step = True
        self.surgery.begin_batch(batch)

    def on_gradients(self, optimizer: Optimizer) -> None:
        context, hooks = self.surgery.context, self.surgery.stepper.hooks_of(optimizer)
        if hooks is not None:
            # Lightning leaves the unscaling to a fused optimizer.
            scaler = context.setting.scaler
            hooks.announce(None if scaler is None or is_unscaled(scaler, hooks.optimizer) else context.loss_scale())

    def end_batch(self) -> None:
        if not self._is_in_step:  # A batch of None has no start, and still moves Lightning's axis.
            self.begin_batch(None)
        self.surgery.end_batch()
        if not internals.is_inside_window(self._trainer):
            self._is_in_step = False
            self._end_step()

    def end_epoch(self) -> None:
        """A model can cut an epoch short, and then the batch that has begun never ends."""
        self._is_in_step = False
        self.surgery.end_batch()

    def _turn_to_next_step(self) -> int:
        raise NotImplementedError

    def _end_step(self) -> None:
        pass


class Trial(Steps):
    """A tuner's trial steps, under the rules of the step that the real run takes next. Nothing is logged or kept."""

    def __init__(self, trainer: Trainer, spec: Spec, memory: RunState) -> None:
        setting = setting_of(trainer, trains=True, total_steps=memory.total_steps or ANY_LENGTH)
        super().__init__(trainer, dataclasses.replace(setting, can_log=False))
        self._step = memory.steps_done
        self.surgery.adopt(self.surgery.prepare(spec))
        restore_states(self.surgery, memory)

    def _turn_to_next_step(self) -> int:
        return self._step
