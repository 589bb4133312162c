from tests.real_engines.architectures import SGLANG
from tests.real_engines.loader_checks import LoaderChecks, refit


class TestSglang(LoaderChecks):
    name, architectures, online_fp8 = "sglang", SGLANG, "fp8"

    def test_experts_that_moved_after_the_capture_land_in_their_new_slots(self, job, ranks):
        job.trainer.start("qwen3_moe")
        ranks.place_experts([[0, 1, 2, 3]] * 2)
        refit(job, ranks, expert_parallel=True)
        version, folder = job.publish()
        job.wait_until("staged", version)
        unmoved = ranks.cold(folder)
        ranks.place_experts([[3, 1, 0, 2], [2, 3, 1, 0]])
        ranks.update(version)
        assert ranks.digests() == ranks.cold(folder) != unmoved
        ranks.place_experts(None)
