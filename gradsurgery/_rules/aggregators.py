"""TorchJD's aggregators, under their lower-case names."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsurgery._errors import Misfit
from gradsurgery._rules.base import Run

# Listed here, so that a name can be checked, and completed in an editor, without TorchJD.
WITH_MEMORY = ("excessmtl", "gradvac", "pcd")  # NashMTL is left out: its memory is a solver, which cannot be saved.
NAMES = (
    "alignedmtl", "cagrad", "config", "constant", "dualproj", "fairgrad", "graddrop", "imtlg", "krum", "mean",
    "mgda", "pcgrad", "random", "trimmedmean", "upgrad", *WITH_MEMORY,
)  # fmt: skip
_DEFAULTS = {"cagrad": {"c": 0.5}}  # TorchJD has none.
_MEMORY = (Tensor, int, float, tuple)
_INSTALL = 'Install the extra: `pip install ".[multitask]"` in a clone of gradsurgery.'


def build(name: str, args: dict[str, Any], like: Tensor) -> Any:
    try:
        from torchjd import aggregation
    except ImportError:
        raise Misfit(f"{name!r} is an aggregator of TorchJD, which is not installed. {_INSTALL}", "with") from None
    kind = next((getattr(aggregation, one) for one in dir(aggregation) if one.lower() == name), None)
    if kind is None:
        raise Misfit(f"the installed TorchJD has no {name!r}. {_INSTALL}", "with")
    options = {
        key: like.new_tensor(value) if isinstance(value, (list, tuple)) else value for key, value in args.items()
    }
    try:
        return kind(**_DEFAULTS.get(name, {}) | options)
    except ImportError as error:
        raise Misfit(f"{name!r} needs a package that is not installed: {error} {_INSTALL}", "with") from None
    except (TypeError, ValueError) as error:
        takes = ", ".join(inspect.signature(kind).parameters) or "nothing"
        raise Misfit(f"TorchJD refuses the `args` of {name!r}: {error}. It takes {takes}.", "args") from None


def merger(name: str, args: dict[str, Any]) -> Callable[[Tensor, str, Run], Tensor]:
    def merge(matrix: Tensor, site: str, run: Run) -> Tensor:
        # Solvers fail on such a matrix. The sum keeps zeros zero, and lets an overflow reach the loss scaler.
        if not bool(matrix.isfinite().all() & matrix.any()):
            return matrix.sum(0)
        aggregator = build(name, args, matrix)
        state = run.state(site) if name in WITH_MEMORY else {}
        for part, attributes in state.items():
            vars(aggregator.get_submodule(part)).update(attributes)
        # Some draw random numbers. They get a stream of their own, which a resumed run repeats.
        with torch.random.fork_rng([] if matrix.is_cpu else [matrix.device], device_type=matrix.device.type):
            seed = run.seed(site, 0, per_rank=True)
            torch.default_generator.manual_seed(seed)
            if not matrix.is_cpu:
                torch.get_device_module(matrix.device).manual_seed(seed)
            try:
                merged: Tensor = aggregator(matrix)
            except (ValueError, RuntimeError) as error:
                raise Misfit(f"TorchJD's {name!r} failed on {len(matrix)} heads: {error} Check `args`.") from error
        if name in WITH_MEMORY:
            for part, module in aggregator.named_modules():
                state[part] = {key: one for key, one in vars(module).items() if isinstance(one, _MEMORY)}
        return merged

    return merge
