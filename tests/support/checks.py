import torch


def one_rule(**keys):
    """Rules with the single rule `r`. Write `with_` for `with`."""
    return {"rules": {"r": {key.rstrip("_"): value for key, value in keys.items()}}}


def gradients(model):
    return {name: None if one.grad is None else one.grad.to_dense().clone() for name, one in model.named_parameters()}


def backward(model, *inputs, **keywords):
    """The loss and the gradients of one pass, for a model that returns a tensor."""
    model.zero_grad()
    output = model(*inputs, **keywords)
    weights = torch.linspace(-1, 2, output.numel(), dtype=output.dtype).view(output.shape)
    loss = (output * weights).sum()
    loss.backward()
    return loss.detach(), gradients(model)


def assert_same(actual, expected, **tolerances):
    """Close, with None only where None is expected."""
    torch.testing.assert_close(actual, expected, **tolerances)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def differ(one, other):
    """Whether two sets of gradients or weights are far apart, so that a comparison with either can fail."""
    return any(
        (one[key] is None) != (other[key] is None)
        or (one[key] is not None and not torch.allclose(one[key], other[key], rtol=1e-4, atol=1e-6))
        for key in one
    )


def traces(model):
    """Everything that rules could leave behind on a model or in this thread."""
    found = {"saved": torch._C._autograd._top_saved_tensors_default_hooks(True)}
    found["modes"] = torch._C._len_torch_function_stack()
    for name, module in model.named_modules():
        attributes = dict.items(vars(module))  # Also those that the dict would hide.
        hooks = sum(len(value) for key, value in attributes if key.endswith("hooks"))
        callables = sorted(key for key, value in attributes if callable(value))
        found[name] = (type(module), type(vars(module)), callables, hooks)
    for name, one in model.named_parameters():
        found[name] = len(one._backward_hooks or ()) + len(one._post_accumulate_grad_hooks or ())
    return found
