"""One fit: its rules from step to step, and what a checkpoint keeps of them."""

import dataclasses

from lightning.pytorch import Trainer

from gradsurgery._attach.context import ANY_LENGTH
from gradsurgery._attach.engine import Prepared
from gradsurgery._lightning import internals
from gradsurgery._lightning.host import assumed_pace, is_endless, length_of, saves_on_exception, setting_of
from gradsurgery._lightning.steps import Steps
from gradsurgery._plan.plan import Plan
from gradsurgery._session.revisions import RevisionLog
from gradsurgery._session.rule_states import States, gathered_states, own_states, restore_states
from gradsurgery._session.run_state import RunState
from gradsurgery._session.sources import Fixed

# How far a resume can move Lightning's count from the steps that were done. Any more, and the user has moved it.
_MOST_DRIFT = 2


class Fit(Steps):
    def __init__(self, trainer: Trainer, editor: Fixed) -> None:
        super().__init__(
            trainer, setting_of(trainer, trains=True, total_steps=None if is_endless(trainer) else ANY_LENGTH)
        )
        self._editor = editor
        self._journal: RevisionLog | None = None
        self._steps_done = 0
        self._resumes = False
        self._pace: int | None = None
        self._length: int | None = None
        self._copies_states = saves_on_exception(trainer)
        self._before_step: RunState | None = None
        self._at_end: RunState | None = None

    @property
    def has_begun(self) -> bool:
        return self._journal is not None

    @property
    def plan(self) -> Plan:
        assert self.surgery.plan is not None
        return self.surgery.plan

    # Start and end

    def attach(self, earlier: RunState | None) -> None:
        """For the sanity check. The length of the run is not known yet, nor the step of a checkpoint."""
        step = 0 if earlier is None else earlier.last_step
        if earlier is not None:
            self._set_length(earlier.total_steps or self.surgery.context.setting.total_steps)
        self.surgery.adopt(self.surgery.prepare(self._editor.first(step)))
        self.surgery.move_to(step)

    def begin(self, earlier: RunState | None, *, resumes: bool) -> None:
        """Training starts. `earlier` is from a checkpoint, or from the last fit of this Trainer."""
        trainer, surgery, editor = self._trainer, self.surgery, self._editor
        step = internals.logged_step(trainer)
        if resumes and earlier is not None and abs(earlier.steps_done - step) <= _MOST_DRIFT:
            step, self._resumes = earlier.steps_done, True
        self._steps_done, self._pace = step, assumed_pace(trainer)
        self._length = length_of(trainer)
        self._set_length(editor.length_at(step) or self._length)
        surgery.adopt(surgery.prepare(editor.at_start(step, self.plan.spec, surgery)))
        earlier = earlier or RunState()
        restore_states(surgery, earlier)
        journal = RevisionLog(trainer, surgery.context, editor, earlier.revisions)
        if resumes and editor.reports_differences and (changes := journal.changes_in(self.plan)):
            message = f"the given rules differ from the checkpoint's, and the given ones hold: {changes}."
            surgery.context.warn("resume", f"{self.plan.spec.document.name}: {message}")
        self._journal = journal
        if earlier.total_steps != surgery.context.setting.total_steps:
            journal.change_length(step, earlier.total_steps)
        journal.record(step, self.plan, below=self._length_in_words(earlier.total_steps))
        surgery.move_to(max(step - 1, 0))  # A resumed run may begin with the validation of its last step.

    def end(self) -> None:
        """Training has ended on all ranks."""
        self._at_end = self.remembered()
        self.surgery.judge_at_end(alone=False)
        if self._journal is not None:
            self._journal.close()

    def close(self) -> RunState | None:
        """May run on one rank alone, after an exception."""
        memory = self._at_end or (self._remembered_alone() if self.has_begun else None)
        self._before_step = None
        try:
            self.surgery.remove()
        finally:
            self._editor.close()
            if self._journal is not None:
                self._journal.close()
        return memory

    def reattach(self) -> None:
        """After a tuner's trial in mid-run."""
        self.surgery.adopt(self.surgery.prepare(self.plan.spec))
        self.surgery.move_to(self.surgery.context.step)
        self._is_in_step = False

    def _set_length(self, total_steps: int | None) -> None:
        context = self.surgery.context
        context.setting = dataclasses.replace(context.setting, total_steps=total_steps)

    def _length_in_words(self, before: int | None = None) -> str:
        total = self.surgery.context.setting.total_steps
        if not any(planned.rule.percentages for planned in self.plan.rules):
            return ""
        return f"  100% is {total} steps" + ("" if before in (None, total) else f", and was {before} so far")

    # Steps

    def _turn_to_next_step(self) -> int:
        if self._resumes:
            # Lightning counts a batch that failed and then its repeat, which would shift every schedule by one.
            internals.set_logged_step(self._trainer, self._steps_done)
            self._resumes = False
        step = self._steps_done = internals.logged_step(self._trainer)
        self._before_step = None  # One copy at a time.
        self._before_step = self._memory(own_states(self.surgery, copy=self._copies_states))
        self._follow_length(step)
        prepared = self._editor.edit(step, self.surgery)
        if prepared is not None:
            self._take(step, prepared)
        return step

    def _follow_length(self, step: int) -> None:
        """In the replay of a run that was resumed with other limits."""
        before, length = self.surgery.context.setting.total_steps, self._editor.length_at(step) or self._length
        if length != before:
            assert self._journal is not None
            self._journal.change_length(step, before)
            self._set_length(length)
            self.surgery.adopt(self.surgery.prepare(self.plan.spec))
            self._journal.record(step, self.plan, below=self._length_in_words(before))

    def _take(self, step: int, prepared: Prepared) -> None:
        assert self._journal is not None
        changes, before = self._journal.changes_in(prepared.plan), self.plan.spec.rules
        if not changes:
            return
        self.surgery.adopt(prepared)
        heading = f"gradsurgery: edit at step {step}: {changes}"
        self._journal.record(step, prepared.plan, above=heading, below=self._length_in_words())
        for live in self.surgery.rules:
            if live.window[1] <= step and before.get(live.planned.name) is None:
                message = "it will never act, because its 'until_step' has passed. Steps count from the run's start."
                self.surgery.context.warn((live.planned.label, "idle"), f"{live.planned.label}: {message}")

    def _end_step(self) -> None:
        self._steps_done, self._before_step = self._steps_done + 1, None
        reading = self.surgery.end_step()
        if reading is not None and self._journal is not None and self._journal.dashboard is not None:
            self._journal.dashboard.on_reading(reading)
        if self._pace is not None and self._trainer.global_step != self._pace * self._steps_done:
            self._warn_of_pace()

    def _warn_of_pace(self) -> None:
        planned = next((one for one in self.plan.rules if one.rule.percentages), None)
        if planned is not None:
            self._pace = None
            self.surgery.context.warn(
                "pace",
                f"{planned.label}: its percentage is of {self.surgery.context.setting.total_steps} steps, which is "
                "what `max_steps` comes to if each optimizer steps once in every batch. This model steps them "
                "otherwise. Limit the run by `max_epochs` alone, or give a count of steps.",
            )

    # Checkpoints

    def remembered(self) -> RunState:
        """All ranks must ask together, unless the run has failed."""
        if self._trainer.interrupted:
            return self._remembered_alone()
        return self._memory(gathered_states(self.surgery))

    def _remembered_alone(self) -> RunState:
        """A resumed run repeats the step that failed, so neither its edit nor its gradients may show."""
        if self._before_step is not None and not self._is_step_done():
            return dataclasses.replace(self._before_step, is_from_failure=True)
        return dataclasses.replace(self._memory(own_states(self.surgery)), is_from_failure=True)

    def _memory(self, states: States) -> RunState:
        assert self._journal is not None
        total_steps = self.surgery.context.setting.total_steps
        return RunState(self._steps_done + self._is_step_done(), total_steps, self._journal.revisions, states)

    def _is_step_done(self) -> bool:
        """A callback that comes before this one sees the end of a step first."""
        trainer = self._trainer
        return self._is_in_step and internals.is_batch_done(trainer) and not internals.is_inside_window(trainer)
