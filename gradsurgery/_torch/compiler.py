"""`torch.compile`: keeping code out of it, and starting it afresh."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

# Not None below a compiled caller, also where `is_compiling()` is false: the next Python frame would be compiled.
frame_compiler: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def forget_compiled_code() -> None:
    """Drop compiled graphs. Each change of rules would otherwise count toward the limit on recompiles."""
    if "torch._dynamo" in sys.modules and torch._dynamo.convert_frame.input_codes.seen:
        torch.compiler.reset()


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined]


@never_compiled
def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """Run without the compiler, also in the modules that were compiled on their own."""
    from torch._dynamo import eval_frame

    # `torch.compiler.set_stance` does this, but refuses to run below a compiled caller.
    before = eval_frame._set_stance(eval_frame.DynamoStance("force_eager"))
    try:
        return function(*args)
    finally:
        eval_frame._set_stance(before)


def break_graph(reason: str) -> None:
    """While the compiler traces. Under `fullgraph=True` its error quotes `reason`."""
    torch._dynamo.graph_break(msg=reason)


def compile_only_inline(code: CodeType) -> None:
    """Let this code be traced as part of a caller's graph, but never start a graph of its own."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(code)


def as_compilable(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler starts no graph in torch's own code. It gives a model like `Sequential` this frame to start in."""
    from torch._dynamo.external_utils import wrap_inline

    return wrap_inline(forward) if getattr(forward, "__module__", "").startswith("torch.nn.") else forward


def is_traced(tensor: Tensor) -> bool:
    return torch._subclasses.fake_tensor.is_fake(tensor)
