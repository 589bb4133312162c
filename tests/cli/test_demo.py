import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from kuberefit.cli.demo.workers import DemoEngine
from tests.trainers.models import tiny

ROOT = Path(__file__).parents[2]
DEMO = [sys.executable, "-m", "kuberefit", "demo"]


class FaultyEngine(DemoEngine):
    def update(self, version):
        report = super().update(version)
        if version == 2:
            self._model.model.norm.weight.data[3].neg_()
        return report


@pytest.fixture
def model(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "a model")
    return tmp_path / "a model"


def marked(mark):
    """The processes that have this in their environment."""
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark.encode() in environ.read_bytes():
                found.append(environ.parent.name)
    return found


@contextlib.contextmanager
def running(command, model):
    mark = uuid.uuid4().hex
    env = {**os.environ, "DEMO_UNDER_TEST": mark, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--model", model], env=env, **output) as demo:
        try:
            yield demo, mark
        finally:
            demo.kill()
    assert marked(mark) == []


def test_every_version_of_a_mixture_of_experts_reaches_both_engines_over_nixl(tmp_path):
    tiny("deepseek_v3").save_pretrained(tmp_path)
    with running(DEMO, tmp_path) as (demo, _):
        out, err = demo.communicate()
    assert demo.returncode == 0, err
    table = [line.split()[:4] for line in out.splitlines() if line[:1].isdigit()]
    assert [row[:2] for row in table] == [[v, name] for v in "1234567" for name in ("bf16", "fp8")]
    assert table[0][2:] == table[1][2:] == ["whole", "100.00%"]
    assert {row[2] for row in table[-4:-2]} <= {"patch", "mixed"}
    assert "went by nixl" in out and "passes ran in C" in out
    assert "fp8, version 1" in out and "fp8, version 7" in out


def test_one_wrong_element_fails_the_demo(model):
    code = (
        "from kuberefit.cli import main; from kuberefit.cli.demo import steps;"
        "steps.ENGINE = 'tests.cli.test_demo:FaultyEngine'; main()"
    )
    with running([sys.executable, "-c", code, "demo"], model) as (demo, _):
        _, err = demo.communicate()
    assert demo.returncode == 1
    assert "At version 2, the bf16 engine differs" in err and "model.norm.weight" in err
    assert "Traceback" not in err


def test_ctrl_c_leaves_no_process_behind(model):
    with running(DEMO, model) as (demo, mark):
        next(line for line in demo.stdout if line.startswith("Loading"))
        while len(marked(mark)) < 5:
            assert demo.poll() is None
            time.sleep(0.05)
        demo.send_signal(signal.SIGINT)
        _, err = demo.communicate()
    assert demo.returncode and "Traceback" not in err


def test_a_folder_that_is_no_model_is_named_at_once(tmp_path):
    with running(DEMO, tmp_path) as (demo, _):
        _, err = demo.communicate()
    assert demo.returncode == 1 and err == f"BadModel: {tmp_path} has no config.json.\n"
