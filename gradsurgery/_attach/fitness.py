"""Refuses, before the first step, the rules that cannot be right in this run."""

from collections.abc import Iterable, Iterator

from torch import nn

from gradsurgery._attach.context import ANY_LENGTH, Setting
from gradsurgery._errors import Misfit, listed
from gradsurgery._plan.index import Entry, parameters_below
from gradsurgery._plan.plan import Plan, PlannedRule
from gradsurgery._rules.function import SwapFunction
from gradsurgery._rules.transfer import Transfer


def _ddp_wrappers(model: nn.Module) -> list[nn.parallel.DistributedDataParallel]:
    return [one for one in model.modules() if isinstance(one, nn.parallel.DistributedDataParallel)]


def needs_every_gradient(model: nn.Module) -> bool:
    return any(not one.find_unused_parameters and not one.static_graph for one in _ddp_wrappers(model))


def has_static_graph(model: nn.Module) -> bool:
    return any(one.static_graph for one in _ddp_wrappers(model))


def hider_of_gradients(model: nn.Module, strategy: object = None) -> str | None:
    """Under these, `.grad` is missing, or a flat shard that does not say what it is part of."""
    kinds = {type(strategy), *map(type, model.modules())}
    names = {base.__name__ for kind in kinds for base in kind.__mro__}
    if names & {"DeepSpeedStrategy", "DeepSpeedEngine"}:
        return "DeepSpeed"
    return "FSDP1" if names & {"FSDPStrategy", "XLAFSDPStrategy", "FullyShardedDataParallel"} else None


def check_fitness(plan: Plan, setting: Setting, others: Iterable[Plan]) -> None:
    """`others` are the plans that are attached elsewhere in this process."""
    document = plan.spec.document
    attached = {(one.name, thing) for other in others for one in other.rules for thing in _things(one)}
    replicated = any(isinstance(entry.thing, nn.DataParallel) for entry in plan.index.entries)
    for planned in plan.rules:
        for misfit in _misfits(planned, setting, attached, replicated):
            document.report(("rules", planned.name, *misfit.path), str(misfit))
    if plan.spec.log.every_n_steps and not setting.has_clock:
        document.report(("log", "every_n_steps"), "logging needs steps to count. Pass `optimizer=` to `attach`.")


def _things(planned: PlannedRule) -> list[int]:
    entries = [*planned.parameters, *(site.entry for site in planned.calls)]
    return [id(entry.thing) for entry in entries]


def _misfits(
    planned: PlannedRule, setting: Setting, attached: set[tuple[str, int]], replicated: bool
) -> Iterator[Misfit]:
    rule = planned.rule
    if any((planned.name, thing) in attached for thing in _things(planned)):
        yield Misfit(
            "it is attached to this model already, and would act twice. Call `remove()` on the earlier attachment."
        )
    timed = rule.schedules or rule.from_step != 0 or rule.until_step is not None
    if not setting.has_clock and (planned.parameters or timed):
        need = "acts when the optimizer steps" if planned.parameters else "depends on the step"
        yield Misfit(f"it {need}. Pass `optimizer=` to `attach`.")
    if setting.total_steps is None:
        for path in rule.percentages if setting.trains or rule.changes_values else ():
            yield Misfit(
                f"{path[-1]!r} is a percentage, but the length of the run is unknown. {setting.unknown_length}",
                *path,
            )
    elif setting.total_steps > ANY_LENGTH and rule.is_empty_window(setting.total_steps):
        yield Misfit(
            f"in a run of {setting.total_steps} steps, 'until_step' is not after 'from_step'. Raise it.",
            "until_step",
        )
    if planned.parameters and setting.hides_gradients and setting.trains:
        yield Misfit(
            f"{setting.hides_gradients} keeps parameters' gradients where a rule cannot see them. "
            "Use the site 'input' or 'output', or train with DDP or FSDP2."
        )
    if replicated and not planned.parameters:
        yield Misfit("the replicas that `nn.DataParallel` makes would run without it. Use DistributedDataParallel.")


def check_edit(plan: Plan, before: Plan, setting: Setting) -> None:
    """At the start backward shows whether a parameter is cut off. By then a running DDP could not go on."""
    for planned in plan.rules if setting.needs_every_gradient else ():
        if before.spec.rules.get(planned.name) != planned.rule:
            names = [one.name for one in _bypassed(planned) if one.thing.requires_grad]
            if names:
                message = (
                    f"it may cut off {listed(names)}, and this run's DDP needs `find_unused_parameters=True` for that."
                )
                plan.spec.document.report(("rules", planned.name), f"{message} Restart with the rule in the file.")


def check_static_graph(plan: Plan, before: Plan) -> None:
    """Under DDP's `static_graph`, the parameters that get a gradient must stay those of the first step."""
    old, new = (
        {(one.name, planned.rule.from_step, planned.rule.until_step) for planned in rules for one in _bypassed(planned)}
        for rules in (before.rules, plan.rules)
    )
    if old != new:
        names = listed(sorted({name for name, *_ in old ^ new}))
        message = f"it may change whether {names} get a gradient, which DDP's `static_graph=True` forbids."
        plan.spec.document.report(("rules",), f"{message} Restart with the new rules.")


def _bypassed(planned: PlannedRule) -> list[Entry]:
    rule = planned.rule
    if not isinstance(rule, (Transfer, SwapFunction)):
        return []
    sites = planned.sites or planned.partners["target"]
    whole = [site.entry for site in sites if site.is_whole_module]
    passed = tuple(f"{entry.name}.{name}".lstrip(".") for entry in whole for name in getattr(rule, "parameters", ()))
    return [one for one in parameters_below(whole) if one.name not in passed]
