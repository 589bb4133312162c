import subprocess
import sys

from tests.support.programs import ROOT

TESTS = """
import os, threading, time
import pytest

@pytest.fixture(scope="module")
def kubelet():
    go = threading.Event()
    threading.Thread(target=lambda: go.wait() and os.environ["NO_SUCH_NAME"], daemon=True).start()
    return go

@pytest.fixture
def pod(kubelet):
    threading.Event().wait()

def test_waits(kubelet):
    kubelet.set()
    threading.Event().wait()

def test_needs_no_kubelet():
    pass

def test_shares_the_kubelet(pod):
    pass

def test_has_a_thread_of_its_own():
    threading.Thread(target=lambda: 1 / 0).start()
    while True:
        time.sleep(1)

def test_comes_last():
    pass
"""


def test_a_thread_that_dies_fails_those_tests_that_need_it_with_the_cause(tmp_path):
    (file := tmp_path / "test_inner.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "-p", "no:cacheprovider"]
    command.append("-rN")  # In CI the summary would repeat each cause.
    done = subprocess.run([*command, file], cwd=ROOT, capture_output=True, text=True)
    assert "2 failed, 2 passed, 1 error" in done.stdout
    assert done.stdout.count("\nKeyError: 'NO_SUCH_NAME'") == 2
    assert "ZeroDivisionError" in done.stdout
