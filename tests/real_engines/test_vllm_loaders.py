import pytest

from tests.real_engines.architectures import VLLM
from tests.real_engines.job import free_port
from tests.real_engines.loader_checks import LoaderChecks, refit
from tests.real_engines.ranks import Ranks, python
from tests.real_engines.vllm_server import RELEASE

# 0.24 has no attention for DeepSeek on a CPU, and its own loader fails on gpt-oss in bf16.
ARCHITECTURES = [a for a in VLLM if RELEASE > (0, 24) or a not in ("deepseek_v3", "gpt_oss")]


class TestVllm(LoaderChecks):
    name, online_fp8 = "vllm", "fp8_per_block"
    architectures = ARCHITECTURES
    in_place = RELEASE >= (0, 35)

    def test_a_pipeline_stage_pulls_only_its_layers(self, job, ranks):
        job.trainer.start("qwen3")
        first, second = ranks.needs(refit(job, ranks, pipeline=2))
        assert any("layers.0." in name for name in first)
        assert not any("layers.1." in name for name in first)
        assert not any("layers.0." in name for name in second)

    @pytest.mark.parametrize("last", ["worker", "capture"])
    def test_a_capture_and_the_worker_both_keep_the_config(self, job, ranks, last):
        job.trainer.start("qwen3")
        assert ranks.has_its_config_in_an_overlap(refit(job, ranks), last) == [True, True]

    def test_routing_follows_the_experts_back_to_their_first_slots(self, job, ranks):
        job.trainer.start("mixtral")
        refit(job, ranks, balanced=True)
        ranks.rebalance()
        assert ranks.slots() == [[[1, 2, 3, 0]] * 2] * 2
        version, folder = job.publish(sparse=True)
        ranks.update(version)
        assert ranks.slots() == [[[0, 1, 2, 3]] * 2] * 2
        assert ranks.digests() == ranks.cold(folder)


@pytest.mark.timeout(900)
def test_a_model_that_rewrites_its_config_is_compared_by_the_config_as_given(job, tmp_path):
    """vLLM's Llama 4 turns attn_temperature_tuning off for short contexts."""
    job.trainer.start("llama4_text")
    version, folder = job.publish()
    with Ranks(python("vllm"), "vllm_worker_rank", 1, tmp_path, **job.environment) as worker:
        worker.start(folder)
        worker.install(version)
        assert worker.digests() == worker.cold(folder)


@pytest.mark.timeout(900)
def test_data_parallel_engines_that_share_experts_all_answer_for_an_install(job, tmp_path):
    job.trainer.start("qwen3_moe")
    version, folder = job.publish()
    with Ranks(python("vllm"), "vllm_worker_rank", 2, tmp_path, **job.environment) as engines:
        engines.start(folder, data_parallel_port=free_port())
        engines.install(version)
        engines.refuse_next_install(0)
        version, _ = job.publish()
        for error in engines.error_of_install(version):
            assert "refused this install" in error and "must not serve" in error
        assert engines.whole() == [False, False]
        engines.install(version)
        assert engines.whole() == [True, True]
