"""The checksum of TensorBoard's records. Its own loops over each byte in Python, which takes half of a logged step."""

import functools
import struct
from typing import Any

import numpy as np
import numpy.typing as npt

_POLYNOMIAL = 0x82F63B78  # CRC-32C, bits reversed.
_BLOCK = 256
_ONES = 0xFFFFFFFF


def write_record(file: Any, data: bytes) -> None:
    """The same bytes as TensorBoard's `RecordWriter.write`."""
    length = struct.pack("<Q", len(data))
    file.write(length + _masked(length) + data + _masked(data))


def _masked(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & _ONES)


def crc32c(data: bytes) -> int:
    """A CRC is linear, so each byte's part in that of its block can be looked up on its own."""
    parts, (last, first, second, third, fourth) = _tables()
    crc, head = _ONES, len(data) % _BLOCK
    for byte in data[:head]:
        crc = last[(crc ^ byte) & 255] ^ crc >> 8
    if len(data) >= _BLOCK:
        blocks = np.frombuffer(data, np.uint8, offset=head).reshape(-1, _BLOCK)
        for part in np.bitwise_xor.reduce(parts[np.arange(_BLOCK), blocks], axis=1).tolist():
            crc = part ^ first[crc & 255] ^ second[crc >> 8 & 255] ^ third[crc >> 16 & 255] ^ fourth[crc >> 24]
    return crc ^ _ONES


@functools.cache
def _tables() -> tuple[npt.NDArray[np.uint32], list[list[int]]]:
    """What each byte adds at each position of a block, and as lists for the last position and the first four."""
    last = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        last = np.where(last & 1, last >> 1 ^ _POLYNOMIAL, last >> 1).astype(np.uint32)
    rows = [last]
    while len(rows) < _BLOCK:
        rows.append(last[rows[-1] & 255] ^ rows[-1] >> 8)
    parts = np.stack(rows[::-1])
    return parts, parts[[-1, 0, 1, 2, 3]].tolist()
