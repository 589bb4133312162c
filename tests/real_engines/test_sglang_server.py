import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from kuberefit.agent.drivers import StillServing
from kuberefit.errors import InstallFailed
from kuberefit.v1.fleet_pb2 import Commit, Policy
from tests.real_engines.following import check_restart_second_pin_and_push, in_job, running
from tests.real_engines.job import eventually, new_job
from tests.real_engines.ranks import Ranks
from tests.real_engines.server_checks import (
    ServerChecks,
    check_adapter_labels,
    check_direct_mode,
    refit,
    set_policy,
)
from tests.real_engines.sglang_server import IS_NEWEST, PlainSglang, Sglang
from tests.real_engines.tenant_checks import GUEST, check_a_tenant_comes_and_goes

LORA = [
    "--enable-lora",
    "--max-lora-rank=8",
    "--lora-target-modules=all",
    "--lora-backend=torch_native",
    "--served-model-name=base",
]
ADAPTERS = {
    "math": {"r": 8, "lora_alpha": 8, "target_modules": "all-linear"},
    "code": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
}


class TestSglang(ServerChecks):
    server, long = Sglang, 150

    if IS_NEWEST:

        def test_half_written_it_ends_its_requests_when_resumed_and_is_made_whole(self, pod):
            server = pod.server
            refit(pod)
            answer = server.generate()
            set_policy(pod, manual_install=True)
            with ThreadPoolExecutor() as pool:
                running = pool.submit(server.generate, self.long)
                server.generate(2)
                server.call("/pause_generation", mode="in_place")
                server.call("/begin_weight_update", selector="target")
                with pytest.raises(HTTPError, match="400"):
                    server.call("/end_weight_update")
                server.call("/continue_generation", torch_empty_cache=False)
            with pytest.raises(HTTPError, match="503"):
                running.result()
            server.assert_refuses("refitted: default")
            eventually(lambda: not pod.job.ready())
            set_policy(pod)
            eventually(pod.job.ready)
            assert server.generate().tokens == answer.tokens


@pytest.mark.timeout(1200)
def test_a_failure_in_a_later_pipeline_stage_is_the_whole_servers(tmp_path):
    broken = tmp_path / "broken"
    with new_job() as job:
        job.trainer.start("qwen3")
        job.environment["KUBEREFIT_TEST_BREAK_LAST_RANK_WHILE"] = str(broken)
        with Sglang(job.next_version()[1], job, flags=["--tp-size=1", "--pp-size=2"]) as server:
            server.wait_until_up()
            driver = job.driver()
            driver.install([Commit(version=job.publish()[0])], Policy(), 180).check()
            first = server.generate()
            broken.touch()
            commit = Commit(version=job.publish()[0])
            with pytest.raises(InstallFailed, match="broke this install") as caught:
                driver.install([commit], Policy(), 180).check()
            assert not isinstance(caught.value, StillServing)
            server.call("/continue_generation", torch_empty_cache=False)
            server.assert_refuses("refitted: default")
            broken.unlink()
            driver.install([commit], Policy(), 180).check()
            assert server.generate().logprobs != first.logprobs


@pytest.mark.timeout(1800)
def test_with_no_flag_and_no_sidecar_it_follows_a_restart_a_pin_and_a_push(tmp_path):
    address, checkpoint = tmp_path / "job.address", str(tmp_path / "checkpoint")
    job = in_job(address)
    with ExitStack() as stack:
        stack.enter_context(running(address, "rendezvous"))
        eventually(address.exists)
        stack.enter_context(running(address, "store", tmp_path / "store"))
        trainer = Ranks(sys.executable, "trainer", 1, tmp_path, **job.environment)
        stack.enter_context(trainer).start("qwen3")
        trainer.save(1, checkpoint)
        first = stack.enter_context(PlainSglang(checkpoint, job, dummy=False))
        first.wait_until_up()
        cold = first.generate(3)
        for version in (1, 2):
            trainer.publish(version)
            trainer.wait(version)
        trainer.stop()
        check_restart_second_pin_and_push(PlainSglang, first, address, checkpoint, cold)


