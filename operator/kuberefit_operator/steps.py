"""Work that is done again and again, each kind on a thread of its own."""

import logging
import threading
from collections.abc import Callable

from kuberefit.errors import RefitError
from kuberefit_operator import metrics

LAST_RETRY_SECONDS = 10.0


def repeat(
    name: str,
    step: Callable[[], None],
    pause: Callable[[], object],
    stopped: threading.Event,
    log: logging.Logger | logging.LoggerAdapter[logging.Logger],
    last_retry: float | None = None,
) -> threading.Thread:
    """A step that fails is logged, counted under `name`, and tried again ever more slowly."""

    def run() -> None:
        failures = 0
        while not stopped.is_set():
            try:
                step()
            except Exception as error:
                log.warning("%s", error, exc_info=not isinstance(error, RefitError))
                metrics.ERRORS.labels(name).inc()
                failures = min(failures + 1, 10)
                stopped.wait(min(0.1 * 2**failures, last_retry or LAST_RETRY_SECONDS))
            else:
                failures = 0
                pause()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
