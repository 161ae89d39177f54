"""A run goes on whatever has become of its standard output."""

import errno
import io
import os
import subprocess
import sys

import pytest

from gradsurgery import GradSurgery
from gradsurgery._session import screen
from tests.support.checks import assert_identical
from tests.support.fits import Net, fit, weights

RULES = {"rules": {"größe": {"kind": "scale", "input": "head", "factor": 2}}}


class Failing(io.StringIO):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def write(self, text):
        raise OSError(self.number, os.strerror(self.number))


def closed():
    with io.StringIO() as stream:
        return stream


@pytest.mark.parametrize("stream", [Failing(errno.ENOSPC), Failing(errno.EPIPE), closed(), None])
def test_a_fit_ends_as_it_would_have(stream, monkeypatch):
    expected, model = Net(), Net()
    fit(expected, GradSurgery(RULES))
    monkeypatch.setattr(sys, "stdout", stream)
    fit(model, GradSurgery(RULES))
    assert_identical(weights(model), weights(expected))


def test_characters_that_the_encoding_lacks_are_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    fit(Net(), GradSurgery(RULES))
    assert rb"gr\xf6\xdfe (scale)" in sys.stdout.buffer.getvalue()


def test_a_real_pipe_gets_the_text_in_order_and_a_closed_one_leaves_the_exit_status_alone():
    def run(code, stdout):
        start = f"import runpy; show = runpy.run_path({screen.__file__!r})['show']; "
        return subprocess.run([sys.executable, "-I", "-c", start + code], stdout=stdout, check=True).stdout

    assert run("print(1); show('2'); print(3)", subprocess.PIPE).split() == [b"1", b"2", b"3"]
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        run("show('plan')", pipe)
