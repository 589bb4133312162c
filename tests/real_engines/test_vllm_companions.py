"""Adapters and drafts in vLLM's real workers equal the same ones loaded from disk, bit for bit."""

import itertools
import tempfile

import pytest

import kuberefit
from kuberefit.net import UNTOUCHED
from tests.real_engines.adapter_trainer import negated
from tests.real_engines.loader_checks import patched_share
from tests.real_engines.ranks import Ranks, python
from tests.real_engines.vllm_drafts import DRAFTS, save_draft
from tests.real_engines.vllm_server import RELEASE

pytestmark = pytest.mark.timeout(900)

# Each adapter evicts the other, from the slot and from vLLM's cache in host memory.
ONE_SLOT = {"enable_lora": True, "max_loras": 1, "max_cpu_loras": 1, "max_lora_rank": 8}
ADAPTERS = {
    "math": {"r": 8, "lora_alpha": 24, "target_modules": "all-linear"},
    "code": {"r": 4, "use_rslora": True, "target_modules": ["v_proj", "down_proj"]},
}
if RELEASE >= (0, 32):  # Older releases ignore these, so such an adapter is refused there.
    ADAPTERS["code"] |= {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"down_proj": 5}}
LAYER = "base_model.model.model.layers.0"
VERSIONS = itertools.count(1)


@pytest.fixture(scope="module")
def ranks(job):
    folder = tempfile.mkdtemp(dir=job.folder)
    with Ranks(python("vllm"), "vllm_worker_rank", 2, folder, **job.environment) as ranks:
        yield ranks


def refit(job, ranks, sparse=False):
    version, folder = job.publish(sparse)
    ranks.install(version)
    return folder


class TestAdapters:
    @pytest.fixture(scope="class")
    @classmethod
    def trainer(cls, job, ranks):
        job.trainer.start("qwen2")
        base = job.next_version()[1]
        with job.adapter_trainer() as trainer:
            ranks.start(base, **ONE_SLOT)
            trainer.start(refit(job, ranks), ADAPTERS)
            yield trainer
            trainer.stop()

    @pytest.fixture
    def send(self, job, ranks, trainer):
        def send(name, base=None):
            trainer.rebase(base or str(job.folder / f"version-{job.version}"))
            version = next(VERSIONS)
            folder = trainer.publish(name, version, str(job.folder / f"adapter-{version}"))[0]
            ranks.install(version, name)
            return version, folder

        return send

    def test_a_base_under_adapters_takes_patches_and_equals_a_cold_load(self, job, ranks, trainer):
        for sparse in (False, True):
            folder = refit(job, ranks, sparse)
            assert ranks.digests() == ranks.cold(folder, **ONE_SLOT)
        assert patched_share(job) == 1

    def test_each_version_equals_the_one_on_disk_also_after_an_eviction(self, ranks, send):
        numbers, seen = {"math": 1, "code": 2}, []
        for order in (["math", "code"], ["code", "math"]):
            sent = {name: send(name) for name in order}
            for name, (version, folder) in sent.items():
                served = ranks.slot_for(name, numbers[name])
                assert served == ranks.slot_for("from disk", 100 + version, folder)
                assert served == ranks.slot_for(name, numbers[name])
                assert served not in seen
                seen.append(served)

    @pytest.mark.parametrize("changed", ["q_proj", "v_proj", "up_proj", "down_proj", "model.norm"])
    def test_one_on_another_base_is_refused_whichever_weight_differs(self, job, send, changed):
        with pytest.raises(RuntimeError, match=f"{UNTOUCHED}.*another base.*{changed}.weight"):
            send("math", negated(job.folder / f"version-{job.version}", changed))

    def test_a_version_replaces_the_one_that_is_in_its_slot(self, ranks, send):
        send("math")
        ranks.slot_for("math", 1)
        version, folder = send("math")
        assert ranks.slot_for("math", 1) == ranks.slot_for("from disk", 100 + version, folder)

    def test_the_same_version_comes_back_after_a_sleep(self, job, ranks, send):
        refit(job, ranks)
        version, _ = send("math")
        before = ranks.slot_for("math", 1), ranks.digests()
        ranks.sleep_and_wake()
        ranks.install(job.version)
        ranks.install(version, "math")
        assert (ranks.slot_for("math", 1), ranks.digests()) == before

    def test_a_half_installed_adapter_fails_every_session_until_it_is_whole(self, job, ranks, send):
        ranks.break_next_adapter(0)
        with pytest.raises(RuntimeError, match=r"broke this adapter.*refitted: math"):
            send("math")
        for other in (ranks.finish, lambda: refit(job, ranks), lambda: ranks.install("latest")):
            with pytest.raises(RuntimeError, match="refitted: math") as caught:
                other()
            assert UNTOUCHED not in str(caught.value)
        send("math")
        with pytest.raises(RuntimeError, match=UNTOUCHED):
            ranks.install("latest")

    @pytest.mark.parametrize(
        ("changes", "complaint"),
        [
            ({"r": 16}, "--max-lora-rank"),
            ({"use_dora": True}, "use_dora"),
            ({"lora_bias": True}, "lora_bias"),
            ({"bias": "all"}, "bias='all'"),
            ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
            ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
            ({"rank_pattern": {"q_proj": 16}}, "rank_pattern|--max-lora-rank"),
            ({"name": "base"}, "name of vLLM's base model"),
            ({"tensor": "self_attn.q_proj.lora_magnitude_vector"}, "no LoRA matrix"),
            ({"tensor": "linear_attn.q_proj.lora_A.weight"}, "would apply none"),
            ({"tensor": "mlp.down_proj.lora_A.weight"}, "has 192 inputs"),
            ({"tensor": "mlp.down_proj.lora_B.weight"}, "has 128 outputs"),
        ],
    )
    def test_what_vllm_would_compute_differently_is_refused(
        self, ranks, trainer, changes, complaint
    ):
        def check(name="new", tensor="self_attn.q_proj.lora_A.weight", **settings):
            config = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]} | settings
            ranks.check(name, config, {f"{LAYER}.{tensor}": (4, 128)})

        check()
        with pytest.raises(RuntimeError, match=f"UnsupportedReshard: .*({complaint})"):
            check(**changes)

    def test_each_pipeline_stage_takes_its_part(self, job, ranks, send):
        ranks.start(job.next_version()[1], pipeline=2, **ONE_SLOT)
        refit(job, ranks)
        version, folder = send("math")
        assert ranks.slot_for("math", 1) == ranks.slot_for("from disk", 100 + version, folder)

    def test_without_lora_enabled_it_is_refused(self, job, ranks, send):
        ranks.start(job.next_version()[1])
        with pytest.raises(RuntimeError, match=f"{UNTOUCHED}.*--enable-lora"):
            send("math")


