"""SGLang finds the library that the webhook injects. tests/cluster has vLLM do so in a pod."""

from pathlib import Path

import pytest

from tests.real_engines.job import new_job
from tests.real_engines.ranks import ROOT, python
from tests.real_engines.sglang_server import PlainSglang
from tests.support import stock


@pytest.mark.timeout(1200)
def test_a_server_whose_environment_lacks_kuberefit_takes_refits_with_no_flag(tmp_path):
    environment = Path(python("sglang")).parents[1]
    packages = stock.link_packages(environment, tmp_path / "packages", "kuberefit|cryptography")
    interpreter, _ = stock.new_python(tmp_path / "venv")
    kernels = Path(__file__).with_name("kernels")
    image = {"PYTHONPATH": f"{packages}:{ROOT}:{kernels}", "SGLANG_PLUGINS": "another"}

    class Stock(PlainSglang):
        command = (interpreter, *PlainSglang.command[1:])
        environment = stock.injected(stock.fill_volume(tmp_path / "library"), **image)

    with new_job() as job:
        job.trainer.start("qwen3")
        job.next_version()
        with Stock(job.next_version()[1], job, flags=["--tp-size=1"], dummy=False) as server:
            server.wait_until_up()
            cold = server.generate(3)
            for version in (1, 2):
                job.trainer.publish(version)
                job.wait_until("serving", version)
                assert (server.generate(3) == cold) == (version == 2)
