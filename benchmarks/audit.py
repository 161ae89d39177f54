"""What the audit costs while it finds nothing, as a share of a step of the small GPT.

That is too little to stand out from the noise of a real step, so its parts are timed alone: the look at each tap at
the start of a batch and of each call, the look at the model's members, and the hooks that count passes. The rules are
a `scale` on every Linear and a `clip` of all parameters.

As a bound on all the bookkeeping, the last row is what `attach` adds when it has an optimizer and nothing to do. It is
taken on a GPT whose blocks are 8 wide.
"""

import copy
from collections.abc import Iterator

import torch

from benchmarks.harness import Row, paired
from benchmarks.models import GPT, loss_of, text_batches
from gradsurgery import attach

RULES = {
    "each": {"kind": "scale", "output": "**", "type": "Linear", "factor": 0.9},
    "all": {"kind": "clip", "parameter": ".", "norm": 1},
}


def stepper(model, batch):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    return optimizer, lambda: (optimizer.zero_grad(), loss_of(model, batch).backward(), optimizer.step())


def run() -> Iterator[Row]:
    model = GPT()
    optimizer, step = stepper(model, next(text_batches()))
    with attach(model, {"rules": RULES}, optimizer=optimizer) as surgery:
        engine = surgery._steps._engine

        def audit() -> None:
            engine._wiring.audit()
            for tap in engine._wiring._taps:
                tap.repair()
            engine._departures.check()
            for sentinel in engine._unseen._sentinels.values():
                engine._unseen._on_pass(sentinel.entry.member)
            engine._unseen.on_step(optimizer)

        times = paired({"step": step, "audit": audit}, 30)  # In turn, so that the audit meets cold caches.
    whole = sorted(times["step"])[15]
    yield Row.of("the audit", [1e6 * seconds for seconds in times["audit"]], unit=" µs", digits=0)
    shares = [100 * seconds / whole for seconds in times["audit"]]
    yield Row.of(f"the same, of a step of {1e3 * whole:.0f} ms", shares, unit="%", at_most=0.5, digits=3)

    narrow, batch = GPT(width=8, heads=1), tuple(part[:1, :4] for part in next(text_batches()))
    twin = copy.deepcopy(narrow)
    (optimizer, ours), (_, plain) = stepper(narrow, batch), stepper(twin, batch)
    with attach(narrow, None, optimizer=optimizer):
        times = paired({"ours": ours, "plain": plain}, 60, 5)
    added = [100 * (seconds - base) / whole for seconds, base in zip(times["ours"], times["plain"], strict=True)]
    yield Row.of("an idle `attach`, of the same step", added, unit="%", at_most=0.5, digits=3)
