import os
import signal

import pytest

from benchmarks.figures import Figure, Findings
from benchmarks.rows import measure


def own_pid(rounds, progress):
    return Findings([Figure("rounds", rounds, "")], {"pid": os.getpid()})


def killed(rounds, progress):
    os.kill(os.getpid(), signal.SIGKILL)


def faulty(rounds, progress):
    raise ValueError("a fault in the row")


def test_a_row_runs_in_a_process_of_its_own():
    findings = measure(own_pid, 3, print)
    assert findings.figures == [Figure("rounds", 3, "")]
    assert findings.measured["pid"] != os.getpid()


@pytest.mark.parametrize(("row", "code"), [(killed, -9), (faulty, 1)])
def test_a_row_that_fails_gives_no_findings_and_ends_no_other(row, code, capfd):
    assert measure(row, 1, print) is None
    assert f"Failed, with exit code {code}" in capfd.readouterr().out
