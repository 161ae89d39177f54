import io
import random

import pytest
from tensorboard.summary.writer import record_writer

from gradsurgery._lightning.board import Board
from gradsurgery._lightning.checksum import write_record
from tests.support.boards import board
from tests.support.fits import event_curves


@pytest.mark.parametrize("size", [0, 1, 3, 8, 255, 256, 257, 512, 1000, 70_001])
def test_a_record_has_the_bytes_that_tensorboard_writes(size):
    data, ours, theirs = random.Random(size).randbytes(size), io.BytesIO(), io.BytesIO()
    write_record(ours, data)
    record_writer.RecordWriter(theirs).write(data)
    assert ours.getvalue() == theirs.getvalue()


def test_a_large_event_does_not_pass_tensorboards_own_checksum(monkeypatch):
    sizes, slow = [], record_writer.masked_crc32c
    monkeypatch.setattr(record_writer, "masked_crc32c", lambda data: sizes.append(len(data)) or slow(data))
    logger, scalars = board(), {f"tag{at}": float(at) for at in range(200)}
    Board(logger).scalars(scalars, 0)
    logger.finalize("success")
    assert event_curves(logger.log_dir) == {tag: {0: value} for tag, value in scalars.items()}
    assert max(sizes) < 200
