"""`replace_saved` where forward runs on several threads."""

import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from gradsurgery import attach
from gradsurgery._torch.saved_hooks import innermost_hooks
from tests.support.saving import Program, saving

pytestmark = pytest.mark.filterwarnings("ignore:.*it adds memory")  # The tests hold the originals.


def signs(tensor):
    return tensor.sign()


def with_signs(model, **site):
    rule = {"kind": "replace_saved", "with": f"{__name__}:signs"} | site
    return attach(model, {"rules": {"r": rule}}, allow_imports=[__name__.partition(".")[0]])


@pytest.fixture
def worker():
    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result()


def test_a_thread_that_drops_its_graph_has_no_hooks_left(worker):
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    with saving(model, ("output", ".", "bf16")):
        worker(lambda: model(x).square().sum().backward())
        assert worker(innermost_hooks) is None


def test_hooks_that_another_thread_ended_hold_nothing_and_change_nothing(worker):
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    with with_signs(model, output="."):
        output = worker(functools.partial(model, x))
    gone = weakref.ref(model)
    del model
    scale = torch.ones(8, 64, requires_grad=True)
    values = output.detach()
    del output
    gc.collect()
    assert gone() is None
    worker(lambda: (scale * values).sum().backward())
    assert torch.equal(scale.grad, values)
    assert worker(innermost_hooks) is None


def test_the_hooks_stay_for_a_detached_output():
    model, scale = nn.Linear(64, 64), torch.ones(8, 64, requires_grad=True)
    with with_signs(model, output="."):
        values = model(torch.randn(8, 64)).detach()
        nn.functional.linear(values, scale).sum().backward()
    assert torch.equal(scale.grad, values.sign().sum(0).expand(8, 64))


@pytest.mark.parametrize("site", [{"output": "act"}, {"module": "."}], ids=str)
def test_threads_in_step_each_get_their_own_gradient(site):
    together = threading.Barrier(2, timeout=30)

    def forward(self, x, scale):
        h = self.act(x)
        together.wait()
        product = h * scale
        together.wait()
        return h, product

    def run(x):
        inner, outer = torch.ones(256, requires_grad=True), torch.ones(256, requires_grad=True)
        h, product = model(x, inner)
        together.wait()
        (product + h * outer).sum().backward()
        return inner.grad, outer.grad

    model = Program(forward, act=nn.Identity())
    inputs = [torch.randn(256, requires_grad=True) * 1 for _ in range(2)]
    with with_signs(model, **site), ThreadPoolExecutor(2) as pool:
        for x, (inner, outer) in zip(inputs, pool.map(run, inputs), strict=True):
            assert torch.equal(inner, x.sign())
            assert torch.equal(outer, x.sign() if "output" in site else x)
