"""Steps arrive as patches in the layouts of an H100's and a B200's kernels, and are exact."""

import pytest

from tests.real_engines.loader_checks import patched_share, refit
from tests.real_engines.setups import GPUS, SETUPS
from tests.real_engines.vllm_server import RELEASE

# Older releases choose their kernels in other places.
__test__ = RELEASE >= (0, 35)
pytestmark = pytest.mark.timeout(900)

EXPERTS, LINEAR = "mlp.experts.routed_experts", "_proj"
# A part of the name of the experts' kernel. On a B200 it is TRT-LLM's, unless it is listed.
H100 = {
    **dict.fromkeys(["experts_30b", "experts_235b"], "CuteDSL"),
    **dict.fromkeys(["experts_fp8", "deepseek_fp8", "deepseek_own_fp8", "gpt_oss_mxfp4"], "Triton"),
    **dict.fromkeys(["kimi_int4", "experts_nvfp4"], "Humming"),
}
B200 = {"kimi_int4": "Marlin"}
# The cells with modules that cannot be mapped, and a part of the name that the status gives.
OWN_PATH = {
    ("deepseek_own_fp8", "H100"): LINEAR,
    ("deepseek_own_fp8", "B200"): LINEAR,
    ("gpt_oss_mxfp4", "H100"): EXPERTS,
}


@pytest.fixture
def ranks(request, engines, job):
    ranks = engines("vllm", getattr(request.cls, "size", 1))
    yield ranks
    ranks.stop()
    job.trainer.stop()


def reason(job):
    job.wait_until("serving", job.version)
    return job.replica().last_refit.rewrite_reason


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("setup", SETUPS)
def test_a_step_is_a_patch_and_equals_a_cold_load(job, ranks, setup, gpu):
    job.trainer.start_setup(setup)
    refit(job, ranks, gpu=gpu)
    if not setup.startswith("dense"):
        kernel = H100[setup] if gpu == "H100" else B200.get(setup, "TrtLlm")
        assert kernel in ranks.kernel_of_the_experts()[0]
    if module := OWN_PATH.get((setup, gpu)):
        assert module in reason(job) and 0.2 < patched_share(job) < 0.98
    else:
        assert patched_share(job) >= 0.98, reason(job)


@pytest.mark.parametrize("setup", ["gpt_oss_mxfp4", "kimi_int4"])
def test_marlin_in_place_of_an_h100s_default_takes_patches(job, ranks, setup):
    job.trainer.start_setup(setup)
    refit(job, ranks, gpu="H100", moe_backend="marlin")
    assert patched_share(job) >= 0.98, reason(job)


@pytest.mark.parametrize(
    ("setup", "gpu"),
    [
        ("experts_30b", "H100"),
        ("experts_30b", "B200"),
        ("experts_fp8", "B200"),
        ("gpt_oss_mxfp4", "H100"),
        ("gpt_oss_mxfp4", "B200"),
        ("kimi_int4", "H100"),
        ("kimi_int4", "B200"),
        ("experts_nvfp4", "H100"),
        ("experts_nvfp4", "B200"),
    ],
)
def test_a_repack_that_is_skipped_or_run_twice_would_show(job, ranks, setup, gpu):
    job.trainer.start_setup(setup)
    folder = job.next_version()[1]
    skipped, once, twice = ranks.experts_after_steps(folder, gpu, most=2)[0]
    assert skipped != once != twice


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("quantization", ["fp8", "fp8_per_block"])
def test_an_engine_that_quantises_online_stays_exact(job, ranks, quantization, gpu):
    job.trainer.start_setup("experts_235b")
    refit(job, ranks, gpu=gpu, quantization=quantization)
    assert all("float8" in rank[f"model.layers.0.{EXPERTS}.w2_weight"] for rank in ranks.digests())


def test_an_engine_that_quantised_online_takes_patches_once_its_config_is_overridden(job, ranks):
    job.trainer.start_setup("dense")
    bf16 = job.next_version()[1]
    job.trainer.start_setup("dense_fp8")
    overrides = {"quantization_config": SETUPS["dense_fp8"].quantization}
    refit(job, ranks, start_on=bf16, gpu="H100", hf_overrides=overrides)
    assert patched_share(job) >= 0.98, reason(job)


def test_a_module_whose_bytes_depend_on_values_takes_its_own_path_alone(job, ranks):
    """The same layer of the block before it is of its kind, and is not repacked."""
    job.trainer.start_setup("dense")
    refit(job, ranks, gpu="H100", normalised="model.layers.1.self_attn.o_proj")
    assert "layers.1.self_attn.o_proj" in reason(job) and "layers.0" not in reason(job)
    assert job.replica().last_refit.rewritten_bytes == 256 * 256 * 2


@pytest.mark.parametrize("setup", ["experts_30b", "experts_nvfp4"])
def test_experts_that_were_rebalanced_are_put_back_and_then_patched_again(job, ranks, setup):
    job.trainer.start_setup(setup)
    refit(job, ranks, gpu="B200", balanced=True)
    before = ranks.digests()
    ranks.rebalance()
    assert ranks.digests() != before and ranks.slots() != [[[0, 1, 2, 3]] * 2]
    for _ in range(2):
        version, folder = job.publish(sparse=True)
        ranks.update(version)
        assert ranks.digests() == ranks.cold(folder) and ranks.slots() == [[[0, 1, 2, 3]] * 2]
    assert patched_share(job) >= 0.98, reason(job)


def test_values_for_which_vllm_picks_another_kernel_than_its_graphs_have_fail(job, ranks):
    """Humming has a format of its own for INT4 in which no code is -8."""
    job.trainer.start_setup("kimi_int4")
    version, folder = job.publish()
    ranks.start_with_graphs(folder, dummy_codes=0x11111111, gpu="H100")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"another kernel.*--moe-backend"):
            ranks.update(version)
    ranks.start_with_graphs(folder, dummy_codes=0, gpu="H100")
    ranks.update(version)
    assert ranks.digests() == ranks.cold(folder)


# With these sizes, each of two ranks gets whole blocks of MLA and of the shared expert.
WHOLE_BLOCKS = {"num_attention_heads": 4, "num_key_value_heads": 4, "moe_intermediate_size": 256}


class TestTwoRanks:
    size = 2

    @pytest.mark.parametrize(
        ("setup", "gpu", "expert_parallel", "sizes"),
        [
            ("experts_30b", "B200", False, {}),
            ("experts_30b", "H100", True, {}),
            ("deepseek_fp8", "H100", True, WHOLE_BLOCKS),
            ("deepseek_fp8", "B200", False, WHOLE_BLOCKS),
            # The ranks get 192 and 160 of these rows.
            ("gpt_oss_mxfp4", "B200", False, {"intermediate_size": 352, "num_key_value_heads": 2}),
            ("kimi_int4", "B200", False, {"moe_intermediate_size": 192}),
            ("experts_nvfp4", "B200", True, {}),
        ],
    )
    def test_a_step_is_a_patch_on_each(self, job, ranks, setup, gpu, expert_parallel, sizes):
        job.trainer.start_setup(setup, **sizes)
        refit(job, ranks, gpu=gpu, expert_parallel=expert_parallel)
        assert patched_share(job) >= 0.98, reason(job)
