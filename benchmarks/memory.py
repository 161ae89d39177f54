"""`replace_saved` beside the plain model and activation checkpointing.

One rule, `module: .`, on a byte-level GPT (batch 8 x 128) and a ResNet-18 (batch 32, 64 x 64 pixels), each first
trained for 100 steps on real data, and on the pretrained `distilbert/distilgpt2` (batch 2 x 128, downloaded on
first use). Checkpointing wraps each block.

Bytes come from the allocator's events in `torch.profiler`, and leave out the weights and the batch. "Held" is what
is allocated once the loss is computed. "Peak" is the most during forward and backward, gradients included, at four
times the batch for GPT and ResNet-18. The cosine is between all parameters' gradients and the exact ones, on a
batch that was not trained on. A step is forward and backward, without the optimizer, which would dilute the ratio.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks import models
from benchmarks.harness import Row, paired, ratio
from gradsurgery import attach

CODECS = ("int8", "int4", "int2")


@dataclass
class Case:
    name: str
    model: nn.Module
    batch: object
    peak_batch: object
    loss_of: Callable[[nn.Module, object], Tensor] = models.loss_of
    checkpoint: Callable[[nn.Module], None] = lambda model: setattr(model, "checkpointed", True)
    rounds: int = 20
    targets: dict[str, tuple[float, float, float]] = field(default_factory=dict)  # Held, cosine, time.


def gpt() -> Case:
    model = models.GPT()
    models.train_briefly(model, models.text_batches())
    batches = (next(models.text_batches(size, held_out=True)) for size in (8, 32))
    return Case("GPT", model, *batches, targets={"int8": (3.7, 0.9999, 1.15), "int4": (6.7, 0.985, 1.2)})


def resnet() -> Case:
    model = models.ResNet18()
    models.train_briefly(model, models.image_batches())
    batches = (next(models.image_batches(size, held_out=True)) for size in (32, 128))
    return Case("ResNet-18", model, *batches, targets={"int8": (4.2, 0.9999, 1.15), "int4": (7.3, 0.99, 1.2)})


def distilgpt2() -> Case:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(models.reference_text()[:2000], return_tensors="pt").input_ids
    batch = tokens[0, :256].view(2, 128).clone()
    return Case(
        "distilgpt2",
        AutoModelForCausalLM.from_pretrained(name).train(),
        batch,
        batch,
        loss_of=lambda model, batch: model(batch, labels=batch, use_cache=False).loss,
        checkpoint=lambda model: model.gradient_checkpointing_enable({"use_reentrant": False}),
        rounds=5,
    )


def allocated(case: Case, model: nn.Module, batch: object) -> tuple[int, int]:
    """The bytes held after forward, and the peak."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = case.loss_of(model, batch)
        with record_function("backward begins"):
            loss.backward()
        del loss
        model.zero_grad()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = [event.nbytes() if event.name() == "[memory]" else 0 for event in events]
    totals = list(itertools.accumulate(sizes))
    return totals[[event.name() for event in events].index("backward begins")], max(totals)


def step(case: Case, model: nn.Module) -> None:
    case.loss_of(model, case.batch).backward()
    model.zero_grad()


def gradient(case: Case, model: nn.Module) -> tuple[Tensor, ...]:
    torch.manual_seed(0)  # The same dropout for all.
    return torch.autograd.grad(case.loss_of(model, case.batch), list(model.parameters()))


def dot(ones: tuple[Tensor, ...], others: tuple[Tensor, ...]) -> float:
    return sum(float((one * other).sum(dtype=torch.float64)) for one, other in zip(ones, others, strict=True))


def variants_of(case: Case, stack: ExitStack) -> dict[str, nn.Module]:
    """Copies of the model that share its weights."""
    variants = {
        name: copy.deepcopy(case.model, {id(one): one for one in case.model.parameters()})
        for name in ("plain", "checkpointing", *CODECS)
    }
    case.checkpoint(variants["checkpointing"])
    for codec in CODECS:
        rules = {"rules": {"save": {"kind": "replace_saved", "module": ".", "with": codec}}}
        stack.enter_context(attach(variants[codec], rules))
    return variants


def measure(case: Case) -> Iterator[Row]:
    with ExitStack() as stack:
        variants = variants_of(case, stack)
        held, peak = {}, {}
        for name, model in variants.items():
            held[name], peak[name] = allocated(case, model, case.batch)
            if case.peak_batch is not case.batch:
                peak[name] = allocated(case, model, case.peak_batch)[1]
        times = paired({name: functools.partial(step, case, model) for name, model in variants.items()}, case.rounds)
        exact = gradient(case, variants.pop("plain"))
        yield Row(f"{case.name}, plain: held", held["plain"] / 1e6, " MB", digits=1)
        yield Row(f"{case.name}, plain: peak", peak["plain"] / 1e6, " MB", digits=1)
        yield Row.of(f"{case.name}, plain: step", [one * 1e3 for one in times["plain"]], unit=" ms", digits=0)
        for name, model in variants.items():
            what, (less, cosine, time) = f"{case.name}, {name}", case.targets.get(name, (None, None, None))
            to_beat = round(peak["plain"] / peak["checkpointing"], 2) if name == "int4" and case.targets else None
            rounded = gradient(case, model)
            similarity = dot(rounded, exact) / (dot(rounded, rounded) * dot(exact, exact)) ** 0.5
            yield Row(f"{what}: held, times less", held["plain"] / held[name], at_least=less)
            yield Row(f"{what}: peak, times less", peak["plain"] / peak[name], at_least=to_beat)
            yield Row(f"{what}: cosine", similarity, "", at_least=cosine, digits=5)
            yield ratio(f"{what}: step time", times[name], times["plain"], at_most=time)


def run() -> Iterator[Row]:
    for make in (gpt, resnet, distilgpt2):
        torch.manual_seed(0)
        yield from measure(make())
