from http.client import HTTPConnection
from urllib.error import HTTPError

import pytest

from tests.real_engines.job import eventually
from tests.real_engines.ranks import Ranks, python
from tests.real_engines.server import PROMPT
from tests.real_engines.server_checks import ServerChecks, check_direct_mode, refit, set_policy
from tests.real_engines.vllm_server import Vllm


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
        [("/is_paused", 403), ("/server_info/", 403), ("/is_sleeping", 403), ("/health", 200)],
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


@pytest.mark.timeout(1200)
def test_in_direct_mode_the_ranks_pull_and_the_sidecar_still_pauses_and_gates():
    check_direct_mode(Vllm)
