"""A forked child has copies of our objects, but none of their threads, and must leave them be."""

import os

from kuberefit.errors import RefitError


class Birthplace:
    """The process that made an object."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def here(self) -> bool:
        return self._pid == os.getpid()

    def check(self) -> None:
        if not self.here:
            raise RefitError("It was made before this process was forked. Make a new one here.")
