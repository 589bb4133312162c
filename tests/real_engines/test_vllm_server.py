import os
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

import kuberefit
from kuberefit.agent.drivers import StillServing
from kuberefit.errors import InstallFailed
from kuberefit.net import STATE, WHOLE
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.v1.fleet_pb2 import Commit, Policy
from tests.real_engines.job import Job, eventually, new_job
from tests.real_engines.ranks import Ranks, python
from tests.real_engines.server import PROMPT, Answer
from tests.real_engines.server_checks import (
    ServerChecks,
    check_adapter_labels,
    check_direct_mode,
    refit,
    set_policy,
)
from tests.real_engines.tenant_checks import GUEST, check_a_tenant_comes_and_goes
from tests.real_engines.vllm_server import RELEASE, Vllm
from tests.support.buckets import Seaweed


class TestVllm(ServerChecks):
    server, long = Vllm, 60

    def test_an_install_that_fails_on_one_rank_is_made_whole(self, pod):
        refit(pod)
        set_policy(pod, manual_install=True)
        version, _ = pod.job.publish()
        pod.server.call("/collective_rpc", method="break_next_install", args=["0"])
        pod.server.call("/pause?mode=keep")
        pod.server.call("/start_weight_update")
        pod.server.call("/update_weights", update_info={"version": version})
        with pytest.raises(HTTPError) as caught:
            pod.server.call("/finish_weight_update")
        assert "must not serve" in caught.value.read().decode()
        eventually(lambda: not pod.job.ready())
        pod.server.call("/resume")
        pod.server.assert_refuses("refitted: default")
        pod.server.call("/health", "GET")
        pod.server.call("/start_weight_update")  # As if a sidecar had died after this call.
        set_policy(pod)
        eventually(pod.job.ready)
        pod.job.wait_until("serving", version)
        assert pod.server.label() == str(version)
        assert len(pod.server.generate().tokens) == 12

    def test_an_update_with_no_pause_drops_the_old_versions_cache(self, pod):
        def update():
            version, _ = pod.job.publish()
            pod.server.call("/start_weight_update")
            pod.server.call("/update_weights", update_info={"version": version})
            pod.server.call("/finish_weight_update")

        refit(pod)
        set_policy(pod, manual_install=True)
        with pod.server.traffic() as answers:
            update()
        assert [a for a in answers if not isinstance(a, Answer) or len(a.tokens) != 12] == []
        update()
        first = pod.server.generate(2)
        pod.server.call(pod.server.flush_route)
        assert first == pod.server.generate(2)

    def test_a_mistaken_update_says_that_the_weights_are_untouched(self, pod):
        pod.server.call("/start_weight_update")
        pod.server.call("/update_weights", update_info={"versoin": 3})
        with pytest.raises(HTTPError) as caught:
            pod.server.call("/finish_weight_update")
        assert "kept the weights" in caught.value.read().decode()

    def test_dev_routes_are_closed_to_other_addresses_without_the_jobs_credential(self, pod):
        def status(route, shown=""):
            other = HTTPConnection("127.0.0.1", pod.server.port, 30, ("127.0.0.2", 0))
            with closing(other):
                other.request("GET", route, headers={"Authorization": f"Bearer {shown}"})
                return other.getresponse().status

        routes = "/is_paused", "/server_info/", "/is_sleeping", "/health"
        assert [status(route) for route in routes] == [403, 403, 403, 200]
        address = Address.parse(pod.job.address)
        assert status("/is_paused", address.limited_to(Access.READ).token) == 403
        assert status("/is_paused", address.limited_to(Access.PUBLISH).reveal()) == 200

    def test_an_offline_engine_in_the_same_pod_installs_when_it_is_asked(self, pod):
        job = pod.job
        environment = job.environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        with Ranks(python("vllm"), "vllm_offline", 1, job.folder, **environment) as offline:
            offline.start(job.next_version()[1])
            assert offline.generate(PROMPT, 3) == [[]]
            for _ in range(2):
                version, _ = job.publish()
                offline.install(version)
                job.client.wait(version, 180, min_replicas=2)
                assert offline.generate(PROMPT, 3) == [pod.server.generate(3).tokens]


