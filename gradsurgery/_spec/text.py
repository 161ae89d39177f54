"""From a file's bytes to its text, however an editor saved it."""

import contextlib
import json
import os
import re
from pathlib import Path

from gradsurgery._errors import suggest
from gradsurgery._spec import limits

UNDECODED = "\N{REPLACEMENT CHARACTER}"
NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
# What YAML forbids, and the rare characters that it takes for line breaks.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


class Unreadable(Exception):
    """A problem that ends the reading, such as a missing file or a limit passed. `path` leads to the value at fault."""

    def __init__(self, message: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.path = path


def read_bytes(path: str, most: int = limits.FILE_BYTES) -> bytes:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise Unreadable("this is not a file. Give the path of a YAML file.")
        with open(path, "rb") as file:
            data = file.read(most + 1)
    except FileNotFoundError:
        folder, beside = Path(path).parent, []
        with contextlib.suppress(OSError):
            beside = [entry.name for entry in folder.glob("*.[yj]*")]
        hint = suggest(Path(path).name, beside, otherwise="Check the path.")
        raise Unreadable(f"there is no such file in {folder}. {hint}") from None
    except (OSError, ValueError) as error:
        raise Unreadable(f"the file cannot be read: {error}. Check the path and its permissions.") from None
    if len(data) > most:
        raise Unreadable(f"the file is larger than the limit of {most // 2**20} MB. Is it really a rule file?")
    return data


def decode(data: bytes) -> str:
    """The text, with plain line ends. Bad bytes become UNDECODED: harmless in a comment, and refused anywhere else."""
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\ufeff", "").rstrip("\x1a")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(UNDECODED, re.sub(rf"(?m)^[ \t{NO_BREAK_SPACE}]+(?=#|$)", "", text))
