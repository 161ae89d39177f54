"""Notices that the rule file was saved."""

import threading
import time

from gradsurgery._spec.text import Unreadable, read_bytes

SETTLE_SECONDS = 0.5
_POLL_SECONDS = 0.1


class FileWatch:
    """Polls a file. It compares content, so it sees a write in place, a rename and a moved symlink alike.

    A thread does the waiting, so that a slow step adds no second step of delay, nor a slow disk any time.
    """

    def __init__(self, path: str, known: bytes | None) -> None:
        self._path = path
        self._taken: bytes | str | None = known
        self._settled: bytes | str | None = known
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="gradsurgery-watch", daemon=True)
        self._thread.start()

    def take(self) -> bytes | str | None:
        """The new content, or why it cannot be read, once for each change that has come to rest."""
        settled = self._settled
        if settled == self._taken:
            return None
        self._taken = settled
        return settled

    def close(self) -> None:
        self._stop.set()
        self._thread.join(timeout=1)

    def _poll(self) -> None:
        seen, since = self._settled, time.monotonic()
        while not self._stop.wait(_POLL_SECONDS):
            content: bytes | str
            try:
                content = read_bytes(self._path)
            except (Unreadable, OSError) as error:
                # The hint after the cause changes with the folder's files.
                cause = str(error).partition(". ")[0]
                content = seen if isinstance(seen, str) and seen.startswith(cause) else str(error)
            if content != seen:
                seen, since = content, time.monotonic()
            elif time.monotonic() - since >= SETTLE_SECONDS:
                self._settled = seen
