"""`replace_saved` around a checkpointed block that routes: it must be recomputed along the routes that it took."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.checks import backward
from tests.support.saving import Program, relative_error, saving


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(32, 8), nn.ModuleList(nn.Linear(32, 32) for _ in range(8))
        self.gate.bias.data[0] = -100  # This expert gets no token.

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, places = (chosen == index).nonzero(as_tuple=True)
            result.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, places, None])
        return result


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("form", ["int8", "bf16"])
def test_the_block_gets_its_exact_gradient_and_the_rest_is_still_rounded(form, reentrant):
    def forward(self, x):
        return self.head(checkpoint(self.block, self.stem(x), use_reentrant=reentrant)).sum()

    model = Program(forward, stem=nn.Linear(32, 32), block=Experts(), head=nn.Linear(32, 32))
    x = torch.randn(2048, 32)
    exact = backward(model, x)[1]
    with saving(model, ("module", ".", form)):
        grads = backward(model, x)[1]
    assert all(torch.equal(grads[name], exact[name]) for name in exact if name.startswith("block"))
    assert 0 < relative_error(grads, exact) < 0.05
