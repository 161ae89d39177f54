"""`validate`, `test` and `predict` outside a fit, where only the rules that change values hold."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from gradsurgery._attach.context import ANY_LENGTH
from gradsurgery._attach.engine import Engine
from gradsurgery._lightning import internals
from gradsurgery._lightning.host import setting_of
from gradsurgery._plan.index import ModelIndex
from gradsurgery._session.run_state import RunState
from gradsurgery._spec.load import Spec
from gradsurgery._spec.record import difference, recorded, that_change_values


def memory_in(checkpoint: dict[str, Any], key: str, last_fit: RunState | None, *, is_manual: bool) -> RunState:
    state = checkpoint.get("callbacks", {}).get(key)
    if state:
        return RunState.from_state(state)
    # One with weights only, or from a run without this callback. `global_step` counts each optimizer.
    steps = internals.batches_done_in(checkpoint) if is_manual else checkpoint.get("global_step", 0)
    return RunState(steps, None if last_fit is None else last_fit.total_steps)


def attach_for_evaluation(trainer: Trainer, weights: RunState | None, rules_at: Callable[[int], Spec]) -> Engine:
    """`weights` is what is known of the run that the model's weights came from."""
    weights = weights or RunState()
    step, spec = weights.last_step, rules_at(weights.last_step)
    total_steps = weights.total_steps or (trainer.max_steps if trainer.max_steps > 0 else None)
    setting = setting_of(trainer, trains=False, total_steps=total_steps if step else ANY_LENGTH)
    surgery = Engine(ModelIndex(trainer.lightning_module), setting)
    try:
        surgery.adopt(surgery.prepare(spec))
        surgery.move_to(step)
        _warn_of_other_values(surgery, spec, weights)
    except BaseException:
        surgery.remove()
        raise
    return surgery


def _warn_of_other_values(surgery: Engine, spec: Spec, weights: RunState) -> None:
    if weights.revisions:
        trained = weights.config_at(weights.last_step)
        changes = difference(that_change_values(trained), that_change_values(recorded(spec)))
        if changes:
            surgery.context.warn(
                "values",
                f"{spec.document.name}: the weights were trained with other rules that change forward values, "
                f"and the given ones hold: {changes}. To evaluate the model as it was trained, give it those rules.",
            )