# Nothing in direct mode depends on the release, and it starts two more servers.
if IS_NEWEST:

    @pytest.mark.timeout(1200)
    def test_in_direct_mode_the_ranks_pull_and_the_sidecar_still_pauses_and_gates():
        check_direct_mode(Sglang)


@pytest.mark.timeout(1200)
def test_adapters_answer_under_their_names_as_those_from_disk_do():
    with new_job() as job, job.adapter_trainer() as trainer:
        job.trainer.start("qwen3")
        _, base = job.next_version()
        with Sglang(base, job, flags=LORA, dummy=False) as server:
            job.connection.set_policy(Policy(engine="sglang"))
            trainer.start(base, ADAPTERS | {GUEST: ADAPTERS["math"]})
            server.wait_until_up()

            def publish(name, version):
                """Returns the name under which the same adapter is served from disk."""
                folder, cold = (
                    trainer.publish(name, version, f"{base}/{version}")[0],
                    f"{name}{version}",
                )
                server.call("/load_lora_adapter", lora_name=cold, lora_path=folder)
                return cold

            def fresh(adapter=None):
                server.call(server.flush_route)
                return server.generate(4, adapter)

            label, plain = server.label(), fresh()
            for name in ADAPTERS:
                cold = publish(name, 1)
                job.wait_until("serving", 1, name)
                assert fresh(name) == fresh(cold) != plain
            eventually(job.ready)
            code, first = fresh("code"), fresh("math")

            # The first version's prefix is in the cache.
            cold = publish("math", 2)
            job.wait_until("serving", 2, "math")
            assert server.generate(4, "math") == fresh(cold) != first
            assert (fresh("code"), fresh(), server.label()) == (code, plain, label)
            models = server.call("/v1/models", "GET")["data"]
            assert {"base", "math", "code"} <= {model["id"] for model in models}
            one_token = {"input_ids": [3], "sampling_params": {"max_new_tokens": 1}}
            info = server.call("/generate", lora_path="math", **one_token)["meta_info"]
            assert info["weight_version"] == f"{label};math=2"
            if IS_NEWEST:
                pod = SimpleNamespace(job=job, server=server)
                check_adapter_labels(pod, None, lambda: publish("math", 3), 2)
            check_a_tenant_comes_and_goes(job, server, trainer, [None, "code"])

            job.connection.set_policy(Policy(engine="sglang", manual_install=True))
            cold = publish("math", 4)
            job.wait_until("staged", 4, "math")
            install = {"model_path": "", "load_format": "kuberefit", "flush_cache": False}
            with pytest.raises(HTTPError, match="400"):
                server.call("/update_weights_from_disk", **install, manifest={"name": 7})
            with ThreadPoolExecutor() as pool:
                running = pool.submit(server.generate, 60, "math")
                server.generate(2)
                server.call("/pause_generation", mode="in_place")
                server.call("/update_weights_from_disk", **install, manifest={"name": "math"})
                server.call("/continue_generation", torch_empty_cache=False)
            assert running.result().finish == "length"
            third = fresh("math")
            assert third == fresh(cold)

            job.connection.set_policy(Policy(engine="sglang"))
            server.call("/unload_lora_adapter", lora_name="code")
            eventually(
                lambda: "code" in {m["id"] for m in server.call("/v1/models", "GET")["data"]}
            )
            server.call("/release_memory_occupation")
            eventually(lambda: not job.ready())
            server.wake()
            eventually(job.ready)
            assert (fresh("code"), fresh("math")) == (code, third)

            job.connection.set_policy(Policy(engine="sglang", manual_install=True))
            version, folder = job.publish()
            job.wait_until("staged", version)
            with ThreadPoolExecutor() as pool:
                kept, ended = (pool.submit(server.generate, 150, each) for each in (None, "math"))
                server.generate(2)
                server.call("/pause_generation", mode="retract")
                job.connection.set_policy(Policy(engine="sglang"))
                job.wait_until("serving", version)
            assert (kept.result().finish, ended.result().finish) == ("length", "abort")
            with pytest.raises(HTTPError, match="503"):
                fresh("math")
            assert job.ready()
            trainer.rebase(folder)
            cold = publish("math", 5)
            job.wait_until("serving", 5, "math")
            assert fresh("math") == fresh(cold)
