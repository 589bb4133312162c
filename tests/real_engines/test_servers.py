"""The engines' own servers at TP 2, refitted by a sidecar while they serve."""

from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from kuberefit.v1.fleet_pb2 import Policy
from tests.real_engines.job import eventually, new_job
from tests.real_engines.ranks import Ranks, python
from tests.real_engines.servers import PROMPT, Answer, Sglang, Vllm

pytestmark = pytest.mark.timeout(1200)


def set_policy(pod, **fields):
    pod.job.connection.set_policy(Policy(engine=pod.server.name, **fields))


def refit(pod, sparse=False):
    version, folder = pod.job.publish(sparse)
    pod.job.wait_until("serving", version)
    assert pod.server.label() == str(version)
    return folder


class Engine:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls):
        with new_job() as job:
            job.trainer.start("qwen3")
            with cls.server(job.next_version()[1], job) as server:
                server.wait_until_up()
                yield SimpleNamespace(job=job, server=server)

    @pytest.fixture
    def pod(self, started):
        set_policy(started)
        return started

    def test_a_whole_refit_and_a_patch_drop_no_request_and_it_answers_as_a_cold_start(self, pod):
        assert not pod.job.ready()
        with pod.server.traffic() as answers:
            for sparse in (False, True):
                folder = refit(pod, sparse)
                count = len(answers)
                eventually(lambda count=count: len(answers) > count + 2)
        assert [a for a in answers if not isinstance(a, Answer) or len(a.tokens) != 12] == []
        assert len({tuple(answer.logprobs) for answer in answers}) >= 3
        patch = pod.job.client.status().replicas[0].last_refit
        assert (patch.install_path, patch.install_reason) == ("patch", "")
        assert patch.wire_bytes < 0.02 * patch.needed_bytes
        assert pod.job.ready()
        with self.server(folder) as cold:
            cold.wait_until_up()
            # The traffic has filled the cache in batches of other shapes, which round differently.
            pod.server.call(pod.server.flush_route)
            assert pod.server.generate() == cold.generate()
        refit(pod, sparse=True)
        first_answer = pod.server.generate()
        pod.server.call(pod.server.flush_route)
        assert pod.server.generate() == first_answer, "it has answered from the old version's cache"

    def test_after_sleep_it_is_not_ready_until_the_same_version_is_back(self, pod):
        refit(pod)
        answer, version = pod.server.generate(), pod.server.label()
        pod.server.sleep()
        eventually(lambda: not pod.job.ready())
        pod.server.wake()
        eventually(pod.job.ready)
        assert (pod.server.generate(), pod.server.label()) == (answer, version)

    def test_the_prefix_cache_outlives_its_version_if_the_job_asks(self, pod):
        refit(pod)
        pod.server.generate(2)
        set_policy(pod, keep_cache=True)
        refit(pod)
        from_the_old_cache = pod.server.generate(2)
        assert pod.server.generate(2) == from_the_old_cache
        pod.server.call(pod.server.flush_route)
        pod.server.generate(2)
        assert pod.server.generate(2) != from_the_old_cache

    @pytest.mark.parametrize("in_flight", ["Keep", "Wait", "Abort"])
    def test_in_flight_decides_what_becomes_of_a_running_request(self, pod, in_flight):
        refit(pod)
        undisturbed = pod.server.generate(self.long)
        set_policy(pod, in_flight=in_flight, manual_install=True)
        version, _ = pod.job.publish()
        pod.job.wait_until("staged", version)
        assert pod.server.label() != str(version)
        with ThreadPoolExecutor() as pool:
            running = pool.submit(pod.server.generate, self.long)
            pod.server.generate(2)
            set_policy(pod, in_flight=in_flight)
            pod.job.wait_until("serving", version)
        answer = running.result()
        assert answer.finish == ("abort" if in_flight == "Abort" else "length")
        assert (answer.tokens == undisturbed.tokens) == (in_flight == "Wait")


class TestVllm(Engine):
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
        pod.server.call("/start_weight_update")  # As if a sidecar had died after this call.
        set_policy(pod)
        eventually(pod.job.ready)
        pod.job.wait_until("serving", version)
        assert pod.server.label() == str(version)
        assert len(pod.server.generate().tokens) == 12

    def test_a_mistaken_update_says_that_the_weights_are_untouched(self, pod):
        pod.server.call("/start_weight_update")
        pod.server.call("/update_weights", update_info={"versoin": 3})
        with pytest.raises(HTTPError) as caught:
            pod.server.call("/finish_weight_update")
        assert "kept the weights" in caught.value.read().decode()

    @pytest.mark.parametrize(
        ("route", "status"),
        [("/weight_info", 403), ("/server_info/", 403), ("/is_sleeping", 403), ("/health", 200)],
    )
    def test_dev_routes_are_closed_to_other_addresses(self, pod, route, status):
        other = HTTPConnection("127.0.0.1", pod.server.port, 30, source_address=("127.0.0.2", 0))
        other.request("GET", route)
        assert other.getresponse().status == status
        other.close()

    def test_an_offline_engine_in_the_same_pod_installs_when_it_is_asked(self, pod):
        job = pod.job
        environment = job.environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        with Ranks(python("vllm"), "vllm_offline", 1, job.folder, **environment) as offline:
            offline.start(job.next_version()[1])
            for _ in range(2):
                version, _ = job.publish()
                offline.install(version)
                job.client.wait(version, 180, min_replicas=2)
                assert offline.generate(PROMPT, 3) == [pod.server.generate(3).tokens]


class TestSglang(Engine):
    server, long = Sglang, 150


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_in_direct_mode_the_ranks_pull_and_the_sidecar_still_pauses_and_gates(kind):
    with new_job() as job:
        job.trainer.start("qwen3")
        with kind(job.next_version()[1], job) as server:
            pod = SimpleNamespace(job=job, server=server)
            set_policy(pod, mode="Direct")
            server.wait_until_up()
            assert not job.ready()
            for sparse in (False, True):
                folder = refit(pod, sparse)
            assert job.ready()
            patch = job.client.status().replicas[0].last_refit
            assert patch.install_path == "patch"
            # The sidecar has pulled the patches alone.
            assert 0 < job.pulled_bytes() < 0.05 * patch.needed_bytes
            with kind(folder) as cold:
                cold.wait_until_up()
                assert server.generate() == cold.generate()
