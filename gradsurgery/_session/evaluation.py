"""Evaluation outside a training run, where only the rules that change values hold."""

import dataclasses

from gradsurgery._attach.context import ANY_LENGTH
from gradsurgery._attach.engine import Engine
from gradsurgery._session.host import Host
from gradsurgery._session.run_state import RunState
from gradsurgery._spec.load import Spec
from gradsurgery._spec.record import difference, recorded, that_change_values


def attach_for_evaluation(host: Host, spec: Spec, weights: RunState) -> Engine:
    """Put on the rules as they were at the last step of the run that the model's `weights` came from."""
    step = weights.last_step
    total_steps = (weights.total_steps or host.info.total_steps) if step else ANY_LENGTH
    engine = Engine(host.model, dataclasses.replace(host.info, trains=False, total_steps=total_steps))
    try:
        engine.adopt(engine.prepare(spec))
        engine.move_to(step)
        trained = weights.config_at(step) if weights.revisions else recorded(spec)
        if changes := difference(that_change_values(trained), that_change_values(recorded(spec))):
            engine.context.warn(
                "values",
                f"{spec.document.name}: the weights were trained with other rules that change forward values, "
                f"and the given ones hold: {changes}. To evaluate the model as it was trained, give it those rules.",
            )
    except BaseException:
        engine.remove()
        raise
    return engine
