"""`custom_gradient` in ordinary code. The oracle is autograd on the same formula."""

import copy
import dataclasses
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

from benchmarks import functions as benchmark
from gradsurgery import RuleError, custom_gradient
from tests.support.checks import assert_identical, assert_same

both = pytest.mark.parametrize("numpy", [False, True], ids=["tensors", "numpy"])


def made(forward, backward, numpy=False):
    forward.__name__ = "mine"
    function = custom_gradient(numpy=numpy)(forward)
    function.backward(backward)
    return function


def cube(numpy=False):
    return made(lambda x: (x**3, {"slope": 3 * x**2}), lambda saved, g: g * saved["slope"], numpy)


def leaf(*shape, **options):
    return torch.randn(shape, **options).requires_grad_()


@custom_gradient
def square(x):
    """Squares."""
    return x * x, {"x": x}


@square.backward
def square_backward(saved, g):
    return 2 * g * saved["x"]


@both
@pytest.mark.parametrize("shape", [(), (0,), (3, 4)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_value_gradient_and_dtype(numpy, shape, dtype):
    x = leaf(*shape, dtype=dtype)
    y = cube(numpy)(x * 1)
    loose = {"rtol": 0.02, "atol": 1e-3} if dtype.itemsize == 2 else {}
    assert_same(y, x**3, **loose)
    assert_same(grad(y.sum(), x), grad((x**3).sum(), x), **loose)


def test_numpy_may_widen_and_flip_and_the_result_is_like_the_input():
    x = leaf(4)
    y = made(lambda x: (x.astype(">f8")[::-1], None), lambda _, g: (2 * g.astype("f8"))[::-1], True)(x)
    assert_identical(y, x.flip(0))
    assert_identical(grad(y, x, torch.arange(4.0))[0], torch.tensor([6.0, 4, 2, 0]))


def test_complex_through_numpy():
    x = leaf(4, dtype=torch.complex64)
    y = made(lambda x: (np.abs(x) ** 2, {"x": x}), lambda saved, g: 2 * g * saved["x"], True)(x)
    assert_same((y, grad(y.sum(), x)), (x.abs() ** 2, grad((x.abs() ** 2).sum(), x)))


def test_the_device_is_kept():
    x = leaf(3, device="meta")
    assert grad(cube()(x * 1).sum(), x)[0].is_meta


@both
def test_several_inputs_outputs_and_options(numpy):
    def forward(a, b, shift=0.0, *, gain):
        return (gain * a * b + shift, a + b, a > b), {"both": [a, {"b": b}], "gain": gain}

    def backward(saved, product, total, _):
        a, b = saved["both"][0], saved["both"][1]["b"]
        return saved["gain"] * product * b + total, saved["gain"] * product * a + total

    function, a, b = made(forward, backward, numpy), leaf(3), leaf(3)
    for outputs in (function(a, b, 1.0, gain=3), function(b=b, gain=3, a=a, shift=1.0)):
        assert_same(outputs, (3 * a * b + 1, a + b, a > b))
        assert_same(grad(outputs[0].sum(), (a, b), retain_graph=True), (3 * b, 3 * a))
        assert_same(grad(outputs[1].sum(), (a, b)), (torch.ones(3), torch.ones(3)))


@both
def test_a_constant_tensor_by_keyword_needs_no_gradient(numpy):
    masked = made(lambda x, mask=None: (x * mask, {"mask": mask}), lambda saved, g: g * saved["mask"], numpy)
    x, mask = leaf(2), torch.tensor([0.0, 2])
    assert_identical(grad(masked(x, mask=mask).sum(), x)[0], mask)
    with pytest.raises(RuleError, match=r"1 gradient\(s\) for 2 input"):
        masked(x, mask=leaf(2)).sum().backward()


@both
def test_needs_grad(numpy):
    seen = []
    function = made(lambda a, b, c, *, needs_grad: (a * b, seen.append(needs_grad)), lambda _, g: None, numpy)
    function(leaf(2), torch.ones(2), 3)
    function(torch.ones(2), leaf(2), None)
    function(torch.ones(2), torch.ones(2), 3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not function(leaf(2), leaf(2), 3).requires_grad
    assert seen == [(True, False, False), (False, True, False), *[(False, False, False)] * 3]


@both
def test_each_call_has_its_own_state(numpy):
    shared, marker, seen = {}, object(), []

    def forward(x, count):
        shared.update(count=count, marker=marker, order=x.argsort(), text=["a"])
        return x * count, shared

    def backward(saved, g):
        seen.append((saved["count"], saved["marker"], saved["order"].tolist(), saved["text"]))
        return g * saved["count"], None

    function, x = made(forward, backward, numpy), torch.tensor([2.0, 1], requires_grad=True)
    function(function(x, -2), 5).sum().backward()
    assert seen == [(5, marker, [0, 1], ["a"]), (-2, marker, [1, 0], ["a"])]
    assert x.grad.tolist() == [-10, -10]


@both
def test_what_was_saved_is_freed_by_backward_and_inputs_are_not_held(numpy):
    alive = []

    def forward(x):
        slope = 2 * x
        alive.append(weakref.ref(slope))
        return x * x, {"nested": [(slope,)]}

    gc.disable()
    try:
        hidden = leaf(3) * 1
        storage = weakref.ref(hidden.untyped_storage())
        y = made(forward, lambda saved, g: g * saved["nested"][0][0], numpy)(hidden)
        del hidden
        assert storage() is None
        assert alive[0]() is not None
        y.sum().backward()
        assert alive[0]() is None
    finally:
        gc.enable()


@both
def test_saved_values_meet_saved_tensor_hooks(numpy):
    x = leaf(3)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved * 2, lambda packed: packed):
        y = cube(numpy)(x * 1)
    assert_same(grad(y.sum(), x)[0], 6 * x**2)


@both
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:], lambda x: getattr(x, "detach", lambda: x)()])
def test_an_in_place_op_on_the_output_leaves_the_input_alone(numpy, mode, view):
    with mode():
        x = torch.ones(3, requires_grad=True) * 1
        made(lambda x: (view(x), None), lambda _, g: g, numpy)(x).mul_(2)
    assert x.tolist() == [1, 1, 1]


