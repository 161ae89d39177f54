"""`combine`: the gradients that heads send to one shared activation are merged, and not just summed."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from gradsurgery._calls.containers import tensors_in
from gradsurgery._errors import Problem, suggest
from gradsurgery._rules import aggregators
from gradsurgery._rules.base import Place, Run
from gradsurgery._rules.callers import CallingRule
from gradsurgery._rules.fields import Decay, Keys, Name, NotNegative, SomeNames
from gradsurgery._rules.references import Named, NoOptions, check_arguments, names_one_of, reference_to
from gradsurgery._torch import norms
from gradsurgery._torch.tensors import form_of


class _BalanceOptions(Keys):
    """The `args` of `balance`."""

    decay: Decay = 0.999
    weights: dict[Name, NotNegative] | None = None


_BUILT_INS: dict[str, type[Keys] | None] = {
    "sum": NoOptions,
    "balance": _BalanceOptions,
    **dict.fromkeys(aggregators.NAMES),
}


class Combine(CallingRule):
    """Merges the gradients of several heads at the activation that they share."""

    sites = ("output",)
    built_ins = _BUILT_INS

    heads: SomeNames
    """Patterns of the modules that receive the shared activation."""
    callee: Annotated[Named, reference_to(_BUILT_INS), names_one_of(_BUILT_INS)] = Field(alias="with")
    """`sum`, `balance`, a TorchJD aggregator in lower case, or a function from a (heads, n) matrix to n values."""

    def check(self) -> Iterator[Problem]:
        yield from super().check()
        if self.enabled and self.callee.name in aggregators.NAMES:
            try:
                aggregators.build(self.callee.name, self.args, torch.eye(2, device="cpu"))
            except Problem as problem:
                yield problem

    def check_own(self) -> None:
        check_arguments(self.callee, 1, self.args)

    def partners(self) -> dict[str, Place]:
        return {"heads": Place.model_validate({"input": self.heads})}

    def check_partners(self, key: str, names: list[str]) -> Iterator[Problem]:
        if len(names) == 1:
            yield Problem(f"'heads' matches only {names[0]!r}. Name at least two modules.", "heads")
        elif names and self.callee.name in aggregators.NAMES:
            try:
                aggregators.try_out(self.callee.name, self.args, len(names))
            except Problem as problem:
                yield problem
        weights = self.args.get("weights") if self.callee.name == "balance" else None
        if weights is None or not names:
            return
        for name in sorted(weights.keys() - names):
            yield Problem(
                f"'weights' names {name!r}, which is no head. {suggest(name, names)}", "args", "weights", name
            )
        if weights.keys() < set(names) or not sum(weights.values()):
            yield Problem(
                f"'weights' needs a number for each of {names}, not all 0. Add the others.", "args", "weights"
            )

    @property
    def keeps_state(self) -> bool:
        return self.callee.name in ("balance", *aggregators.WITH_MEMORY)

    def can_resume(self, states: Mapping[str, dict[str, Any]], partners: list[str]) -> bool:
        """Not if the heads are more or fewer now. Every aggregator's memory has a tensor with a row for each."""
        heights = {len(tensor) for _, tensor in tensors_in(states) if tensor.dim()}
        return not heights or len(partners) in heights

    def tags(self, partners: list[str]) -> dict[str, str]:
        sizes = {f"norm/{head}": "norm" for head in partners}
        cosines = {f"cosine/{head}/{other}": "cosine" for head, other in itertools.combinations(partners, 2)}
        return super().tags(partners) | sizes | cosines

    def effect(self) -> str:
        if self.callee.name == "sum":
            return "measures the gradient of each head, and sums them as usual"
        return f"merges the gradients of the heads with {self.call_in_words}"

    def merger(self, heads: list[str]) -> Callable[[Tensor, str, Run], Tensor] | None:
        """A function of a (heads, n) matrix, the site's name and the run. None where gradients are summed as usual."""
        if self.callee.name == "sum":
            return None
        if self.callee.name == "balance":
            options = _BalanceOptions(**self.args)
            weights = options.weights or dict.fromkeys(heads, 1.0)
            shares = tuple(weights[head] / sum(weights.values()) for head in heads)
            return lambda matrix, site, run: _balance(matrix, run.state(site), shares, options.decay)
        if self.callee.is_built_in:
            return aggregators.Merger(self.callee.name, self.args)
        return lambda matrix, site, run: self._own(matrix)

    def _own(self, matrix: Tensor) -> Tensor:
        merged = self.call_own(matrix)
        if not isinstance(merged, Tensor) or merged.shape != matrix.shape[1:]:
            raise Problem(
                f"{self.callee} gave {form_of(merged)} for a matrix of shape {tuple(matrix.shape)}. "
                "Return one value per column."
            )
        return merged.to(matrix)


def _balance(matrix: Tensor, state: dict[str, Any], shares: tuple[float, ...], decay: float) -> Tensor:
    """The loss balancer of Défossez et al., "High Fidelity Neural Audio Compression"."""
    sizes = norms.norm_across(matrix.detach(), [1]).flatten()
    counts = (sizes > 0) & sizes.isfinite()  # A head without a loss on this batch leaves its mean as it is.
    total, weight = state.get("total", torch.zeros_like(sizes)), state.get("weight", torch.zeros_like(sizes))
    state["total"] = total = torch.where(counts, decay * total + sizes, total)
    state["weight"] = weight = torch.where(counts, decay * weight + 1, weight)
    return (torch.where(total > 0, weight / total, 1) * _on_device(shares, sizes.dtype, sizes.device)) @ matrix


@functools.lru_cache(maxsize=64)
def _on_device(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The numbers as a tensor. It is sent once, since each transfer waits for the device."""
    return torch.tensor(numbers, dtype=dtype, device=device)
