"""Prints for a run that must go on, whatever has become of its standard output."""

import contextlib
import os
import sys


def show(text: str) -> None:
    """Print what can be printed. The history and the dashboard hold the same."""
    stream = sys.stdout
    with contextlib.suppress(Exception):  # A full disk, a closed pipe or file, or a wrapper with errors of its own.
        encoding = getattr(stream, "encoding", None) or "utf-8"
        line = f"{text}\n".encode(encoding, "backslashreplace").decode(encoding)
        if stream is sys.__stdout__:
            _write_unbuffered(line, encoding)
        else:
            stream.write(line)
            stream.flush()


def _write_unbuffered(line: str, encoding: str) -> None:
    """Text that stays in the buffer would fail again in the next flush, and in the last would spoil the exit status."""
    sys.stdout.flush()
    if os.name == "nt" or "write" in vars(sys.stdout):  # A console that takes only text, or a tool that listens in.
        print(line, end="", flush=True)
        return
    data = line.encode(encoding)
    while data:
        data = data[os.write(sys.stdout.fileno(), data) :]
