"""Fails when a private torch name that gradsurgery uses changes its behaviour."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from gradsurgery._torch import internals


def activation():
    return torch.ones(3, requires_grad=True) * 2


def test_a_watcher_follows_the_version_and_holds_no_memory():
    x = activation()
    watcher, memory = internals.version_watcher(x), StorageWeakRef(x.untyped_storage())
    x[1:].mul_(2)
    with internals.keeping_version(x):
        x.add_(1)
    assert internals.base_of(x[1:]) is x
    del x
    assert (internals.version(watcher), memory.expired()) == (1, True)


def test_nodes_are_numbered_in_the_order_they_were_made():
    x, coming = activation(), internals.next_sequence_number()
    assert internals.sequence_number(x.grad_fn) < coming == internals.sequence_number(x.sin().grad_fn)


def test_a_running_backward_shows_its_roots_and_calls_back_at_its_end():
    x, seen = activation(), []

    def look(grad):
        seen.extend([internals.backward_id(), internals.backward_keeps_graph(), internals.roots_of_running_backward()])
        internals.after_this_backward(lambda: seen.append("end"))

    x.register_hook(look)
    loss = x.sum()
    loss.backward(retain_graph=True)
    assert seen[0] != internals.NO_BACKWARD == internals.backward_id()
    assert seen[1:] == [True, [loss], "end"]


def test_saved_slots_give_what_the_pack_hook_made():
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: "packed", lambda packed: None):
        y = nn.functional.hardtanh(activation(), -1, 3)
    assert list(internals.saved_slots(y.grad_fn)) == [("self", "packed")]
    assert internals.saved_number(y.grad_fn, "max_val") == 3


def test_the_stack_of_hooks_can_be_edited_from_below():
    ours, theirs = (torch.neg, torch.neg), (torch.clone, torch.clone)
    with torch.autograd.graph.saved_tensors_hooks(*theirs):
        internals.edit_hook_stack(lambda stack: [ours, *stack])
        assert internals.innermost_hooks() == theirs
    assert internals.innermost_hooks() == ours
    internals.edit_hook_stack(lambda stack: [])
    assert internals.innermost_hooks() is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_region_is_found_and_its_recomputation_wrapped(reentrant):
    seen = []

    def region(x):
        for found in internals.open_regions():
            seen.append(found.reentrant)
            found.around_recomputation(lambda run: lambda *args: seen.append("again") or run(*args))
        return x.sin()

    y = checkpoint(region, activation(), use_reentrant=reentrant)
    y.sum().backward()
    assert seen == [reentrant, "again"]
    with torch.no_grad():
        assert not internals.inside_function_forward()


def test_a_modules_call_goes_through_these_attributes():
    for attribute in internals.CALL_ATTRIBUTES:
        module = nn.Identity()
        vars(module)[attribute] = lambda x: "ours"
        assert module(0) == "ours"


def test_wrappers_are_seen_through():
    module = nn.Linear(1, 1)
    assert internals.wrapped_module(module) is None
    assert (
        internals.wrapped_module(torch.compile(module))
        is internals.wrapped_module(checkpoint_wrapper(module))
        is module
    )


def test_the_loss_scalers_state():
    weight, scaler, seen = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=4.0), []
    optimizer = torch.optim.SGD([weight], 0.1)
    optimizer.register_step_pre_hook(
        lambda *args: seen.extend([internals.stepped_by_scaler(), internals.is_inner_step(optimizer)])
    )
    scaler.scale(weight.sum()).backward()
    assert (internals.loss_scale(scaler), internals.is_unscaled(scaler, optimizer)) == (4, False)
    scaler.unscale_(optimizer)
    assert internals.is_unscaled(scaler, optimizer)
    scaler.step(optimizer)
    assert seen == [True, False]


def test_what_a_pack_hook_and_a_node_can_learn():
    seen = []

    def pack(tensor):
        seen.append(internals.code_that_saves())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: seen.append(internals.running_node()) or tensor):
        y = nn.functional.relu(activation())
    y.sum().backward()
    assert seen == [nn.functional.relu.__code__, y.grad_fn]
    assert list(internals.result_shape(y.grad_fn)) == [3]


def test_the_state_of_this_thread():
    def state():
        return len(internals.function_modes()), internals.under_autocast(), internals.frame_compiler() is not None

    assert state() == (0, False, False)
    with torch.device("cpu"), torch.autocast("cpu"):
        assert state() == (1, True, False)
    with torch.no_grad():
        internals.set_grad_mode(True)
        assert torch.is_grad_enabled()


def test_storages():
    x = activation()
    assert (internals.shares_storage(x, x.detach()[1:]), internals.shares_storage(x, x.clone())) == (True, False)
    assert (internals.has_storage(x), internals.has_storage(x.to_sparse())) == (True, False)
    alone, twin = torch.ones(2), torch.ones(2)
    sharers = [twin.detach(), twin[1:]]
    assert internals.with_unknown_sharers([alone.to_sparse(), alone, twin, sharers[1]]) == [2]
    history = x * 2
    node = history.grad_fn
    assert not internals.hand_over_memory(twin, history)
    assert internals.hand_over_memory(torch.arange(3.0), history)
    assert (history.tolist(), history.grad_fn, x.tolist()) == ([0, 1, 2], node, [2, 2, 2])


def test_when_autograd_records_plainly():
    seen = [internals.records_plainly()]
    for unusual in (torch.no_grad(), torch.autograd.forward_ad.dual_level()):
        with unusual:
            seen.append(internals.records_plainly())
    torch.func.grad(lambda x: seen.append(internals.records_plainly()) or x)(torch.ones(()))
    assert seen == [True, False, False, False]
