"""A refit from a sharded trainer gives what the engine's own cold load gives, bit for bit."""

import tempfile

import pytest

from tests.real_engines.architectures import EXPERTS, FP8_SIZES, SGLANG, VLLM
from tests.real_engines.job import eventually, new_job
from tests.real_engines.ranks import Ranks, python

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def job():
    with new_job() as job:
        yield job


@pytest.fixture(scope="module")
def engines(job):
    """Starts ranks on demand and keeps the last ones, since an engine is slow to import."""
    running = {}

    def stop():
        while running:
            running.popitem()[1].__exit__()

    def ranks(engine, size):
        if (engine, size) not in running:
            stop()
            folder = tempfile.mkdtemp(dir=job.folder)
            running[engine, size] = Ranks(
                python(engine), f"{engine}_rank", size, folder, **job.environment
            )
        return running[engine, size]

    yield ranks
    stop()


def refit(job, ranks, **options):
    """Starts the engine on dummy weights, then compares a dense refit and a sparse one."""
    version, folder = job.publish()
    ranks.start(folder, **options)
    addresses = ranks.addresses()
    job.wait_until("staged", version)
    ranks.update(version)
    for sparse in (False, True):
        before = ranks.digests()
        version, folder = job.publish(sparse)
        job.wait_until("staged", version)
        assert ranks.digests() == before
        ranks.update(version)
        assert ranks.digests() == ranks.cold(folder) != before
    assert ranks.addresses() == addresses
    return folder


def pytest_generate_tests(metafunc):
    if "architecture" in metafunc.fixturenames:
        names = metafunc.cls.architectures
        cases = [
            *(pytest.param(name, 1, False, id=f"tp1-{name}") for name in names),
            *(pytest.param(name, 2, False, id=f"tp2-{name}") for name in names),
            *(pytest.param(name, 2, True, id=f"ep2-{name}") for name in names if name in EXPERTS),
        ]
        metafunc.parametrize(("architecture", "size", "experts"), cases)


class Engine:
    """The tests of each engine stay together, so that its ranks start once."""

    @pytest.fixture
    def ranks(self, engines, job):
        ranks = engines(self.name, 2)
        yield ranks
        ranks.stop()
        job.trainer.stop()

    def test_a_refit_equals_a_cold_load(self, job, engines, architecture, size, experts):
        # SGLang's own loader can share out gpt-oss's experts only from that form.
        mxfp4 = (self.name, architecture, experts) == ("sglang", "gpt_oss", True)
        ranks = engines(self.name, size)
        ranks.stop()
        job.trainer.start(architecture, form="mxfp4" if mxfp4 else "")
        refit(job, ranks, expert_parallel=experts)
        job.wait_until("serving", job.version)
        sparse = job.replica().last_refit
        assert sparse.patched_bytes or mxfp4
        assert bool(sparse.rewrite_reason) == bool(sparse.rewritten_bytes)
        if architecture in ("llama", "qwen2", "qwen3"):
            assert not sparse.rewritten_bytes
        assert all(ranks.in_place()) or mxfp4
        ranks.stop()

    def test_a_restarted_engine_takes_its_weights_from_the_sidecar(self, job, ranks):
        job.trainer.start("qwen3")
        folder = refit(job, ranks)
        version = job.version
        ranks.start(folder)
        assert ranks.digests() != ranks.cold(folder)
        ranks.update(version)
        assert ranks.digests() == ranks.cold(folder)
        job.wait_until("serving", version)
        assert job.replica().last_refit.wire_bytes == 0

    def test_a_bf16_trainer_refits_an_fp8_engine(self, job, ranks):
        job.trainer.start("qwen3", **FP8_SIZES)
        refit(job, ranks, quantization=self.online_fp8)
        assert all(
            "float8" in rank["model.layers.0.mlp.down_proj.weight"] for rank in ranks.digests()
        )

    def test_a_load_that_fails_within_a_fused_layer_is_made_whole(self, job, ranks):
        job.trainer.start("qwen3", **FP8_SIZES)
        refit(job, ranks, quantization=self.online_fp8)
        addresses = ranks.addresses()
        version, _ = job.publish()
        ranks.break_next_load(before="1.self_attn.v_proj.weight")
        with pytest.raises(RuntimeError, match="broke this load"):
            ranks.update(version)
        assert ranks.version() == [None, None]
        version, folder = job.publish()
        ranks.update(version)
        assert ranks.digests() == ranks.cold(folder)
        assert ranks.addresses() == addresses

    def test_fp8_blocks_cut_by_shards_arrive_with_their_scales(self, job, ranks):
        job.trainer.start("qwen3", form="fp8", **FP8_SIZES)
        refit(job, ranks)

    def test_fp8_weights_without_their_scales_are_refused(self, job, ranks):
        job.trainer.start("qwen3", form="fp8", omit="_scale_inv", **FP8_SIZES)
        ranks.start(job.next_version()[1])
        before = ranks.digests()
        job.publish()
        failure = eventually(lambda: job.replica().failure.message)
        assert "weight_scale_inv" in failure
        assert job.replica().failure.reason == "IncompleteRefit"
        assert ranks.digests() == before


class TestVllm(Engine):
    name, architectures, online_fp8 = "vllm", VLLM, "fp8_per_block"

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
        ranks.start(job.next_version()[1])
        assert ranks.route_after_a_refit([[3, 1, 0, 2], [2, 3, 1, 0]]) == [[[0, 1, 2, 3]] * 2] * 2


class TestSglang(Engine):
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
