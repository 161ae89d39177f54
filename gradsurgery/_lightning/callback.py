"""`GradSurgery`: the door for a Lightning Trainer. Lifecycle only."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pytorch_lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from gradsurgery._attach.checks.strategies import has_static_graph
from gradsurgery._attach.engine import Engine
from gradsurgery._attach.taps.patches import Patches, StandIn
from gradsurgery._errors import RuleError
from gradsurgery._lightning import internals
from gradsurgery._lightning.host import callbacks_of, is_a, ranks_of, wrapped_model
from gradsurgery._lightning.past import Past
from gradsurgery._lightning.steps import Steps, Trial
from gradsurgery._session.evaluation import attach_for_evaluation, memory_in
from gradsurgery._session.run_state import RunState
from gradsurgery._session.session import Fit
from gradsurgery._session.sources import Fixed, Replayed, Watched
from gradsurgery._spec.history import History, read_history
from gradsurgery._spec.load import Recorded, RuleFile, Rules, Spec, allowed_packages, load, source_of

_STATE_KEY = "GradSurgery"


if TYPE_CHECKING:
    _AnyCallback = Callback
    _Rules = Rules
else:
    # For LightningCLI, which takes the first type that fits, and can make a string of a dict.
    _Rules = dict[str, Any] | str | os.PathLike | None

    class _AnyCallback(Callback, pytorch_lightning.Callback):
        """A Trainer accepts only callbacks of the package that it came from."""


class GradSurgery(_AnyCallback):
    """Applies gradient rules to a model during `fit`, and logs gradient norms to the Trainer's loggers.

    Args:
        rules: The path of a rule file, or a dict or `DictConfig` in the form of one. Without it, only norms are logged.
        watch: Apply edits of the rule file while the run goes on.
        allow_imports: The packages from which `with` and `through` may import.
    """

    def __init__(self, rules: _Rules = None, *, watch: bool = False, allow_imports: Sequence[str] = ()) -> None:
        self._source = source_of(rules)
        if watch and not isinstance(self._source, RuleFile):
            raise RuleError("`watch=True` needs a file to watch. Pass the path of a rule file.")
        self._watch, self._allowed = watch, allowed_packages(allow_imports)
        self._history: History | None = None
        self._past = Past()
        # The rest lasts for one call of the Trainer.
        self._fit: Fit | None = None
        self._trial: Trial | None = None
        self._evaluation: Engine | None = None
        self._loaded: RunState | None = None  # From the checkpoint that the call was given.
        self._continued: RunState | None = None  # From the last fit, where this one goes on from its step.
        self._is_fitting = False
        self._patches = Patches()

    @classmethod
    def replay(cls, history_path: "str | os.PathLike[str]", *, allow_imports: Sequence[str] = ()) -> "GradSurgery":
        """A callback that repeats the rules and edits of an earlier run, at the same steps."""
        callback = cls(allow_imports=allow_imports)
        callback._history = read_history(history_path, callback._allowed)
        return callback

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None, "_trial": None, "_evaluation": None, "_patches": Patches()}

    # Start and end

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(isinstance(one, GradSurgery) for one in callbacks_of(trainer)) > 1:
            raise RuleError("this Trainer has more than one GradSurgery. Keep one, with all rules in its file.")
        self._finish()
        self._past.collect()
        self._is_fitting = stage == "fit"
        if not self._is_fitting:
            # Outside a fit, Lightning shows a checkpoint to the model but not to callbacks.
            self._listen(pl_module, "on_load_checkpoint", lambda checkpoint: self._read(checkpoint, pl_module))
            return
        self._continued = self._past.fit if internals.logged_step(trainer) > 0 else None
        if any(is_a(one, "LearningRateFinder", "BatchSizeFinder") for one in callbacks_of(trainer)):
            # A tuner takes all callbacks off the Trainer for its trial, which needs the rules too.
            self._listen(pl_module, "on_train_start", lambda: self._join_trial(trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit = Fit(trainer, self._editor(trainer, watch=self._watch))
        self._fit.attach(self._continued)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None and self._trial is None:
            earlier = self._loaded or (self._continued if trainer.ckpt_path is None else None)
            self._fit.begin(earlier, resumes=self._loaded is not None)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._steps is not None:
            self._steps.end_epoch()
            self._steps.surgery.judge_active_rules()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None and self._trial is None:
            self._fit.end()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()
        if trainer.local_rank == 0:
            self._past.hand_back()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish()

    def _finish(self) -> None:
        fit, trial, evaluation = self._fit, self._trial, self._evaluation
        self._past.weights = self._loaded or self._past.weights
        self._fit = self._trial = self._evaluation = self._loaded = self._continued = None
        self._is_fitting = False
        self._patches.undo()
        for surgery in (evaluation, None if trial is None else trial.surgery):
            if surgery is not None:
                surgery.remove()
        if fit is not None and (memory := fit.close()) is not None:
            self._past.fit = self._past.weights = memory

    def _editor(self, trainer: Trainer, *, watch: bool = False) -> Fixed:
        ranks = ranks_of(trainer)
        if self._history is not None:
            return Replayed(self._history, self._allowed, ranks)
        if watch and isinstance(self._source, RuleFile):
            return Watched(self._source, self._allowed, ranks, static_graph=has_static_graph(wrapped_model(trainer)))
        return Fixed(self._source, self._allowed, ranks)

    def _listen(self, pl_module: LightningModule, hook: str, listener: Callable[..., None]) -> None:
        self._patches.set(pl_module, hook, _Overheard(getattr(pl_module, hook), listener))

    # Steps

    @property
    def _steps(self) -> Steps | None:
        return self._trial or self._fit

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._steps is not None:
            self._steps.begin_batch(batch)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._steps is not None:
            self._steps.surgery.before_backward(loss)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._steps is not None:
            self._steps.on_gradients(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._steps is not None:
            self._steps.end_batch()

    # A tuner's trials. They end when it loads the checkpoint that it saved before them.

    def _join_trial(self, trainer: Trainer) -> None:
        if self not in callbacks_of(trainer):
            callbacks_of(trainer).append(self)
        elif self._trial is None:
            return
        memory = self._memory()
        spec = self._editor(trainer).first(memory.steps_done) if self._fit is None else self._fit.plan.spec
        if self._steps is not None:
            self._steps.surgery.remove()
        self._trial = Trial(trainer, spec, memory)

    def _leave_trial(self, trial: Trial) -> None:
        self._trial = None
        trial.surgery.remove()
        if self._fit is not None:
            self._fit.reattach()

    # Evaluation outside a fit

    def _evaluate(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def rules_at(step: int) -> Spec:
            if self._past.fit is not None and isinstance(self._source, RuleFile):
                # The rules that the model was trained with, whatever has become of the file since.
                return load(Recorded(self._source.name, self._past.fit.config_at(step)), self._allowed)
            return self._editor(trainer).first(step)

        if not self._is_fitting and self._evaluation is None:
            self._evaluation = attach_for_evaluation(trainer, self._loaded or self._past.weights, rules_at)

    on_validation_start = on_test_start = on_predict_start = _evaluate

    def _read(self, checkpoint: dict[str, Any], pl_module: LightningModule) -> None:
        is_manual = not pl_module.automatic_optimization
        self._loaded = memory_in(checkpoint, _STATE_KEY, self._past.fit, is_manual=is_manual)

    # Checkpoints

    @property
    def state_key(self) -> str:
        return f"{_STATE_KEY}{id(self)}" if internals.is_checking_for_duplicates() else _STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        return self._memory().as_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._trial is not None:
            self._leave_trial(self._trial)
        else:
            self._loaded = RunState.from_state(state_dict)

    def _memory(self) -> RunState:
        if self._fit is not None and self._fit.has_begun:
            return self._fit.remembered()
        earlier = self._continued if self._is_fitting else self._past.collect().weights
        return self._loaded or earlier or RunState()


class _Overheard(StandIn):
    """A hook of the model, for a moment that Lightning does not show to callbacks."""

    def __init__(self, hook: Any, listener: Callable[..., None]) -> None:
        super().__init__(hook)
        self._listener = listener

    def __call__(self, *args: Any) -> Any:
        self._listener(*args)
        return self.__wrapped__(*args)