def speculating(method, folder):
    speculation = {"method": method, "model": str(folder), "num_speculative_tokens": 1}
    return {"speculative_config": speculation}


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        pytest.param("draft_model", {}, id="separate"),
        pytest.param("eagle", {}, id="eagle"),
        pytest.param("eagle", ONE_SLOT, id="eagle-lora"),
        pytest.param("eagle3", {"load_format": "auto"}, id="eagle3"),
        pytest.param("mtp", {}, id="mtp"),
        # Only from 0.35 does vLLM build a draft as a stage of its own.
        *[pytest.param("mtp", {"pipeline": 2}, id="mtp-pipeline")] * (RELEASE >= (0, 35)),
    ],
)
def test_a_draft_equals_a_cold_load_and_leaves_the_target_alone(
    job, ranks, method, settings, tmp_path
):
    job.trainer.start(DRAFTS[method][0])
    target = job.next_version()[1]
    weights = save_draft(method, target, tmp_path / "start")
    ranks.start(target, **speculating(method, tmp_path / "start"), **settings)
    with kuberefit.Publisher(weights, name="draft", rendezvous=job.address) as publisher:
        for way in ({"name": "draft"}, {"start": "start_draft_weight_update"}):
            target, version = refit(job, ranks), next(VERSIONS)
            folder = tmp_path / str(version)
            for name, tensor in save_draft(method, target, folder).items():
                weights[name].copy_(tensor)
            publisher.publish(version)
            ranks.install(version, **way)
            assert ranks.digests() == ranks.cold(target, **speculating(method, folder), **settings)


@pytest.mark.parametrize(
    ("configured", "complaint"), [(False, "has no draft model"), (True, "a vocabulary of its own")]
)
def test_a_draft_with_no_place_in_the_engine_is_refused(
    job, ranks, tmp_path, configured, complaint
):
    job.trainer.start("llama")
    target, version = job.next_version()[1], next(VERSIONS)
    weights = save_draft("eagle3", target, tmp_path / "draft")
    ranks.start(target, **speculating("eagle3", tmp_path / "draft") if configured else {})
    with kuberefit.Publisher(weights, name="draft", rendezvous=job.address) as publisher:
        publisher.publish(version)
        with pytest.raises(RuntimeError, match=f"{UNTOUCHED}.*{complaint}"):
            ranks.install(version, "draft")
