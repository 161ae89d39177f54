"""Reading rule files, and matching them against large models.

Linearity is the time for ten times the input over the time for the smaller one, in the same round: 10 is linear.
The models are stacks of blocks of five modules. The 20 rules and the log settings used on them each match throughout
the model; the 500 rules each name one block. A refusal is timed from the path to the RuleError, and its memory is
Python's peak in a separate run.
"""

import functools
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

from benchmarks.harness import Row, paired, ratio
from gradsurgery import RuleError, attach, explain
from gradsurgery._spec.load import RuleFile, load

LINEAR = 15  # Larger inputs fall out of the caches, and meet the garbage collector more often.


def rules_text(count: int) -> str:
    forms = [
        "kind: scale\n    input: '**.block{n}.up'\n    factor: ${{vars.factor}}",
        "kind: clip\n    parameter: block{n}.**\n    type: Linear\n    norm: ${{oc.env:NORM_OF_RULE_{n},1.0}}",
        "kind: scale_update\n    parameter: block{n}\n    factor: {{from: 0, to: 1, over: 100}}",
        "kind: transfer\n    module: block{n}.${{vars.act}}\n    through: tanh",
    ]
    rules = (f"  rule{n}:\n    {forms[n % len(forms)].format(n=n)}\n" for n in range(count))
    return "vars: {factor: 0.5, act: act}\nrules:\n" + "".join(rules)


def _levels(first: str, level: Callable[[int], str], count: int) -> str:
    lines = "".join(f"  v{n + 1}: {level(n)}\n" for n in range(count))
    return f"vars:\n  v0: {first}\n{lines}rules:\n  r:\n    kind: freeze\n    parameter: ${{vars.v{count}}}\n"


def _patterns(pattern: Callable[[int], str], count: int) -> str:
    return "vars: {a: a}\nrules:\n  r:\n    kind: freeze\n    parameter:\n" + "".join(
        f"    - {pattern(n)}\n" for n in range(count)
    )


PAST_LIMITS: dict[str, Callable[[], str]] = {
    "a file of 20 MB": lambda: "#" * 20 * 2**20,
    "501 rules": lambda: rules_text(501),
    "nesting 500,000 deep": lambda: "vars: " + "[" * 500_000,
    "300,000 values": lambda: "vars: [" + "1, " * 300_000 + "]",
    "aliases that expand to 10^12 values": lambda: _levels("&a0 x", lambda n: f"&a{n + 1} [{f'*a{n}, ' * 10}]", 12),
    "aliases that nest 5,000 deep": lambda: _levels("&a0 x", lambda n: f"&a{n + 1} [*a{n}]", 5000),
    "references that expand to 10^12 letters": lambda: _levels("x", lambda n: f"${{vars.v{n}}}" * 10, 12),
    "references that expand to 10^12 values": lambda: _levels("x", lambda n: str([f"${{vars.v{n}}}"] * 10), 12),
    "a chain of 10,000 references": lambda: _levels("x", lambda n: f"${{vars.v{n}}}", 10_000),
    "`${` nested 10,000 deep": lambda: _patterns(lambda n: "${" * 10_000 + "a" + "}" * 10_000, 1),
    "20,000 calls of resolvers": lambda: _patterns(lambda n: f"${{oc.env:NAME{n},a}}", 20_000),
}


def _model(modules: int) -> nn.Module:
    model = nn.Sequential()
    for n in range(modules // 5):
        block = nn.Sequential()
        for name, part in {"norm": nn.LayerNorm(2), "up": nn.Linear(2, 2), "act": nn.ReLU()}.items():
            block.add_module(name, part)
        block.add_module("down", nn.Linear(2, 2))
        model.add_module(f"block{n}", block)
    return model


def _broad_rules() -> dict[str, object]:
    forms = [
        {"kind": "scale", "input": "**.up", "factor": 0.5},
        {"kind": "clip", "parameter": "**", "type": "Linear", "exclude": "**.bias", "norm": 1},
        {"kind": "scale_update", "parameter": "block[0-9999].norm", "factor": 0.5},
        {"kind": "clip", "output": "*.d*", "value": 1},
    ]
    return {"rules": {f"rule{n}": forms[n % len(forms)] for n in range(20)}, "log": {"activations": "*"}}


def _load(path: Path) -> None:
    load(RuleFile.at(path)).document.raise_problems()


def _refuse(path: Path) -> None:
    try:
        _load(path)
    except RuleError:
        return
    raise AssertionError(f"{path} was not refused")


def _attach(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    attach(model, _broad_rules(), optimizer=optimizer).remove()


def _growth(what: str, sizes: str, small: Callable[[], object], large: Callable[[], object]) -> Iterator[Row]:
    times = paired({"small": small, "large": large}, rounds=3)
    yield Row.of(what, times["large"], unit=" s")
    yield ratio(f"the same, over {sizes}", times["large"], times["small"], at_most=LINEAR, digits=1)


def run() -> Iterator[Row]:
    small, large = _model(1000), _model(10_000)
    with tempfile.TemporaryDirectory() as folder:
        few, many, refused = (Path(folder, f"{name}.yaml") for name in ("few", "many", "refused"))
        few.write_text(rules_text(50))
        many.write_text(rules_text(500))
        yield from _growth("load 500 rules", "50 rules", lambda: _load(few), lambda: _load(many))
        yield from _growth(
            "load and plan 500 rules on 10,000 modules",
            "50 rules on 1,000 modules",
            lambda: explain(small, few),
            lambda: explain(large, many),
        )
        plans = (functools.partial(explain, model, _broad_rules()) for model in (small, large))
        yield from _growth("plan 20 broad rules on 10,000 modules", "1,000 modules", *plans)
        attachings = (functools.partial(_attach, one, torch.optim.SGD(one.parameters())) for one in (small, large))
        yield from _growth("attach and remove them on 10,000 modules", "1,000 modules", *attachings)
        peaks = []
        for name, content in PAST_LIMITS.items():
            refused.write_text(content())
            times = paired({name: lambda: _refuse(refused)}, rounds=3)[name]
            yield Row.of(f"refuse {name}", times, unit=" s", at_most=2, digits=3)
            tracemalloc.start()
            _refuse(refused)
            peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
            tracemalloc.stop()
        yield Row("the most memory that a refusal takes", max(peaks), unit=" MB", at_most=50, digits=0)
