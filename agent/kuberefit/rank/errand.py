"""One piece of work on a thread of its own, which newer work replaces."""

import threading
from collections.abc import Callable

from kuberefit.errors import RefitError


class Errand:
    """The work must call check() often."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None
        self._cancelled: threading.Thread | None = None

    def start(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name=self._name, daemon=True)
        thread.start()
        self._thread = thread

    def cancel(self) -> None:
        """Returns once the work has ended."""
        if thread := self._thread:
            self._cancelled = thread
            thread.join()

    @property
    def cancelled(self) -> bool:
        """Whether the work that is running is to stop."""
        return self._cancelled is not None and self._cancelled.is_alive()

    def check(self) -> None:
        if self.cancelled:
            raise RefitError("The work is no longer wanted.")
