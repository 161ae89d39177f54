"""What a user wrote under `custom_gradient`, and how its forward is run and checked."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from gradsurgery._autograd.custom.arrays import NUMERIC, apart, to_array, to_tensor
from gradsurgery._calls.arguments import Args, Kwargs, Signature
from gradsurgery._errors import RuleError
from gradsurgery._torch.storages import shares_storage
from gradsurgery._torch.versions import base_of


class Definition:
    """A user's forward and backward, apart from the graph."""

    def __init__(self, forward: Callable[..., Any], *, numpy: bool) -> None:
        self.name = getattr(forward, "__name__", repr(forward))
        self.numpy = numpy
        self.signature = Signature.of(forward)
        self.forward = forward
        self.registered_backward: Callable[..., Any] | None = None

    def error(self, message: str) -> RuleError:
        return RuleError(f"custom_gradient {self.name!r}: {message}")

    def run_forward(self, inputs: Args, options: Kwargs) -> tuple[Any, dict[Any, Any] | None, list[Any] | None]:
        """The value, the dict for backward, and in NumPy the inputs and outputs as the function knew them."""
        arrays = None
        if self.numpy:
            arrays = list(map(to_array, inputs))
            for name, option in options.items():
                if type(option) is not tuple:
                    options[name] = to_array(option)
            try:
                result = self.forward(*arrays, **options)
            except ValueError as error:
                self.check_read_only(error)
                raise
        else:
            result = self.forward(*inputs, **options)
        if type(result) is not tuple or len(result) != 2 or not (result[1] is None or isinstance(result[1], dict)):
            raise self.error(
                f"its forward returned {form_of(result)}. Return the value and then a dict or None, as in "
                "`return y, {'x': x}`, or `return (y, z), None` for several outputs."
            )
        value, saved = result
        if not isinstance(value, tuple):
            if arrays is None:
                return self._output(value, inputs), saved, None
            arrays.append(value)
            return to_tensor(value, inputs) if type(value) is np.ndarray else self._output(value, inputs), saved, arrays
        outputs: Args = ()
        for output in apart(value) if self.numpy else value:
            outputs += (self._output(output, inputs + outputs if isinstance(output, Tensor) else inputs),)
        return outputs, saved, None if arrays is None else [*arrays, *value]

    def _output(self, value: Any, others: Args) -> Tensor:
        """An output that bears in-place ops: autograd forbids them on views, and they must not reach `others`."""
        if isinstance(value, Tensor):
            for other in others:
                if other is value or (isinstance(other, Tensor) and shares_storage(other, value)):
                    return value.clone()
            return value if base_of(value) is value else value.detach()
        if not self.numpy or not isinstance(value, NUMERIC):
            wanted = "an array" if self.numpy else "a tensor (for arrays, pass `numpy=True`)"
            raise self.error(f"its forward returned {form_of(value)} as an output. Each output must be {wanted}.")
        return to_tensor(value, others)

    def check_read_only(self, error: ValueError) -> None:
        if self.numpy and "read-only" in str(error):
            raise self.error(
                "it wrote to a NumPy array that shares its memory with a tensor. Such arrays are read-only: "
                "work on a copy, as in `x = x.copy()`."
            ) from error


def form_of(value: Any) -> str:
    if isinstance(value, tuple):
        return f"a tuple of ({', '.join(type(item).__name__ for item in value)})"
    return "None" if value is None else f"a {type(value).__name__}"
