"""Matches a Spec against a model."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from gradsurgery._errors import Misfit
from gradsurgery._plan.index import Entry, ModelIndex, once_each, parameters_below
from gradsurgery._plan.select import Selector
from gradsurgery._plan.sites import Site, SiteMaker
from gradsurgery._rules.base import Place, Rule
from gradsurgery._spec.document import Path
from gradsurgery._spec.load import Spec


@dataclass
class PlannedRule:
    name: str
    rule: Rule
    order: int
    label: str
    parameters: list[Entry] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    partners: dict[str, list[Site]] = field(default_factory=dict)  # Other calls that it names, by their key.

    @property
    def calls(self) -> list[Site]:
        return [*self.sites, *(site for sites in self.partners.values() for site in sites)]


@dataclass
class Plan:
    spec: Spec
    index: ModelIndex
    rules: list[PlannedRule] = field(default_factory=list)
    logged: dict[str, list[Entry]] = field(default_factory=dict)  # By the setting under `log:`.
    warnings: list[str] = field(default_factory=list)


def make_plan(spec: Spec, index: ModelIndex) -> Plan:
    """Problems join those in `spec.document`, and the plan holds only if there are none."""
    plan = Plan(spec, index)
    for name, place in spec.broken.items():
        if place.site is not None:
            _selector(plan, ("rules", name)).chosen(place)
    for order, (name, rule) in enumerate(spec.rules.items()):
        if rule.enabled:
            planned = PlannedRule(name, rule, order, spec.document.label(("rules", name)))
            _place_rule(planned, _selector(plan, ("rules", name)))
            plan.rules.append(planned)
    selector = _selector(plan, ("log",))
    for setting in ("modules", "parameters", "activations", "updates", "histograms"):
        patterns = getattr(spec.log, setting) or ()
        of_modules = setting in ("modules", "activations")
        plan.logged[setting] = once_each(selector.matched(patterns, (setting,), parameters=not of_modules))
    if spec.log.modules is None:
        plan.logged["modules"] = _first_level_with_several(index)
    return plan


def _selector(plan: Plan, path: Path) -> Selector:
    document = plan.spec.document
    return Selector(
        plan.index,
        lambda misfit: document.report((*path, *misfit.path), str(misfit)),
        lambda misfit: plan.warnings.append(f"{document.label((*path, *misfit.path))}: {misfit}"),
        suggests=len(document.problems) < 20,
    )


def _place_rule(planned: PlannedRule, selector: Selector) -> None:
    rule = planned.rule
    if rule.site == "parameter":
        planned.parameters = selector.chosen(rule)
    elif rule.site is not None:
        planned.sites = _sites(rule, selector)
    for key, place in rule.partners().items():
        planned.partners[key] = _sites(place, selector, key)
        for misfit in rule.check_partners(key, [site.name for site in planned.partners[key]]):
            selector.report(misfit)
    for misfits in (_compounding(planned, selector.index), _unfit_parameters(planned), _unfit_modules(planned)):
        if (first := next(misfits, None)) is not None:  # The first says what to change.
            selector.report(first)
    for site in planned.calls:
        if site.op and any(isinstance(one, torch.jit.ScriptModule) for one in site.module.modules()):
            found = f"{site.name!r} has TorchScript in it, where no call of {site.op!r} can be seen."
            selector.warn(Misfit(f"{found} Use the plain module.", "op"))


def _sites(place: Place, selector: Selector, *path: str) -> list[Site]:
    entries = selector.chosen(place, *path)
    try:
        maker = SiteMaker(place)
        return [maker.site(entry) for entry in entries]
    except Misfit as misfit:
        selector.report(Misfit(str(misfit), *path, *misfit.path))
        return []


def is_callable(module: nn.Module) -> bool:
    """A ModuleList and its like only hold other modules."""
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _compounding(planned: PlannedRule, index: ModelIndex) -> Iterator[Misfit]:
    if planned.rule.counts_nested_once:
        return
    called = {id(site.module): site for site in planned.sites if site.method or is_callable(site.module)}
    for site in called.values():
        for entry in index.names_of[id(site.module)]:
            for outer in filter(None, (called.get(id(above.thing)) for above in entry.ancestors())):
                yield Misfit(
                    f"it matches {outer.name!r} and also {entry.name!r} inside it, so its effect would compound. "
                    "Narrow the pattern, or add 'type' or 'exclude'. To have both, write two rules.",
                    site.side,
                )


def _unfit_parameters(planned: PlannedRule) -> Iterator[Misfit]:
    for entry in planned.parameters:
        try:
            if not nn.parameter.is_lazy(entry.thing):
                planned.rule.check_parameter(entry.thing)
        except Misfit as misfit:
            yield Misfit(f"at {entry.name!r}, {misfit}", *misfit.path)


def _unfit_modules(planned: PlannedRule) -> Iterator[Misfit]:
    for site in planned.sites:
        for misfit in planned.rule.check_module(site.module):
            yield Misfit(f"{site.name!r} {misfit}", *misfit.path)


def _first_level_with_several(index: ModelIndex) -> list[Entry]:
    level = [index.root]
    while True:
        children = (child for entry in level for child in entry.children.values() if child.is_module)
        below = once_each(child for child in children if parameters_below([child]))
        if len(below) != 1:
            return below or level
        level = below
