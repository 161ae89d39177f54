"""`GradSurgery`: the door for a Lightning Trainer. Lifecycle only."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pytorch_lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from gradsurgery._attach.context import ANY_LENGTH
from gradsurgery._attach.patches import Patches, StandIn
from gradsurgery._attach.surgery import Surgery
from gradsurgery._errors import RuleError
from gradsurgery._lightning import internals
from gradsurgery._lightning.editors import Fixed, Replayed, Watched
from gradsurgery._lightning.fit import Fit
from gradsurgery._lightning.memory import Handover, Memory
from gradsurgery._lightning.setting import is_a, ranks_of, setting_of
from gradsurgery._plan.index import ModelIndex
from gradsurgery._spec.history import Revision, read_history
from gradsurgery._spec.load import Recorded, RuleFile, allowed_packages, load, source_of

_STATE_KEY = "GradSurgery"


if TYPE_CHECKING:
    _AnyCallback = Callback
else:

    class _AnyCallback(Callback, pytorch_lightning.Callback):
        """A Trainer accepts only callbacks of the package that it came from."""


class GradSurgery(_AnyCallback):
    """Applies gradient rules to a model during `fit`, and logs gradient norms to the Trainer's loggers.

    Args:
        rules: The path of a rule file, or a dict or `DictConfig` in the form of one. Without it, only norms are logged.
        watch: Apply edits of the rule file while the run goes on.
        allow_imports: The packages from which `with` and `through` may import.
    """

    def __init__(
        self,
        rules: str | os.PathLike | dict[str, Any] | None = None,  # type: ignore[type-arg]
        *,
        watch: bool = False,
        allow_imports: Sequence[str] = (),
    ) -> None:
        self._source = source_of(rules)
        if watch and not isinstance(self._source, RuleFile):
            raise RuleError("`watch=True` needs a file to watch. Pass the path of a rule file.")
        self._watch, self._allowed = watch, allowed_packages(allow_imports)
        self._history: list[Revision] | None = None
        self._fit: Fit | None = None
        self._evaluation: Surgery | None = None
        self._last_fit: Memory | None = None
        self._loaded: Memory | None = None  # From the checkpoint that this run of the Trainer was given.
        self._handover = Handover()
        self._patches = Patches()

    @classmethod
    def replay(cls, history_path: "str | os.PathLike[str]", *, allow_imports: Sequence[str] = ()) -> "GradSurgery":
        """A callback that repeats the rules and edits of an earlier run, at the same steps."""
        callback = cls(allow_imports=allow_imports)
        callback._history = read_history(history_path)
        for revision in callback._history:
            load(revision.source, callback._allowed).document.raise_problems()
        return callback

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None, "_evaluation": None, "_patches": Patches()}

    # Start and end

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(one, GradSurgery) for one in callbacks) > 1:
            raise RuleError("this Trainer has more than one GradSurgery. Keep one, with all rules in its file.")
        self._finish(trainer)
        if stage != "fit":
            # Outside a fit, Lightning shows a checkpoint to the model but not to callbacks.
            self._patches.set(pl_module, "on_load_checkpoint", _CheckpointReader(pl_module.on_load_checkpoint, self))
        elif any(is_a(one, "LearningRateFinder", "BatchSizeFinder") for one in callbacks):
            trainer.callbacks = [_Starter(self), *callbacks]  # type: ignore[attr-defined]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is None:
            self._fit = Fit(trainer, self._editor(trainer, watch=self._watch))
            self._fit.attach()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_fit_start(trainer, pl_module)
        if self._fit is not None:
            self._fit.begin(self._loaded or self._last_fit)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.surgery.judge_active_rules()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.surgery.judge_at_end(alone=False)
            self._fit.flush()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(trainer)

    def _finish(self, trainer: Trainer) -> None:
        fit, evaluation, self._fit, self._evaluation, self._loaded = self._fit, self._evaluation, None, None, None
        self._patches.undo()
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(one, _Starter) for one in callbacks):
            trainer.callbacks = [one for one in callbacks if not isinstance(one, _Starter)]  # type: ignore[attr-defined]
        if evaluation is not None:
            evaluation.remove()
        if fit is not None:
            fit.close()
            if fit.has_begun:
                self._last_fit = fit.memory
                if trainer.local_rank == 0:
                    self._handover.leave(fit.memory)

    def _editor(self, trainer: Trainer, *, watch: bool) -> Fixed:
        ranks = ranks_of(trainer)
        if self._history is not None:
            return Replayed(self._history, self._allowed, ranks)
        if watch and isinstance(self._source, RuleFile):
            return Watched(self._source, self._allowed, ranks)
        return Fixed(self._source, self._allowed, ranks)

    # Steps

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.begin_batch(batch)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._fit is not None:
            self._fit.surgery.before_backward(loss)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._fit is not None:
            self._fit.on_gradients(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is not None:
            self._fit.end_batch()

    # Evaluation outside a fit

    def _evaluate(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None or self._evaluation is not None:
            return
        last_fit = self._handover.collect() or self._last_fit
        memory = self._loaded or last_fit or Memory(total_steps=ANY_LENGTH)
        if last_fit is not None and isinstance(self._source, RuleFile):
            # The rules that the model was trained with, whatever has become of the file since.
            spec = load(Recorded(self._source.name, last_fit.config_at(memory.step)), self._allowed)
        else:
            spec = self._editor(trainer, watch=False).first(memory.step)
        setting = setting_of(trainer, trains=False, total_steps=memory.total_steps)
        surgery = self._evaluation = Surgery(ModelIndex(pl_module), setting)
        surgery.adopt(surgery.prepare(spec))
        surgery.move_to(memory.step)

    on_validation_start = on_test_start = on_predict_start = _evaluate

    # Checkpoints

    @property
    def state_key(self) -> str:
        return f"{_STATE_KEY}{id(self)}" if internals.is_checking_for_duplicates() else _STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        if self._fit is not None and self._fit.has_begun:
            return self._fit.remembered().as_state()
        return (self._loaded or self._last_fit or Memory()).as_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = Memory.from_state(state_dict)
        if self._fit is not None and self._fit.has_begun:  # A tuner is undoing its trial steps.
            self._fit.restore_states(self._loaded)


class _Starter(_AnyCallback):
    """A tuner runs its trial before other callbacks start, and without them. The trial needs the rules too."""

    def __init__(self, callback: GradSurgery) -> None:
        self._callback = callback

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._callback.on_fit_start(trainer, pl_module)


class _CheckpointReader(StandIn):
    def __init__(self, hook: Any, callback: GradSurgery) -> None:
        super().__init__(hook)
        self._callback = callback

    def __call__(self, checkpoint: dict[str, Any]) -> Any:
        state, steps = checkpoint.get("callbacks", {}).get(_STATE_KEY), internals.logged_step_in(checkpoint)
        if state or steps:
            self._callback.load_state_dict(state or Memory((steps or 1) - 1).as_state())
        return self.__wrapped__(checkpoint)
