"""From a file's bytes to its text, however an editor saved it."""

import codecs
import contextlib
import os
import re
from pathlib import Path

from gradsurgery._errors import suggest
from gradsurgery._spec import limits

UNDECODED = "\N{REPLACEMENT CHARACTER}"
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
# What YAML forbids, and the rare characters that it takes for line breaks.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


class Unreadable(Exception):
    pass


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
    """Bytes that are not UTF-8 become UNDECODED: harmless in a comment, and refused anywhere else."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2] and b"\0" in data[2:4]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    text = data.decode(encoding, errors="replace").replace("\ufeff", "").rstrip("\x1a")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # What a copy from a web page brings.
    return _UNPRINTABLE.sub(UNDECODED, re.sub(r"(?m)^[ \t]+(?=#|$)", "", text))
