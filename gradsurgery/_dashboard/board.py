"""Writes to the event file of a TensorBoardLogger."""

from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb

from gradsurgery._dashboard.layout import Layout
from gradsurgery._lightning.host import is_a
from gradsurgery._lightning.internals import event_file_of, tag_prefix
from gradsurgery._measure.histogram import Counts

_STOCK_MODULES = ("lightning.fabric.loggers.tensorboard", "lightning_fabric.loggers.tensorboard")


def has_board(logger: Any) -> bool:
    """A subclass may bring a writer of another kind, such as tensorboardX's, which takes other protocol buffers."""
    if not is_a(logger, "TensorBoardLogger"):
        return False
    from torch.utils.tensorboard import SummaryWriter  # Imports TensorFlow, where that is installed.

    return isinstance(logger.experiment, SummaryWriter)


class Board:
    def __init__(self, logger: Any) -> None:
        self._logger, self._prefix = logger, tag_prefix(logger)
        owner = next(one for one in type(logger).__mro__ if "log_metrics" in vars(one))
        self._is_stock = owner.__module__ in _STOCK_MODULES and "log_metrics" not in vars(logger)
        self._tags: list[str] = []
        self._scalars = Event()
        self._values: list[Any] = []

    def scalars(self, scalars: Mapping[str, float], step: int) -> None:
        """In one event, where `log_metrics` writes one for each. An override of it may filter or rename, so it runs."""
        if not self._is_stock:
            self._logger.log_metrics(dict(scalars), step=step)
            return
        if (tags := list(scalars)) != self._tags:
            self._tags, self._scalars = tags, Event()
            self._values = [self._scalars.summary.value.add(tag=self._prefix + tag) for tag in tags]
        for value, number in zip(self._values, scalars.values(), strict=True):
            value.simple_value = number
        self._file.add_event(self._scalars, step)  # Serialised at once, so the event can be filled again.

    def histograms(self, histograms: Mapping[str, Counts], step: int) -> None:
        summary = Summary()
        for tag, one in histograms.items():
            histogram = summary.value.add(tag=self._prefix + tag).histo
            histogram.min, histogram.max, histogram.num = one.low, one.high, sum(one.counts)
            histogram.sum, histogram.sum_squares = one.total, one.squares
            histogram.bucket_limit.extend(one.upper_edges)
            histogram.bucket.extend(one.counts)
        self._file.add_summary(summary, step)

    def image(self, tag: str, png: bytes, step: int) -> None:
        width, height = (int.from_bytes(png[at : at + 4], "big") for at in (16, 20))
        image = Summary.Image(width=width, height=height, colorspace=4, encoded_image_string=png)
        self._file.add_summary(Summary(value=[Summary.Value(tag=self._prefix + tag, image=image)]), step)

    def text(self, tag: str, markdown: str, step: int) -> None:
        self._file.add_summary(text_pb(self._prefix + tag, markdown.encode(errors="backslashreplace")), step)

    def layout(self, layout: Layout, step: int) -> None:
        """TensorBoard shows the one with the highest step."""
        from torch.utils.tensorboard.summary import custom_scalars

        self._file.add_summary(custom_scalars(layout.categories(self._prefix)), step)

    def flush(self) -> None:
        self._logger.experiment.flush()

    @property
    def _file(self) -> Any:
        return event_file_of(self._logger.experiment)
