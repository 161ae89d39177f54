"""Fails when torch changes a private name that `_torch/frames.py` uses."""

import inspect

from gradsurgery._torch.frames import callers


def test_callers_begin_above_the_function_that_asks():
    def asking():
        return next(callers())

    assert asking() is inspect.currentframe()
