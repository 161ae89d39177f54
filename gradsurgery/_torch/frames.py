"""The Python stack, for the few facts that torch tells in no other way."""

import sys
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[FrameType]:
    """This thread's frames, innermost first, from the caller of the code that iterates."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back
