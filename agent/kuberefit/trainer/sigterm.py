"""Puts off SIGTERM until a trainer that serves its own last version has handed it over.

Python runs a handler only between bytecodes, so a trainer that hangs in a collective would no
longer end at the signal. The handler is therefore there only while a version may be lost, and
never in place of the program's own.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable

from kuberefit.errors import RefitError

log = logging.getLogger(__name__)

_waits: set[Callable[[], None]] = set()
# Held from the signal until the process ends.
_ending = threading.Lock()


def defer(wait: Callable[[], None]) -> None:
    """Have SIGTERM call `wait` first. After that signal it blocks, so no newer version follows."""
    if _ending.locked():
        with _ending:
            pass
    _waits.add(wait)
    _replace(signal.SIG_DFL, _on_sigterm)


def cancel(wait: Callable[[], None]) -> None:
    _waits.discard(wait)
    if not _waits:
        _replace(_on_sigterm, signal.SIG_DFL)


def _replace(old: object, new: Callable[..., None] | signal.Handlers) -> bool:
    on_main_thread = threading.current_thread() is threading.main_thread()
    if replaces := on_main_thread and signal.getsignal(signal.SIGTERM) is old:
        signal.signal(signal.SIGTERM, new)
    return replaces


def _on_sigterm(*_: object) -> None:
    # A later handler that passes the signal on to this one has its own way to end the program.
    if _replace(_on_sigterm, signal.SIG_DFL) and _ending.acquire(blocking=False):
        # The interrupted thread may hold locks that the waits need.
        threading.Thread(target=_end, name="kuberefit-sigterm").start()


def _end() -> None:
    try:
        for wait in list(_waits):
            try:
                wait()
            except RefitError as error:
                log.error("%s", error)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)
        _ending.release()  # A container's first process outlives that.


def _forget() -> None:
    global _ending
    _ending = threading.Lock()
    _waits.clear()
    _replace(_on_sigterm, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget)
