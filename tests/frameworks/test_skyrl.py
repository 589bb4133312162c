from pathlib import Path

import pytest

import kuberefit
from tests.frameworks.ranks import TrainerRanks
from tests.frameworks.test_vllm_trainer import leaves_and_returns_to_the_cold_load
from tests.real_engines.ranks import ROOT

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    python = ROOT / ".tools/skyrl/bin/python"
    with TrainerRanks(python, "skyrl_trainer", tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


def test_its_worker_refits_a_server_exactly_from_shards_in_bf16(ranks, checkpoint, plain):
    ranks.start(checkpoint, plain.url, rendezvous=plain.rendezvous)
    leaves_and_returns_to_the_cold_load(ranks, plain)
    assert ranks.gathered() == [0, 0]
    with kuberefit.Client(plain.rendezvous) as client:
        (replica,) = client.status().replicas
    assert replica.last_refit.needed_bytes < Path(checkpoint, "model.safetensors").stat().st_size


def test_one_setting_gives_its_servers_the_backend(ranks, checkpoint):
    assert ranks.backend_from_the_command_line(checkpoint) == [{"backend": "kuberefit"}] * 2


def test_another_backend_in_its_config_is_refused(ranks, checkpoint):
    setting = "generator.inference_engine.weight_sync_backend"
    errors = ranks.error_of("start", checkpoint, "", f"{setting}=sharded_rdt")
    assert all(error.startswith("RefitError") and setting in error for error in errors)
