"""Refuses the live edits that a running DDP could not follow."""

from gradsurgery._attach.context import HostInfo
from gradsurgery._errors import listed
from gradsurgery._plan.index import Entry, parameters_below
from gradsurgery._plan.plan import Plan, PlannedRule
from gradsurgery._rules.function import SwapFunction
from gradsurgery._rules.transfer import Transfer


def check_edit(plan: Plan, before: Plan, setting: HostInfo) -> None:
    """At the start backward shows whether a parameter is cut off. By then a running DDP could not go on."""
    for planned in plan.rules if setting.needs_every_gradient else ():
        if before.spec.rules.get(planned.name) != planned.rule:
            names = [one.name for one in _bypassed(planned) if one.member.requires_grad]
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
