"""verl 0.9.1 with the back end `kuberefit` refits a real engine at TP 2 from two FSDP2 ranks."""

import re
import secrets
import tempfile

import pytest

from tests.real_engines.ranks import ROOT, Ranks, python

pytestmark = pytest.mark.timeout(1500)

ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "RAY_AUTH_TOKEN": secrets.token_hex(),  # Or it would save one in the home folder.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then stays on loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "VERL_ENGINE_DEVICE": "cuda",
    "VERL_PLATFORM": "cpu",
    "VERL_USE_EXTERNAL_MODULES": "tests.frameworks.verl_cpu",
}


@pytest.fixture(scope="module")
def folder(setup):
    with tempfile.TemporaryDirectory() as folder:
        yield folder


SETUPS = ["vllm", "vllm-fp8", "sglang", "sglang-fp8"]
on_vllm = pytest.mark.parametrize("setup", SETUPS[:1], indirect=True)


@pytest.fixture(scope="module")
def setup(request):
    return request.param.removesuffix("-fp8"), request.param.endswith("-fp8")


@pytest.fixture(scope="module")
def verl(folder, setup):
    interpreter = ROOT / f".tools/{'verl' if setup[0] == 'vllm' else 'verl-sglang'}/bin/python"
    with Ranks(interpreter, "tests.frameworks.verl_driver", 1, folder, **ENVIRONMENT) as driver:
        try:
            driver.start_trainer(f"{folder}/start", *setup)
            driver.start_engine()
            yield driver
        finally:
            driver.stop()


@pytest.fixture(scope="module")
def sync(verl, folder, setup):
    """Syncs a step, and holds the engine's parameters equal to those of a cold load."""
    options = {"HF_HUB_OFFLINE": "1", "KUBEREFIT_TEST_ROLLOUT": setup[0]}
    with Ranks(python(setup[0]), "tests.frameworks.verl_cold", 2, folder, **options) as cold:

        def sync(step, **options):
            checkpoint = tempfile.mkdtemp(dir=folder)
            (result,) = verl.sync(step, checkpoint, **options)
            expected = cold.load(checkpoint)
            for found, loaded in zip(result["digests"], expected, strict=True):
                assert found and found == {name: loaded[name] for name in found}
            assert result["answer"][1] == step
            return result

        yield sync


@pytest.mark.parametrize("setup", SETUPS, indirect=True)
def test_three_steps_are_staged_from_shards_while_the_engine_serves_and_are_exact(verl, sync):
    assert sync(1)["gathers"] == 0
    for step in (2, 3):
        (before,) = verl.generate()
        result = sync(step)
        assert [replica["state"] for replica in result["at_the_pause"]] == ["staged"]
        assert result["last_answer"][1] == before[1] and result["answer"][0] != before[0]
        assert result["gathers"] == 0
    refit = result["replicas"][0]["last_refit"]
    assert 0 < refit["wire_bytes"] < 0.05 * refit["needed_bytes"]
    assert refit["version"] == 3
    metrics = result["metrics"]
    assert 0 < metrics["kuberefit/pause_seconds"] < metrics["kuberefit/sync_seconds"]
    assert metrics["kuberefit/wire_bytes"] == refit["wire_bytes"]
    assert metrics["kuberefit/changed_share"] == pytest.approx(0.005, rel=0.2)


@on_vllm
def test_a_step_can_be_synced_twice_and_again_by_a_restarted_trainer(verl, sync):
    assert [sync(4)["replicas"][0]["version"] for _ in range(2)] == [4, 4]
    verl.restart_trainer()
    sync(2)


@on_vllm
def test_an_engine_that_verl_loads_itself_gets_whole_tensors(verl, sync):
    verl.restart_trainer()
    verl.share_gpus(True)
    first, second = sync(5), sync(6)
    verl.share_gpus(False)
    assert "because the engine shares its GPUs" in first["logged"][0] and not second["logged"]
    assert second["gathers"] == 0 and "kuberefit/stage_seconds" not in second["metrics"]


@on_vllm
def test_a_manager_with_verls_own_order_sends_gathered_tensors(verl, sync):
    verl.restart_trainer()
    for step in (7, 8):
        assert sync(step, own_order=True)["gathers"]


@on_vllm
def test_the_manuals_actors_run_on_this_ray(verl):
    page = (ROOT / "docs/frameworks.md").read_text()
    (code,) = re.findall(r"## Ray\n.*?```python\n(.*?)```", page, re.S)
    assert "version=1" in verl.run_as_a_program(code)[0]