@both
def test_one_result_returned_twice_gives_two_tensors(numpy):
    function = made(lambda a, b: ((a + b,) * 2, None), lambda _, g, h: (g + h,) * 2, numpy)
    a, b = leaf(2), leaf(2)
    for _ in range(2):
        first, second = function(a, b)
        first.mul_(2)
        assert_same(second, a + b)
        (first + second).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [6, 6]


def test_a_saved_array_does_not_follow_an_in_place_op_on_the_output():
    x = leaf(3)
    y = made(lambda x: (y := np.exp(x), {"y": y}), lambda saved, g: g * saved["y"], True)(x)
    assert_same(grad(y.mul_(2).sum(), x)[0], 2 * x.exp())


@both
@pytest.mark.parametrize("tracked", [True, False])
def test_a_saved_input_that_changes_is_right_or_loud(numpy, tracked):
    x, other = leaf(3), torch.ones(3, requires_grad=tracked) * 2
    y = made(lambda x, w: (x * w, {"w": w}), lambda saved, g: (g * saved["w"], None), numpy)(x, other)
    other.add_(1)
    if numpy and not tracked:
        assert grad(y.sum(), x)[0].tolist() == [2, 2, 2]
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@both
@pytest.mark.parametrize("reentrant", [True, False])
def test_under_checkpointing(numpy, reentrant):
    x, function = leaf(3), cube(numpy)
    checkpoint(lambda x: function(x.sin()).cos(), x, use_reentrant=reentrant).sum().backward()
    assert_same(x.grad, grad((x.sin() ** 3).cos().sum(), x)[0])


def test_backward_runs_under_the_autocast_of_forward():
    product = made(lambda x, w: (x @ w, {"x": x, "w": w}), lambda saved, g: (g @ saved["w"].T, saved["x"].T @ g))
    x, w = leaf(3, 4), leaf(4, 2)
    with torch.autocast("cpu"):
        ours, plain = product(x, w), x @ w
    assert_same(grad(ours.sum(), (x, w)), grad(plain.sum(), (x, w)))


def test_under_the_compiler():
    x, function = leaf(3), cube(numpy=True)
    compiled = torch.compile(lambda x: function(x.sin()).cos(), backend="aot_eager")
    assert_same(grad(compiled(x).sum(), x), grad((x.sin() ** 3).cos().sum(), x))


def test_the_compiler_never_traces_forward_or_backward():
    traced = []

    def note(value):
        traced.append(torch.compiler.is_compiling())
        return value * 2

    x, function = leaf(3), made(lambda x: (note(x), None), lambda _, g: note(g), True)
    torch.compile(lambda x: function(x.sin()).sum().backward(), backend="eager")(x)
    assert traced == [False, False]
    assert_same(x.grad, 2 * x.cos())


def test_sparse_inputs():
    x, matrix = leaf(3, 2), torch.eye(3).to_sparse()
    function = made(lambda m, x: (m @ x * 2, {"m": m}), lambda saved, g: (None, saved["m"].t() @ g * 2))
    assert_same(grad(function(matrix, x).sum(), x)[0], torch.full((3, 2), 2.0))


