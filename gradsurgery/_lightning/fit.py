"""One fit: drives the engine's clock from the Trainer's, and records each revision of the rules."""

import dataclasses
import os
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from gradsurgery._attach.context import ANY_LENGTH
from gradsurgery._attach.surgery import Prepared, Surgery
from gradsurgery._errors import Misfit, RuleError
from gradsurgery._lightning import internals
from gradsurgery._lightning.dashboard import Dashboard
from gradsurgery._lightning.editors import Fixed, Replayed, Watched
from gradsurgery._lightning.memory import Memory, on_device, storable
from gradsurgery._lightning.setting import has_loggers, length_of, setting_of
from gradsurgery._plan.describe import describe
from gradsurgery._plan.index import ModelIndex
from gradsurgery._spec.history import write_history
from gradsurgery._spec.record import difference, plain, recorded
from gradsurgery._torch.internals import is_unscaled


class Fit:
    def __init__(self, trainer: Trainer, editor: Fixed) -> None:
        self._trainer, self._editor = trainer, editor
        setting = setting_of(trainer, trains=True, total_steps=ANY_LENGTH)
        self.surgery = Surgery(ModelIndex(trainer.lightning_module), setting)
        self.memory = Memory()
        self.has_begun = False
        self._is_first_rank = setting.ranks.rank == 0
        self._dashboard: Dashboard | None = None
        self._history_path: str | None = None
        self._is_in_step = False

    def attach(self) -> None:
        """The rules of step 0, for the sanity check and for tuners. The step and the length are not known yet."""
        self._spec = self._editor.first(0)
        self.surgery.adopt(self.surgery.prepare(self._spec))
        self._begin_step(0)
        self.surgery.end_batch()

    def begin(self, earlier: Memory | None) -> None:
        """Training starts. `earlier` is from a checkpoint, or from the last fit of this callback."""
        trainer, surgery = self._trainer, self.surgery
        step = internals.logged_step(trainer)
        surgery.context.setting = dataclasses.replace(surgery.context.setting, total_steps=length_of(trainer))
        self._editor.check_all(surgery)
        prepared = surgery.prepare(self._editor.first(step) if isinstance(self._editor, Replayed) else self._spec)
        surgery.adopt(prepared)
        self.memory = Memory(max(step - 1, 0), surgery.context.setting.total_steps)
        self._restore(earlier if step > 0 or (earlier and earlier.is_from_checkpoint) else None, prepared)
        folder = trainer.log_dir  # A collective, so every rank asks.
        if self._is_first_rank:
            self._dashboard = Dashboard(trainer.loggers) if has_loggers(trainer) else None
            if folder is not None and (has_loggers(trainer) or isinstance(self._editor, Watched)):
                self._history_path = os.path.join(folder, "gradsurgery", "history.yaml")
        self.has_begun = True
        self._record(step, prepared, is_edit=False)
        surgery.move_to(self.memory.step)

    def begin_batch(self, batch: Any) -> None:
        if not self._is_in_step:
            step = internals.logged_step(self._trainer)
            prepared = self._editor.edit(step, self.surgery)
            if prepared is not None and difference(self.memory.revisions[-1]["config"], recorded(prepared.plan.spec)):
                self.surgery.adopt(prepared)
                self._record(step, prepared, is_edit=True)
            self._begin_step(step)
            self.memory.step, self._is_in_step = step, True
        self.surgery.begin_batch(batch)

    def on_gradients(self, optimizer: Optimizer) -> None:
        context = self.surgery.context
        hooks = self.surgery.stepper.hooks_of(optimizer) if context.setting.hides_gradients is None else None
        if hooks is not None:
            # Lightning leaves the unscaling to a fused optimizer.
            scaler = context.setting.scaler
            hooks.announce(None if scaler is None or is_unscaled(scaler, hooks.optimizer) else context.loss_scale())

    def end_batch(self) -> None:
        if internals.is_inside_window(self._trainer):
            self.surgery.end_batch()
            return
        self._is_in_step = False
        reading = self.surgery.end_step()
        if reading is not None and self._dashboard is not None:
            self._dashboard.on_reading(reading)

    def close(self) -> None:
        try:
            self.surgery.remove()
        finally:
            self._editor.close()
        self.memory.states = {live.planned.name: [live.states] for live in self.surgery.rules if live.states}
        self.flush()

    def flush(self) -> None:
        """The last writes, while the loggers are still open."""
        dashboard, self._dashboard = self._dashboard, None
        if dashboard is not None:
            dashboard.close()

    def remembered(self) -> Memory:
        """With the rules' states. Those of activations differ between ranks, so all ranks must ask together."""
        states = {}
        for live in self.surgery.rules:
            if live.rule.keeps_state:
                try:
                    own = storable(live.states)
                except Misfit as misfit:
                    raise RuleError(f"{live.planned.label}: {misfit}") from None
                states[live.planned.name] = live.context.setting.ranks.gathered(own) if live.sites else [own]
        return dataclasses.replace(self.memory, revisions=list(self.memory.revisions), states=states)

    def restore_states(self, earlier: Memory) -> None:
        """Of the rules that have not changed since."""
        before = earlier.revisions[-1]["config"]["rules"] if earlier.revisions else {}
        for live in self.surgery.rules:
            name = live.planned.name
            ranks = earlier.states.get(name) if before.get(name) == plain(live.rule) else None
            live.states = (
                on_device(ranks[live.context.setting.ranks.rank % len(ranks)], self.surgery.device) if ranks else {}
            )

    def _begin_step(self, step: int) -> None:
        if self.surgery.context.setting.hides_gradients is None:
            self.surgery.stepper.watch(self._trainer.optimizers)
        self.surgery.begin_step(step)

    def _restore(self, earlier: Memory | None, prepared: Prepared) -> None:
        self.restore_states(earlier or Memory())
        if earlier is None or not earlier.revisions:
            return
        self.memory.revisions = list(earlier.revisions)
        changes = difference(earlier.revisions[-1]["config"], recorded(prepared.plan.spec))
        if changes and earlier.is_from_checkpoint and not isinstance(self._editor, Replayed):
            message = f"the given rules differ from the checkpoint's, and the given ones hold: {changes}."
            self.surgery.context.warn("resume", f"{prepared.plan.spec.document.name}: {message}")

    def _record(self, step: int, prepared: Prepared, *, is_edit: bool) -> None:
        revisions, config = self.memory.revisions, recorded(prepared.plan.spec)
        changes = difference(revisions[-1]["config"], config) if revisions else None
        if changes != "":
            revisions.append({"step": step, "config": config})
        if not self._is_first_rank:
            return
        heading = f"gradsurgery: edit at step {step}: {changes}\n" if is_edit else ""
        print(heading + describe(prepared.plan), flush=True)
        if self._dashboard is not None:
            self._dashboard.on_rules(step, prepared.plan, config, is_edit=bool(changes))
        if self._history_path is not None:
            try:
                write_history(self._history_path, revisions)
            except OSError as error:
                message = f"the history cannot be written ({error}). The run goes on, and its checkpoints hold it too."
                self.surgery.context.warn("history", f"{self._history_path}: {message}")
