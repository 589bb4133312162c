"""The README's TRL example, as it is written. Only its programs are wrapped, to run on a CPU."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from tests.docs.pages import block
from tests.frameworks.ranks import OFFLINE
from tests.real_engines.following import check_restart_second_pin_and_push, running
from tests.real_engines.job import eventually, free_port
from tests.real_engines.ranks import ENVIRONMENT, ROOT
from tests.real_engines.vllm_server import PlainVllm

MODEL = "Qwen/Qwen3-0.6B"


class Small(PlainVllm):
    prompt = tuple(range(3, 13))


class Shell(Small):
    """The README's shell, as a client of the server that it starts."""

    def __init__(self, script, folder):
        self.port = free_port()
        flags = [*self.flags(MODEL)[1:], "--host=127.0.0.1", f"--port={self.port}"]
        trainer = ROOT / ".tools/trl/bin/python", "-m", "tests.frameworks.on_cpu", self.port
        programs = {
            "kuberefit": f'{sys.executable} -m kuberefit "$@"',
            "vllm": f'setsid {self.command[0]} "$@" {shlex.join(flags)}',
            "python": f'{shlex.join(map(str, trainer))} "$@"',
        }
        (folder / "bin").mkdir()
        for name, command in programs.items():
            text = f"#!/bin/sh\necho $$ > {name}.pid\nCUDA_VISIBLE_DEVICES= exec {command}\n"
            (folder / "bin" / name).write_text(text)
            (folder / "bin" / name).chmod(0o700)
        path = {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
        self.folder = folder
        self.process = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=folder,
            env=os.environ | ENVIRONMENT | OFFLINE | path,
            start_new_session=True,
        )

    def __exit__(self, *_):
        """End the server alone."""
        if (file := self.folder / "vllm.pid").exists():
            end_group(int(file.read_text()))
            file.unlink()


def end_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


@pytest.mark.timeout(1800)
def test_the_example_trains_and_its_servers_follow_a_restart_a_pin_and_a_push(checkpoint, tmp_path):
    shutil.copytree(checkpoint, model := tmp_path / MODEL)
    (tmp_path / "train.py").write_text(block("# train.py", "python"))
    address = tmp_path / "job.address"
    with ExitStack() as stack:
        shell = stack.enter_context(Shell(block("export KUBEREFIT_RENDEZVOUS=$PWD"), tmp_path))
        stack.callback(end_group, shell.process.pid)
        eventually(address.exists)
        stack.enter_context(running(address, "store", tmp_path / "store"))
        shell.wait_until_up()
        cold = shell.generate(3)
        (tmp_path / "go").touch()
        assert shell.process.wait(900) == 0
        check_restart_second_pin_and_push(Small, shell, address, str(model), cold)
