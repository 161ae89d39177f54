"""Fails when a private torch name that gradsurgery uses changes its behaviour."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from gradsurgery._torch.backward import (
    NO_BACKWARD,
    after_this_backward,
    backward_id,
    backward_keeps_graph,
    roots_of_running_backward,
    running_node,
)
from gradsurgery._torch.checkpoints import open_regions
from gradsurgery._torch.compiler import frame_compiler
from gradsurgery._torch.functions import inside_function_forward
from gradsurgery._torch.modes import function_modes, records_plainly, set_grad_mode, under_autocast
from gradsurgery._torch.modules import CALL_ATTRIBUTES, wrapped_module
from gradsurgery._torch.nodes import next_sequence_number, result_shape, saved_number, saved_slots, sequence_number
from gradsurgery._torch.optimizers import is_inner_step
from gradsurgery._torch.saved_hooks import code_that_saves, edit_hook_stack, innermost_hooks
from gradsurgery._torch.scalers import is_unscaled, loss_scale, stepped_by_scaler
from gradsurgery._torch.storages import has_storage, shares_storage, with_unknown_sharers
from gradsurgery._torch.versions import base_of, keeping_version, version, version_watcher


def activation():
    return torch.ones(3, requires_grad=True) * 2


def test_a_watcher_follows_the_version_and_holds_no_memory():
    x = activation()
    watcher, memory = version_watcher(x), StorageWeakRef(x.untyped_storage())
    x[1:].mul_(2)
    with keeping_version(x):
        x.add_(1)
    assert base_of(x[1:]) is x
    del x
    assert (version(watcher), memory.expired()) == (1, True)


def test_nodes_are_numbered_in_the_order_they_were_made():
    x, coming = activation(), next_sequence_number()
    assert sequence_number(x.grad_fn) < coming == sequence_number(x.sin().grad_fn)


def test_a_running_backward_shows_its_roots_and_calls_back_at_its_end():
    x, seen = activation(), []

    def look(grad):
        seen.extend([backward_id(), backward_keeps_graph(), roots_of_running_backward()])
        after_this_backward(lambda: seen.append("end"))

    x.register_hook(look)
    loss = x.sum()
    loss.backward(retain_graph=True)
    assert seen[0] != NO_BACKWARD == backward_id()
    assert seen[1:] == [True, [loss], "end"]


def test_saved_slots_give_what_the_pack_hook_made():
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: "packed", lambda packed: None):
        y = nn.functional.hardtanh(activation(), -1, 3)
    assert list(saved_slots(y.grad_fn)) == [("self", "packed")]
    assert saved_number(y.grad_fn, "max_val") == 3


def test_the_stack_of_hooks_can_be_edited_from_below():
    ours, theirs = (torch.neg, torch.neg), (torch.clone, torch.clone)
    with torch.autograd.graph.saved_tensors_hooks(*theirs):
        edit_hook_stack(lambda stack: [ours, *stack])
        assert innermost_hooks() == theirs
    assert innermost_hooks() == ours
    edit_hook_stack(lambda stack: [])
    assert innermost_hooks() is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_region_is_found_and_its_recomputation_wrapped(reentrant):
    seen = []

    def region(x):
        for found in open_regions():
            seen.append(found.reentrant)
            found.around_recomputation(lambda run: lambda *args: seen.append("again") or run(*args))
        return x.sin()

    y = checkpoint(region, activation(), use_reentrant=reentrant)
    y.sum().backward()
    assert seen == [reentrant, "again"]
    with torch.no_grad():
        assert not inside_function_forward()


def test_a_modules_call_goes_through_these_attributes():
    for attribute in CALL_ATTRIBUTES:
        module = nn.Identity()
        vars(module)[attribute] = lambda x: "ours"
        assert module(0) == "ours"


def test_wrappers_are_seen_through():
    module = nn.Linear(1, 1)
    assert wrapped_module(module) is None
    assert wrapped_module(torch.compile(module)) is wrapped_module(checkpoint_wrapper(module)) is module


def test_the_loss_scalers_state():
    weight, scaler, seen = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=4.0), []
    optimizer = torch.optim.SGD([weight], 0.1)
    optimizer.register_step_pre_hook(lambda *args: seen.extend([stepped_by_scaler(), is_inner_step(optimizer)]))
    scaler.scale(weight.sum()).backward()
    assert (loss_scale(scaler), is_unscaled(scaler, optimizer)) == (4, False)
    scaler.unscale_(optimizer)
    assert is_unscaled(scaler, optimizer)
    scaler.step(optimizer)
    assert seen == [True, False]


def test_what_a_pack_hook_and_a_node_can_learn():
    seen = []

    def pack(tensor):
        seen.append(code_that_saves())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: seen.append(running_node()) or tensor):
        y = nn.functional.relu(activation())
    y.sum().backward()
    assert seen == [nn.functional.relu.__code__, y.grad_fn]
    assert list(result_shape(y.grad_fn)) == [3]


def test_the_state_of_this_thread():
    def state():
        return len(function_modes()), under_autocast(), frame_compiler() is not None

    assert state() == (0, False, False)
    with torch.device("cpu"), torch.autocast("cpu"):
        assert state() == (1, True, False)
    with torch.no_grad():
        set_grad_mode(True)
        assert torch.is_grad_enabled()


def test_storages():
    x = activation()
    assert (shares_storage(x, x.detach()[1:]), shares_storage(x, x.clone())) == (True, False)
    assert (has_storage(x), has_storage(x.to_sparse())) == (True, False)
    alone, twin = torch.ones(2), torch.ones(2)
    sharers = [twin.detach(), twin[1:]]
    assert with_unknown_sharers([alone.to_sparse(), alone, twin, sharers[1]]) == [2]


def test_when_autograd_records_plainly():
    seen = [records_plainly()]
    for unusual in (torch.no_grad(), torch.autograd.forward_ad.dual_level()):
        with unusual:
            seen.append(records_plainly())
    torch.func.grad(lambda x: seen.append(records_plainly()) or x)(torch.ones(()))
    assert seen == [True, False, False, False]