@pytest.mark.timeout(1200)
def test_a_server_whose_data_parallel_engines_hold_two_versions_stays_paused():
    def whole():
        return [rank[WHOLE] for rank in server.call("/collective_rpc", method=STATE)["results"]]

    flags = ["--tensor-parallel-size=1", "--data-parallel-size=2"]
    with new_job() as job:
        job.trainer.start("qwen3")
        with Vllm(job.next_version()[1], job, flags=flags) as server:
            server.wait_until_up()
            driver, policy = job.driver(), Policy()
            driver.install([Commit(version=job.publish()[0])], policy, 180).check()
            server.call("/collective_rpc", method="refuse_next_install", args=["0"])
            commit = Commit(version=job.publish()[0])
            with pytest.raises(InstallFailed, match="refused this install") as caught:
                driver.install([commit], policy, 180).check()
            assert not isinstance(caught.value, StillServing)
            assert (whole(), server.call("/is_paused", "GET")) == ([False] * 2, {"is_paused": True})
            driver.install([commit], policy, 180).check()
            assert (whole(), server.call("/is_paused", "GET")) == ([True] * 2, {"is_paused": False})
            job.wait_until("serving", commit.version)


@pytest.mark.timeout(1200)
def test_a_pushed_checkpoint_drops_no_request_and_is_served_as_from_disk():
    def push(folder):
        command = [sys.executable, "-m", "kuberefit", "push", folder]
        subprocess.run(command, env=os.environ | job.environment, check=True)

    with new_job() as job:
        job.trainer.start("qwen3")
        first, second = (job.next_version()[1] for _ in range(2))
        job.trainer.stop()
        with Vllm(first, job) as server:
            set_policy(SimpleNamespace(job=job, server=server))
            server.wait_until_up()
            push(first)
            with server.traffic() as answers:
                eventually(lambda: answers)
                push(second)
                assert server.label() == "2"
                count = len(answers)
                eventually(lambda: len(answers) > count + 2)
            assert [a for a in answers if not isinstance(a, Answer) or len(a.tokens) != 12] == []
            assert answers[0].logprobs != answers[-1].logprobs
            with Vllm(second) as cold:
                cold.wait_until_up()
                server.call(server.flush_route)
                assert server.generate() == cold.generate()


@pytest.mark.timeout(1200)
def test_an_fp8_server_takes_a_bf16_trainers_steps_as_patches_and_answers_as_on_the_export():
    with new_job() as job, ExitStack() as stack:
        store, exported = job.folder / "store", str(job.folder / "exported")
        command = [sys.executable, "-m", "kuberefit"]
        storing = subprocess.Popen([*command, "store", store, f"--rendezvous={job.address}"])
        stack.enter_context(storing)
        stack.callback(storing.terminate)
        job.trainer.start_setup("dense_fp8")
        checkpoint = job.next_version()[1]
        job.trainer.publish_like(checkpoint)
        server = stack.enter_context(Vllm(checkpoint, job, dummy=False))
        pod = SimpleNamespace(job=job, server=server)
        set_policy(pod)
        server.wait_until_up()
        refit(pod)
        refit(pod, "scales")  # A new scale changes all the codes of its block, so those go whole.
        answers = [server.generate(3)]
        for _ in range(3):
            refit(pod, sparse=True)
            last = job.client.status().replicas[0].last_refit
            assert (last.install_path, last.install_reason) == ("patch", "")
            answers.append(server.generate(3))
        assert len({tuple(answer.logprobs) for answer in answers}) == 4
        job.trainer.stop()  # This waits until the store has the last version.
        subprocess.run([*command, "export", store, exported], check=True)
        with Vllm(exported) as cold:
            cold.wait_until_up()
            server.call(server.flush_route)
            assert server.generate() == cold.generate()


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("place", ["bucket", "folder"])
def test_a_server_of_a_following_job_takes_steps_as_patches_and_answers_as_from_disk(place):
    def run_store(address, *flags):
        command = [sys.executable, "-m", "kuberefit", "store", url, f"--rendezvous={address}"]
        store = stack.enter_context(subprocess.Popen([*command, *flags], env=os.environ | keys))
        stack.callback(store.terminate)

    with ExitStack() as stack:
        s3 = stack.enter_context(Seaweed()).start() if place == "bucket" else None
        home = stack.enter_context(kuberefit.Rendezvous()).address
        job, client = Job(stack, home), stack.enter_context(kuberefit.Client(home))
        url, keys = (s3.url(), s3.environment()) if s3 else (job.folder / "store", {})
        run_store(home)
        run_store(job.address, "--follow")
        job.trainer.start("qwen3")
        server = stack.enter_context(Vllm(job.next_version()[1], job))
        set_policy(SimpleNamespace(job=job, server=server))
        server.wait_until_up()
        for step in range(5):
            version, folder = job.publish(sparse=step > 0)
            (report,) = client.wait(version, 180).reports.values()
            assert server.label() == str(version)
        assert (report.install_path, report.install_reason) == ("patch", "")
        assert report.wire_bytes < 0.1 * report.needed_bytes
        with Vllm(folder) as cold:
            cold.wait_until_up()
            assert server.generate() == cold.generate()


