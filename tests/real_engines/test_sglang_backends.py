"""SGLang's real models under the kernels that an H100 and a B200 choose, forced on a CPU."""

import json

import pytest

from kuberefit.v1.fleet_pb2 import Policy
from tests.real_engines.job import new_job
from tests.real_engines.setups import BLOCK_FP8, GPUS, SETUPS
from tests.real_engines.sglang_server import IS_NEWEST, Sglang

# The experts' kernel on an H100. A B200 has TRT-LLM's for all of them.
MARLIN = "gpt_oss_mxfp4", "kimi_int4", "experts_nvfp4"
# Marlin drops the signs of NVFP4's scales. So no digest can read them back, and they go whole.
SHARES = {("experts_nvfp4", "H100"): 0.9}
TP2 = {
    "experts_30b": {"moe_intermediate_size": 320},
    "deepseek_fp8": {"moe_intermediate_size": 256, "num_attention_heads": 4},
    # The ranks get 192 and 160 rows.
    "gpt_oss_mxfp4": {"intermediate_size": 352, "num_key_value_heads": 2},
    "kimi_int4": {"moe_intermediate_size": 512},
}


def assert_cold(ranks, folder):
    for graph, live, cold in zip(
        ranks.read_by_the_graph(), ranks.digests(), ranks.cold(folder), strict=True
    ):
        assert graph == live
        assert live == cold


def start(job, ranks, setup, changes=None, **options):
    """Starts on dummy weights, and installs a first version."""
    job.trainer.start_setup(setup, **changes or {})
    version, folder = job.publish()
    ranks.start(folder, **options)
    ranks.record_graph()
    ranks.update(version)
    assert_cold(ranks, folder)


def step(job, ranks, sparse=True, update="update"):
    """Installs the next version, compares it with a cold load, and returns the refit's report."""
    before = ranks.digests()
    version, folder = job.publish(sparse)
    getattr(ranks, update)(version)
    assert_cold(ranks, folder)
    assert ranks.digests() != before
    job.wait_until("serving", version)
    return job.replica().last_refit


def assert_patched(job, ranks, share=0.98):
    reloads = ranks.whole_reloads()
    refit = step(job, ranks)
    assert refit.patched_bytes >= share * refit.needed_bytes, refit.rewrite_reason
    assert ranks.whole_reloads() == reloads
    assert not any(ranks.unmapped())


