"""Restarts the agent inside its container, so that the pod counts no restart.

A LeaderWorkerSet recreates a whole group when any container of it restarts, a sidecar too. So in
such a pod this process does the kubelet's work: it starts the agent, probes it and restarts it.
"""

import logging
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

log = logging.getLogger(__name__)

# These match the liveness probe that other sidecars get.
START_SECONDS, PROBE_SECONDS, PROBE_FAILURES = 180.0, 10.0, 12
# After so many short lives in a row it ends too, so that the pod's status shows the trouble.
SHORT_LIFE_SECONDS, SHORT_LIVES = 60.0, 5


class Supervisor:
    """Runs `command` until a signal comes. `health` is the host and the port of its /healthz."""

    def __init__(self, command: Sequence[str], health: tuple[str, int] | None) -> None:
        self._command, self._health = command, health
        self._agent: subprocess.Popen[bytes] | None = None
        self._stopping = False

    def run(self) -> int:
        """Return the exit status for the container."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._pass_on)
        short_lives = 0
        while True:
            began = time.monotonic()
            # In a session of its own, so that Ctrl-C does not reach it twice.
            self._agent = agent = subprocess.Popen(self._command, start_new_session=True)
            if self._stopping:
                agent.terminate()
            status = self._watch(agent, began)
            is_short = time.monotonic() < began + SHORT_LIFE_SECONDS
            short_lives = short_lives + 1 if is_short else 0
            if self._stopping or short_lives == SHORT_LIVES:
                return 128 - status if status < 0 else status
            log.warning("The agent has ended with status %d, and is started again.", status)

    def _pass_on(self, number: int, _: object) -> None:
        self._stopping = True
        if self._agent:
            self._agent.send_signal(number)

    def _watch(self, agent: subprocess.Popen[bytes], began: float) -> int:
        failures = 0
        while True:
            with suppress(subprocess.TimeoutExpired):
                return agent.wait(PROBE_SECONDS)
            excused = self._stopping or time.monotonic() < began + START_SECONDS
            failures = 0 if excused or self._is_healthy() else failures + 1
            if failures >= PROBE_FAILURES:
                log.error("The agent has failed %d probes, and is killed.", failures)
                agent.kill()

    def _is_healthy(self) -> bool:
        if self._health is None:
            return True
        try:
            with closing(HTTPConnection(*self._health, timeout=PROBE_SECONDS / 2)) as connection:
                connection.request("GET", "/healthz")
                return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
