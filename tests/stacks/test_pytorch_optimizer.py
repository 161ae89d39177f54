import pytest
import torch
from pytorch_optimizer import SAM, Lookahead

from tests.stacks.kit import EVERY_CASE, compare, compare_fit, mse, plain_steps, sgd
from tests.support.fits import Net, batches


def lookahead(groups):
    return Lookahead(sgd(groups), k=2)


def lookahead_loop(side):
    model = Net()
    optimizer = lookahead(side.groups(model))
    side.start(model, optimizer, optimizer.optimizer)
    plain_steps(side, model, optimizer)


@EVERY_CASE
def test_lookahead(case):
    compare(lookahead_loop, case)


@EVERY_CASE
def test_lookahead_under_lightning(case):
    compare_fit(Net(lambda parameters, lr: lookahead(parameters)), lookahead_loop, case)


def sam(groups, lr=0.05):
    return SAM(groups, torch.optim.SGD, lr=lr, momentum=0.9, weight_decay=0.1)


def sam_step(form, optimizer, backward):
    optimizer.zero_grad()
    backward()
    if form == "closure":
        optimizer.step(backward)
    else:
        optimizer.first_step(zero_grad=True)
        backward()
        optimizer.second_step(zero_grad=True)


def sam_loop(form):
    def loop(side):
        model = Net()
        optimizer = sam(side.groups(model))
        side.start(model, optimizer, optimizer.base_optimizer)
        for batch in batches():
            sam_step(form, optimizer, lambda batch=batch: mse(model, batch).backward())
            side.stepped()

    return loop


FORMS = pytest.mark.parametrize("form", ["closure", "two_steps"])


@EVERY_CASE
@FORMS
def test_sam(form, case):
    compare(sam_loop(form), case)


@EVERY_CASE
@FORMS
def test_sam_under_lightning(form, case):
    class Sharp(Net):
        def training_step(self, batch, index):
            sam_step(form, self.optimizers(), lambda: self.manual_backward(mse(self, batch)))

    model = Sharp(sam)
    model.automatic_optimization = False
    compare_fit(model, sam_loop(form), case)
