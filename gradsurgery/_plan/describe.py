"""The plan in words."""

from collections.abc import Iterable

from torch import nn

from gradsurgery._plan.index import Entry, ModelIndex
from gradsurgery._plan.plan import Plan, PlannedRule, make_plan
from gradsurgery._plan.sites import Site
from gradsurgery._spec.load import Rules, allowed_packages, load, source_of

_MOST_NAMES = 24
_CHANGES_VALUES = (
    "changes forward values, also in validate, test and predict: without it the model computes something else"
)


def explain(model: nn.Module, rules: Rules, *, allow_imports: Iterable[str] = ()) -> str:
    """The plan: each rule, its sites and its effect. Changes nothing, and raises `RuleError` as a fit would."""
    plan = make_plan(load(source_of(rules), allowed_packages(allow_imports)), ModelIndex(model))
    plan.spec.document.raise_problems()
    return "\n".join([describe(plan), *(f"warning: {warning}" for warning in plan.warnings)])


def describe(plan: Plan) -> str:
    count = len(plan.rules)
    name = plan.spec.document.name
    origin = "" if name.startswith("<") else f" from {name}"
    lines = [f"gradsurgery: {count or 'no'} rule{'' if count == 1 else 's'}{origin}"]
    for planned in plan.rules:
        lines += [
            f"  {planned.name} ({planned.rule.kind})",
            *(f"    {line}" for line in _lines(planned, plan.index)),
        ]
    lines += [f"  {name} (disabled)" for name, rule in plan.spec.rules.items() if not rule.enabled]
    logged = [f"{setting} {_names(entries)}" for setting, entries in plan.logged.items() if entries]
    return "\n".join([*lines, "  logs the total norm" + "".join(f"; {part}" for part in logged)])


def _lines(planned: PlannedRule, index: ModelIndex) -> list[str]:
    rule = planned.rule
    lines = [f"parameters: {_names(planned.parameters)}"] if planned.parameters else []
    lines += [_sites(planned.sites, index)] if planned.sites else []
    lines += [f"{role}: {_sites(sites, index)}" for role, sites in planned.partners.items()]
    lines.append(rule.effect() + ("" if rule.part is None else f", on {rule.part}"))
    if rule.from_step != 0 or rule.until_step is not None:
        lines.append(
            f"from {_moment(rule.from_step)}" + (f" until {_moment(rule.until_step)}" if rule.until_step else "")
        )
    return lines + ([_CHANGES_VALUES] if rule.changes_values else [])


def _sites(sites: list[Site], index: ModelIndex) -> str:
    first = sites[0]
    inner = "".join([f"each {first.op}() in " if first.op else "", f"{first.method}() of " if first.method else ""])
    names = _names([entry for site in sites for entry in index.names_of[id(site.module)]])
    picks = f", pick {', '.join('.'.join(steps) for steps in first.picks)}" if first.picks else ""
    return f"{'call' if first.side == 'module' else first.side} of {inner}{names}{picks}"


def _names(entries: list[Entry]) -> str:
    rest = f" and {len(entries) - _MOST_NAMES} more" if len(entries) > _MOST_NAMES else ""
    return ", ".join(entry.name if entry.parent else ". (the model)" for entry in entries[:_MOST_NAMES]) + rest


def _moment(count: int | str) -> str:
    return f"step {count}" if isinstance(count, int) else f"{count} of the run"
