"""Warns of rules and sites that matched, and then never acted."""

from collections.abc import Sequence

import torch

from gradsurgery._attach.context import Context
from gradsurgery._attach.live import LiveRule, LiveSite, Progress
from gradsurgery._errors import listed
from gradsurgery._plan.structure import is_callable
from gradsurgery._rules.replace_saved import ReplaceSaved

PATIENCE = 50  # Active steps.


def warn_of_idle(context: Context, rules: Sequence[LiveRule], device: torch.device | None, enough: Progress) -> None:
    """A site that came as far as `enough` on any rank has acted. Without a `device`, other ranks are not asked."""
    verdicts = [_verdicts(live, enough) for live in rules]
    flags = [acted for verdict in verdicts for acted in verdict]
    acted = iter(flags if device is None else context.setting.ranks.any(flags, device))
    for live, verdict in zip(rules, verdicts, strict=True):
        message = _complaint(live, [next(acted) for _ in verdict])
        if message is not None:
            context.warn((live.planned.label, "idle"), f"{live.planned.label}: {message}")


def _sites(live: LiveRule) -> list[LiveSite]:
    return [*live.sites, *live.partners] if live.sites else live.partners[1:]  # A source acts when its target does.


def _verdicts(live: LiveRule, enough: Progress) -> list[bool]:
    if live.planned.parameters:
        return [one.name in live.stepped or one.name in live.awaited for one in live.planned.parameters]
    if isinstance(live.rule, ReplaceSaved) and live.rule.site == "module":
        # Some modules save nothing, and the deepest one gets the credit.
        acted = any(at.progress >= enough for at in live.sites)
        return [acted and (at.progress >= Progress.READY or not is_callable(at.planned.module)) for at in live.sites]
    return [at.progress >= enough for at in _sites(live)]


def _complaint(live: LiveRule, acted: list[bool]) -> str | None:
    if all(acted):
        return None
    if live.planned.parameters:
        idle = [one for one, done in zip(live.planned.parameters, acted, strict=True) if not done]
        names = [one.name for one in idle if one.member.requires_grad or not any(acted)]
        cause = "They are frozen, in no optimizer, or had no gradient when theirs stepped. Train or exclude them."
        return f"it never acted on {listed(names)}. {cause}" if names else None
    causes: dict[str, list[str]] = {}
    for at, done in zip(_sites(live), acted, strict=True):
        if not done:
            causes.setdefault(_cause(at), []).append(at.planned.name)
    return " ".join(f"it never acted at {listed(names)}: {cause}" for cause, names in causes.items())


def _cause(at: LiveSite) -> str:
    site = at.planned
    if at.progress is Progress.UNCALLED and site.op is not None:
        return f"no call of {site.op!r} was seen with gradients on. An op inside another torch function cannot be seen."
    if at.progress is Progress.UNCALLED and site.method is None and not is_callable(site.module):
        return "it has no forward of its own. Name the modules in it, or a `method`."
    if at.progress is Progress.UNCALLED:
        direct = "" if site.method else " If the model calls its `.forward()` directly, add `method: forward`."
        return f"it was not called with gradients on, or no gradient came back to it.{direct}"
    if isinstance(at.live.rule, ReplaceSaved):
        return "backward used nothing there that it can replace. That is not saved, is protected, or is too small."
    if at.progress is Progress.CALLED:
        return "no tensor there needs a gradient. Check `pick`, and whether anything before it is trained."
    return "no gradient came back to it. Check that the loss depends on it."
