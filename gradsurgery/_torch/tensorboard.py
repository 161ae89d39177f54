"""torch's `SummaryWriter`."""

from typing import Any


def event_file_of(summary_writer: Any) -> Any:
    """What takes whole events for a `SummaryWriter`. It is opened again if it was closed."""
    return summary_writer._get_file_writer()
