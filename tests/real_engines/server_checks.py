"""What each engine's own server must do when a sidecar refits it while it serves."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kuberefit.v1.fleet_pb2 import Policy
from tests.real_engines.cache_checks import check_kv_across_an_install
from tests.real_engines.job import eventually, new_job
from tests.real_engines.server import Answer


def set_policy(pod, **fields):
    pod.job.connection.set_policy(Policy(engine=pod.server.name, **fields))


def refit(pod, sparse=False):
    version, folder = pod.job.publish(sparse)
    pod.job.wait_until("serving", version)
    assert pod.server.label() == str(version)
    return folder


@pytest.mark.timeout(1200)
class ServerChecks:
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

    def test_on_dummy_weights_it_is_healthy_and_refuses_requests_until_its_first_version(self, pod):
        assert not pod.job.ready()
        pod.server.assert_refuses("dummy weights")
        pod.server.call("/health", "GET")
        pod.server.call("/health_generate" if pod.server.in_place else "/health", "GET")
        refit(pod)
        assert len(pod.server.generate().tokens) == 12

    def test_a_whole_refit_and_a_patch_drop_no_request_and_it_answers_as_a_cold_start(self, pod):
        refit(pod)
        with pod.server.traffic() as answers:
            for sparse in (False, True):
                folder = refit(pod, sparse)
                count = len(answers)
                eventually(lambda count=count: len(answers) > count + 2)
        assert [a for a in answers if not isinstance(a, Answer) or len(a.tokens) != 12] == []
        assert len({tuple(answer.logprobs) for answer in answers}) >= 3
        patch = pod.job.client.status().replicas[0].last_refit
        if pod.server.in_place:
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

    @pytest.mark.parametrize("in_flight", ["Continue", "Keep"])
    def test_only_requests_that_continue_use_an_older_versions_kv(self, pod, in_flight):
        check_kv_across_an_install(pod, in_flight)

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


def check_direct_mode(kind):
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


def check_adapter_labels(pod, base, publish_math, version):
    """An install of `math` under running requests cuts only its own completion in two."""
    server, length = pod.server, 300
    label = server.label()
    with ThreadPoolExecutor() as threads:
        running = [threads.submit(server.spans, length, model) for model in ("math", base)]
        assert server.spans(2, "math") == [
            {"version": f"{label};math={version}", "start": 0, "end": 2}
        ]
        publish_math()
        pod.job.wait_until("serving", version + 1, "math")
        (old, new), plain = (each.result() for each in running)
    assert plain == [{"version": label, "start": 0, "end": length}]
    assert [old["version"], new["version"]] == [f"{label};math={version + n}" for n in (0, 1)]
    assert 0 == old["start"] < old["end"] == new["start"] < new["end"] == length