@pytest.mark.timeout(1200)
def test_a_server_answers_under_an_adapters_name_as_it_does_from_disk():
    def publish(name, version):
        return trainer.publish(name, version, str(job.folder / f"{name}-{version}"))[0]

    def answer(model):
        return server.generate(3, model=model)

    with new_job() as job, job.adapter_trainer() as trainer:
        job.trainer.start("qwen3")
        version, base = job.publish()
        names = "math", "code", GUEST
        trainer.start(base, {name: {"target_modules": "all-linear"} for name in names})
        flags = ["--enable-lora", "--max-loras=2", f"--lora-modules=disk={publish('math', 11)}"]
        if RELEASE == (0, 24):  # Its own LoRA layers cannot run on several CPU ranks.
            flags.append("--tensor-parallel-size=1")
        with Vllm(base, job, flags=flags) as server:
            pod = SimpleNamespace(job=job, server=server)
            set_policy(pod)
            server.wait_until_up()
            job.wait_until("serving", version)
            publish("code", 11)
            for name in ("math", "code"):
                job.wait_until("serving", 11, name)
            listed = {model["id"] for model in server.call("/v1/models", "GET")["data"]}
            assert listed == {base, "disk", "math", "code"}
            old = answer("math")
            assert answer(base) != answer("disk") == old != answer("code")

            publish("math", 12)
            job.wait_until("serving", 12, "math")
            new = answer("math")
            server.call(server.flush_route)
            assert old != new == answer("math"), "it has answered from the old version's cache"
            assert server.label() == str(job.version)
            if RELEASE >= (0, 35):
                check_adapter_labels(pod, base, lambda: publish("math", 13), 12)
            check_a_tenant_comes_and_goes(job, server, trainer, [base, "code"])
            server.call(server.flush_route)
            new = answer("math")

            server.sleep()
            eventually(lambda: not job.ready())
            server.wake()
            eventually(job.ready)
            assert answer("math") == new

            folder = refit(pod)
            with pytest.raises(HTTPError) as caught:
                answer("math")
            assert not server.says_why or "another base" in caught.value.read().decode()
            assert len(answer(base).tokens) == 3 and job.ready()
            trainer.rebase(folder)
            publish("math", 14)
            job.wait_until("serving", 14, "math")
            assert len(answer("math").tokens) == 3


@pytest.mark.timeout(1200)
def test_in_direct_mode_the_ranks_pull_and_the_sidecar_still_pauses_and_gates():
    check_direct_mode(Vllm)