@pytest.mark.timeout(900)
class TestForcedBackends:
    # Older releases choose their kernels in other places.
    __test__ = IS_NEWEST

    @pytest.fixture
    def one(self, engines):
        ranks = engines("sglang", 1)
        yield ranks
        ranks.stop()

    @pytest.fixture
    def two(self, engines):
        ranks = engines("sglang", 2)
        yield ranks
        ranks.stop()

    @pytest.mark.parametrize(
        ("setup", "gpu"),
        [(s, gpu) for s in SETUPS for gpu in GPUS if (s, gpu) != ("deepseek_own_fp8", "B200")],
    )
    def test_a_set_up_takes_patches_and_equals_a_cold_load(self, job, one, setup, gpu):
        start(job, one, setup, gpu=gpu)
        if not setup.startswith("dense"):
            kernel = "flashinfer" if gpu == "B200" else "marlin" if setup in MARLIN else "triton"
            assert one.kernel_of_the_experts()[0].startswith(kernel)
        assert_patched(job, one, SHARES.get((setup, gpu), 0.98))
        step(job, one, sparse=False)
        assert_patched(job, one, SHARES.get((setup, gpu), 0.98))

    def test_layers_that_deepgemm_requantises_take_its_path_alone(self, job, one):
        start(job, one, "deepseek_own_fp8", gpu="B200")
        reloads = one.whole_reloads()
        refit = step(job, one)
        (unmapped,) = one.unmapped()
        assert "model.layers.0.mlp.down_proj" in unmapped
        assert "model.layers.1.mlp.experts" not in unmapped
        assert any(name in refit.rewrite_reason for name in unmapped)
        experts = 3 * 4 * 128 * 512
        assert refit.patched_bytes > experts
        step(job, one, sparse=False)
        assert one.whole_reloads() == reloads

    def test_the_users_own_scales_take_patches_under_another_kernel(self, job, one):
        start(job, one, "deepseek_own_fp8", gpu="B200", fp8_gemm_runner_backend="triton")
        assert_patched(job, one)

    @pytest.mark.parametrize(
        ("setup", "gpu", "scale"),
        [
            ("deepseek_fp8", "B200", "self_attn.kv_b_proj.weight_scale_inv"),
            ("gpt_oss_mxfp4", "H100", "mlp.experts.w13_weight_scale"),
            ("kimi_int4", "B200", "mlp.experts.w2_weight_scale"),
            ("experts_nvfp4", "H100", "mlp.experts.w2_weight_scale"),
        ],
    )
    def test_scales_that_change_reach_the_kernels_form(self, job, one, setup, gpu, scale):
        start(job, one, setup, gpu=gpu)
        before, reloads = one.digests()[0][f"model.layers.1.{scale}"], one.whole_reloads()
        step(job, one, sparse="scales")
        assert one.digests()[0][f"model.layers.1.{scale}"] != before
        assert one.whole_reloads() == reloads
        assert_patched(job, one, SHARES.get((setup, gpu), 0.98))

    @pytest.mark.parametrize("gpu", GPUS)
    def test_online_fp8_started_as_before_stays_exact(self, job, one, gpu):
        small = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 1}
        start(job, one, "experts_30b", small, gpu=gpu, quantization="fp8")
        step(job, one)
        assert "model.layers.0.mlp.experts" in one.unmapped()[0]

    @pytest.mark.parametrize(("setup", "gpu"), [("dense_fp8", "B200"), ("experts_fp8", "B200")])
    def test_mxfp8_takes_patches(self, job, one, setup, gpu):
        mxfp8 = BLOCK_FP8 | {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
        start(job, one, setup, {"quantization": mxfp8}, gpu=gpu)
        assert_patched(job, one)
        step(job, one, sparse="scales")

    def test_a_base_under_loras_wrappers_takes_patches(self, job, one):
        start(job, one, "dense_fp8", gpu="B200", lora=["qkv_proj", "o_proj", "down_proj"])
        assert_patched(job, one)

    @pytest.mark.parametrize(("setup", "gpu"), [("gpt_oss_mxfp4", "B200"), ("kimi_int4", "H100")])
    def test_patches_go_on_after_a_session_and_after_memory_was_released(
        self, job, one, setup, gpu
    ):
        start(job, one, setup, gpu=gpu)
        assert_patched(job, one)
        step(job, one, sparse="scales", update="update_in_a_session")
        step(job, one)
        assert_patched(job, one)
        one.discard_weights()
        step(job, one)
        assert_patched(job, one)

    @pytest.mark.parametrize("setup", TP2)
    def test_two_ranks_take_patches(self, job, two, setup):
        start(job, two, setup, TP2[setup], gpu="B200")
        assert_patched(job, two)

    def test_rebalanced_experts_take_patches_in_their_new_slots(self, job, two):
        two.place_experts([[0, 1, 2, 3]] * 2)
        try:
            start(job, two, "experts_30b", gpu="B200", expert_parallel=True)
            assert_patched(job, two)
            two.place_experts([[3, 1, 0, 2], [2, 3, 1, 0]])
            step(job, two)
            assert_patched(job, two)
        finally:
            two.place_experts(None)


if IS_NEWEST:

    @pytest.mark.timeout(1200)
    def test_a_server_with_a_bf16_folder_and_an_fp8_config_answers_as_a_cold_start(monkeypatch):
        monkeypatch.setenv("KUBEREFIT_TEST_FP8_AS_ON", "B200")
        override = json.dumps({"quantization_config": BLOCK_FP8})
        with new_job() as job:
            job.trainer.start("qwen3", **SETUPS["dense_fp8"].small)
            bf16 = job.next_version()[1]
            job.trainer.start_setup("dense_fp8")
            job.connection.set_policy(Policy(engine="sglang"))
            flags = ["--tp-size=1", f"--json-model-override-args={override}"]
            with Sglang(bf16, job, flags=flags) as server:
                server.wait_until_up()
                answers = []
                for sparse in (False, "scales", True):
                    version, folder = job.publish(sparse)
                    job.wait_until("serving", version)
                    answers.append(server.generate())
                assert job.client.status().replicas[0].last_refit.install_path == "patch"
            with Sglang(folder, flags=flags[:1]) as cold:
                cold.wait_until_up()
                assert cold.generate() == answers[2] != answers[1]
