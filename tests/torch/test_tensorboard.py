from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from gradsurgery._torch.tensorboard import event_file_of
from tests.support.fits import event_curves


def test_the_event_file_takes_whole_summaries_also_after_it_was_closed():
    writer = SummaryWriter("board")
    for step in range(2):
        event_file_of(writer).add_summary(Summary(value=[Summary.Value(tag="a", simple_value=step)]), step)
        writer.close()
    assert event_curves("board") == {"a": {0: 0, 1: 1}}
