"""Servers that the tests share. Each starts cold on one checkpoint, which is the right answer."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kuberefit
from kuberefit.v1.fleet_pb2 import Policy
from tests.frameworks.ranks import OFFLINE, VOCABULARY
from tests.real_engines.architectures import CONFIGS
from tests.real_engines.job import new_job
from tests.real_engines.vllm_server import Vllm

FLAGS = [
    "--tensor-parallel-size=1",
    "--max-num-seqs=16",
    "--logprobs-mode=processed_logprobs",
    "--worker-extension-cls=tests.frameworks.worker.Digests",
]
# /server_info lists the environment's packages, and with no pip there it needs uv.
WITH_UV = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


class Server(Vllm):
    def digests(self):
        return self.call("/collective_rpc", method="digests")["results"]

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def serving(checkpoint, rendezvous, agent, *flags):
    job = SimpleNamespace(environment=OFFLINE | WITH_UV | {"KUBEREFIT_RENDEZVOUS": agent})
    with Server(checkpoint, job, flags=[*FLAGS, *flags], dummy=False) as server:
        server.wait_until_up()
        server.rendezvous, server.cold = rendezvous, server.digests()
        yield server


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3", **CONFIGS["qwen3"] | {"vocab_size": VOCABULARY})
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def plain(checkpoint):
    """`vllm serve` with the flag, dev mode and no spec, so that its trainer installs."""
    with kuberefit.Rendezvous() as at, serving(checkpoint, at.address, at.address) as server:
        yield server


@pytest.fixture(scope="session")
def with_lora(checkpoint):
    with (
        kuberefit.Rendezvous() as at,
        serving(checkpoint, at.address, at.address, "--enable-lora") as server,
    ):
        yield server


@pytest.fixture(scope="session")
def pod(checkpoint):
    with new_job() as job, serving(checkpoint, job.address, f"unix://{job.socket}") as server:
        yield job, server


@pytest.fixture
def automatic(pod):
    job, server = pod
    job.connection.set_policy(Policy(engine="vllm"))
    return server


@pytest.fixture
def manual(pod):
    job, server = pod
    job.connection.set_policy(Policy(engine="vllm", manual_install=True))
    return server


@pytest.fixture
def server(request):
    return request.getfixturevalue(request.param)
