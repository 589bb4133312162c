"""A refit from a sharded trainer gives what the engine's own cold load gives, bit for bit."""

import pytest

from tests.real_engines.architectures import FP8_SIZES
from tests.real_engines.job import eventually


def refit(job, ranks, start_on=None, **options):
    """Starts the engine on dummy weights, then compares a dense refit and a sparse one."""
    version, folder = job.publish()
    ranks.start(start_on or folder, **options)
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


def patched_share(job):
    """The share of the replica's bytes that the last install has taken by patch."""
    job.wait_until("serving", job.version)
    last = job.replica().last_refit
    return last.patched_bytes / (last.patched_bytes + last.rewritten_bytes)


@pytest.mark.timeout(900)
class LoaderChecks:
    """The tests of each engine stay together, so that its ranks start once."""

    # Whether the release loads into the memory from which it serves.
    in_place = True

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
        assert sparse.patched_bytes, sparse.rewrite_reason
        assert bool(sparse.rewrite_reason) == bool(sparse.rewritten_bytes)
        if architecture in ("llama", "qwen2", "qwen3"):
            assert not sparse.rewritten_bytes
        assert ranks.in_place() == [self.in_place] * size or mxfp4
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

    def test_another_config_is_refused_before_any_write(self, job, ranks):
        job.trainer.start("qwen3", rms_norm_eps=0.1)
        ranks.start(job.next_version()[1])
        before = ranks.digests()
        job.trainer.start("qwen3")
        job.publish()
        eventually(lambda: "'config.rms_norm_eps' in" in job.replica().failure.message)
        assert ranks.digests() == before

    def test_fp8_weights_without_their_scales_are_refused(self, job, ranks):
        job.trainer.start("qwen3", form="fp8", omit="_scale_inv", **FP8_SIZES)
        ranks.start(job.next_version()[1])
        before = ranks.digests()
        job.publish()
        # The last test's version may be refused first.
        eventually(lambda: "weight_scale_inv" in job.replica().failure.message)
        assert job.replica().failure.reason == "IncompleteRefit"
        assert ranks.digests() == before
