"""The process that restarts an agent inside its container."""

import subprocess
import sys

from tests.support.control_plane import free_ports

PROGRAM = """
import sys
from kuberefit.cli import supervisor
supervisor.START_SECONDS, supervisor.PROBE_SECONDS, supervisor.PROBE_FAILURES = 0, 0.1, 2
health = ("127.0.0.1", int(sys.argv[2])) if sys.argv[2:] else None
sys.exit(supervisor.Supervisor(["sh", "-c", sys.argv[1]], health).run())
"""


def supervised(*arguments):
    return subprocess.run(
        [sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True
    )


def test_an_agent_that_keeps_failing_ends_the_container_with_its_status():
    done = supervised("echo started; exit 3")
    assert (done.returncode, done.stdout) == (3, "started\n" * 5)


def test_an_agent_that_does_not_answer_is_killed():
    done = supervised("exec sleep 100", str(*free_ports(1)))
    assert done.returncode == 137 and done.stderr.count("has failed 2 probes") == 5