def test_it_is_copied_pickled_and_bound_like_a_function():
    assert pickle.loads(pickle.dumps(square)) is copy.deepcopy(square) is square
    assert (square.__name__, square.__doc__) == ("square", "Squares.")

    class Owner:
        gain = 3.0
        times = made(lambda self, x: (x * self.gain, None), lambda _, g: (None, g * 7))

    x = leaf()
    assert grad(Owner().times(x), x)[0] == 7


def test_a_second_derivative_through_saved_inputs_and_outputs_is_true():
    exp = made(lambda x: (y := x.exp(), {"y": y}), lambda saved, g: g * saved["y"])
    assert torch.autograd.gradgradcheck(lambda x: exp(square(x)), leaf(3, dtype=torch.float64))


@dataclasses.dataclass
class Box:
    slope: torch.Tensor


@pytest.mark.parametrize("of_leaf", [True, False])
@pytest.mark.parametrize("saves", ["array", "tensor", "object"])
def test_a_second_derivative_through_constants_is_refused(saves, of_leaf):
    boxed = made(lambda x: (x**3, {"box": Box(3 * x**2)}), lambda saved, g: g * saved["box"].slope)
    function = boxed if saves == "object" else cube(saves == "array")
    x = leaf(3) if of_leaf else leaf(3) * 1
    (first,) = grad((function(x * 1) + x**2).sum(), x, create_graph=True)
    assert_same(first, 3 * x**2 + 2 * x)
    with pytest.raises(RuleError, match=r"'mine': a second derivative cannot pass through .* Write it on tensors"):
        grad(first.sum(), x)


def test_transforms_and_forward_mode_are_refused():
    with pytest.raises(RuleError, match=r"'square'.*torch\.func"):
        torch.vmap(square)(leaf(2, 3))
    for x in (leaf(3), torch.ones(3)):
        with forward_ad.dual_level(), pytest.raises(RuleError, match=r"'square'.*forward-mode"):
            square(forward_ad.make_dual(x, torch.ones(3)))


def writes(x):
    x[0] = 0
    return x, None


@both
@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda x: (x * 2, None), None, r"no backward. Define one under `@mine.backward`"),
        (lambda x: x * 2, lambda _, g: g, "Return the value and then a dict or None"),
        (lambda x: (x * 2, x), lambda _, g: g, "Return the value and then a dict or None"),
        (lambda x: (x, x, {}), lambda _, g: g, r"returned a tuple of \(.*dict\)"),
        (lambda x: ([x, x], None), lambda _, g: g, "a list as an output. Each output must be"),
        (lambda x: (x * 2, None), lambda _, g: (g, g), r"2 gradient\(s\) for 1 input\(s\). Return one per"),
        (lambda x: (x * 2, None), lambda _, g: (), r"0 gradient\(s\) for 1 input"),
        (lambda x: (x * 2, None), lambda _, g: g[None], r"shape \(1, 2\) for input 0, whose shape is \(2,\)"),
        (lambda x: (x * 2, None), lambda _, g: "g", "returned a str for input 0"),
        (lambda x: (x * 2, None), lambda g: g, r"takes \(g\), but forward had 1 output"),
        (writes, lambda _, g: g, r"x = x.copy\(\)|Work on `x.clone\(\)`"),
    ],
)
def test_mistakes_get_the_name_and_the_fix(numpy, forward, backward, message):
    with pytest.raises(RuleError, match=f"^custom_gradient 'mine': .*({message})"):
        made(forward, backward, numpy)(leaf(2) * 1).sum().backward()


def test_other_mistakes():
    with pytest.raises(RuleError, match=r"'mine'.*read-only"):
        made(lambda x: (x * 2, None), lambda _, g: np.multiply(g, 2, out=g), True)(leaf(2)).sum().backward()
    with pytest.raises(RuleError, match=r"'mine'.*pass `numpy=True`"):
        made(lambda x: (np.ones(2), None), lambda _, g: g)(leaf(2))
    with pytest.raises(RuleError, match=r"'mine'.*1 gradient\(s\) for 2 input"):
        made(lambda a, b: (a + b, None), lambda _, g: g)(leaf(2), leaf(2)).sum().backward()
    with pytest.raises(RuleError, match=r"'square'.*inside the input at position 0 needs a gradient"):
        square([leaf(2)])
    with pytest.raises(RuleError, match=r"'mine'.*keyword option 'w' needs a gradient"):
        made(lambda x, *, w: (x * w, None), lambda _, g: g)(leaf(2), w=leaf(2))
    with pytest.raises(TypeError, match="decorates a function"):
        custom_gradient(True)


@pytest.mark.parametrize("pair", benchmark.PAIRS.values(), ids=list(benchmark.PAIRS))
def test_the_benchmark_compares_equal_work(pair):
    x = leaf(5)
    for function in pair:
        assert_same((function(x), grad(function(x).sum(), x)[0]), (x**3, 3 * x**2))
