"""Deals with a gradient that others change after the rules have acted on it.

Hooks that run after ours may clip, mask or drop it, which takes nothing from what a rule promised. If they add to it or
replace it, limits can simply act again. Any other rule would act twice on one part, so then there is a warning.
"""

from collections.abc import Sequence

from torch import Tensor

from gradsurgery._attach.context import Context
from gradsurgery._attach.step.parameters import ParameterRules, Share, chosen_by
from gradsurgery._errors import listed
from gradsurgery._torch import norms
from gradsurgery._torch.tensors import gradients_of

_MOST_LOOKS = 20
_REWRITTEN = (
    "the gradient of {names} was added to or replaced after this rule had acted, by {culprit}, so the step does not "
    "use what the rule gave. Make that change right after backward, or in a `transform` rule."
)
_HOOK = "a later `on_before_optimizer_step` or step hook"


class Rewrites:
    """Norms tell a gradient that grew. They cost time, so they are taken only at first and after a change was seen."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._looks, self._is_suspicious = 0, True
        self._norms: dict[int, Tensor] = {}

    def before_others(self, rules: ParameterRules, parameters: Sequence[Tensor]) -> None:
        self._norms = {}
        if self._is_suspicious and self._looks < _MOST_LOOKS and not _are_idempotent(rules):
            self._looks, self._is_suspicious = self._looks + 1, False
            present = [weight for weight in parameters if weight.grad is not None]
            sizes = norms.norms(gradients_of(present)).unbind() if present else ()
            self._norms = {id(weight): size for weight, size in zip(present, sizes, strict=True)}

    def after_others(self, rules: ParameterRules, share: Share, changed: list[Tensor], wrapper: str | None) -> None:
        """`wrapper` names the optimizer's wrapper, if it was that which changed these gradients."""
        if _are_idempotent(rules):
            with self._context.as_repeat(()):
                rules.change_gradients([share])
            return
        self._is_suspicious = True
        if wrapper is None:
            sizes = norms.norms(gradients_of(changed)).unbind() if self._norms else ()
            grown = (
                size > 1.001 * self._norms.get(id(weight), 0) for weight, size in zip(changed, sizes, strict=False)
            )
            changed = [weight for weight, has_grown in zip(changed, grown, strict=False) if has_grown]
        for live in rules.on_gradients:
            if names := list(chosen_by(live, set(map(id, changed)))):
                live.warn("rewritten", _REWRITTEN.format(names=listed(names), culprit=wrapper or _HOOK))


def _are_idempotent(rules: ParameterRules) -> bool:
    return all(live.rule.is_idempotent for live in rules.on_gradients)
