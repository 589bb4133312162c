import pytest
import torch

import kuberefit
from kuberefit.net import UNTOUCHED
from tests.real_engines.adapter_trainer import negated
from tests.real_engines.architectures import FP8_SIZES, SGLANG
from tests.real_engines.job import eventually
from tests.real_engines.loader_checks import LoaderChecks, refit
from tests.real_engines.sglang_drafts import Draft, eagle, mtp
from tests.real_engines.sglang_server import IS_NEWEST

LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "math": {"r": 8, "lora_alpha": 16, "target_modules": LAYERS},
    "code": {"r": 4, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]},
    "chat": {"r": 2, "lora_alpha": 8, "target_modules": ["down_proj"]},
}


def refusal(job, name):
    def failure():
        return name in job.connection.fleet().weight_sets and job.replica(name).failure.message

    return eventually(failure)


def matrices(*modules, r=4, inputs=128, outputs=128):
    shapes = {"A": (r, inputs), "B": (outputs, r)}
    return {
        f"base_model.model.{module}.lora_{side}.weight": torch.ones(shape)
        for module in modules
        for side, shape in shapes.items()
    }


class TestSglang(LoaderChecks):
    name, online_fp8 = "sglang", "fp8"
    architectures = SGLANG if IS_NEWEST else ("qwen2", "qwen3_moe", "deepseek_v3")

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

    @pytest.mark.parametrize(
        ("model", "quantization"), [("qwen2", None), ("qwen3_moe", None), ("qwen3", "fp8")]
    )
    def test_the_base_is_exact_under_the_wrappers_of_lora(self, job, ranks, model, quantization):
        job.trainer.start(model, **FP8_SIZES if quantization else {})
        refit(job, ranks, lora=[*LAYERS, "embed_tokens"], quantization=quantization)
        version, folder = job.publish()
        assert ranks.install(version) == ["", ""]
        assert ranks.digests() == ranks.cold(folder)

    if IS_NEWEST:

        def test_weights_that_deepgemm_requantises_stay_where_a_graph_reads_them(self, job, ranks):
            job.trainer.start("qwen3", form="fp8", **FP8_SIZES)
            ranks.start(job.next_version()[1], gpu="B200")
            assert "int32" in ranks.digests()[0]["model.layers.0.mlp.down_proj.weight_scale_inv"]
            ranks.record_graph()
            for sparse in (False, True):
                version, folder = job.publish(sparse)
                assert max(ranks.most_weights_away_at_once(version)) <= 1
                assert ranks.read_by_the_graph() == ranks.digests() == ranks.cold(folder)

        def test_a_session_that_ends_with_no_refit_leaves_the_engine_to_be_made_whole(
            self, job, ranks
        ):
            job.trainer.start("qwen3")
            folder = refit(job, ranks)
            ranks.end_a_session_with_no_refit()
            assert all("refitted: default" in reason for reason in ranks.why_not_serving())
            ranks.update_in_a_session(job.version)
            assert (ranks.why_not_serving(), ranks.digests()) == (["", ""], ranks.cold(folder))

    # The job keeps a weight set for good, so those that add one come last.

    def test_adapters_equal_those_from_disk_and_leave_the_base_alone(self, job, ranks):
        job.trainer.start("qwen3", **FP8_SIZES)
        base = refit(job, ranks, lora=LAYERS, quantization="fp8")
        before = ranks.digests()
        with job.adapter_trainer() as trainer:
            trainer.start(base, ADAPTERS)

            def publish(name, version):
                folder = trainer.publish(name, version, f"{base}/adapters-{version}")[0]
                return ranks.adapter_from_disk(base, folder)

            cold = {name: publish(name, 1) for name in ADAPTERS}
            for name in ADAPTERS:
                assert ranks.install(1, name) == ["", ""]
            # The pool has two slots, so each has been evicted by its second turn.
            for name in [*ADAPTERS] * 2:
                assert ranks.adapter(name) == cold[name]
            second = publish("chat", 2)
            assert ranks.install(2, "chat") == ["", ""]
            assert ranks.adapter_on_the_device("chat") == second != cold["chat"]
            assert ranks.adapter("math") == cold["math"]
            assert ranks.digests() == before

            # The engine's linear layers are in FP8 here, so it can tell only if most differ.
            for version, changed in enumerate(["_proj", "model.norm"], 3):
                trainer.rebase(negated(base, changed))
                publish("chat", version)
                for error in ranks.install(version, "chat"):
                    assert error.startswith(UNTOUCHED) and f"{changed}.weight" in error
            trainer.rebase(base)
            publish("chat", 5)

            assert all(error.startswith(UNTOUCHED) for error in ranks.install(9, "math", 0.2))
            second = publish("math", 2)
            ranks.break_next_adapter()
            for error in ranks.install(2, "math"):
                assert "broke this load" in error
                assert UNTOUCHED not in error
            assert ranks.install(5, "chat") == ["", ""]
            assert all("math" in reason for reason in ranks.why_not_serving())
            assert not any(UNTOUCHED in error for error in ranks.install(9, "chat", 0.2))
            assert ranks.install(2, "math") == ["", ""]
            assert (ranks.adapter("math"), ranks.why_not_serving()) == (second, ["", ""])

    def test_what_sglang_would_not_compute_as_peft_does_is_refused(self, job, ranks):
        attention = "model.layers.0.self_attn"
        good = matrices(f"{attention}.o_proj")
        cases = {
            "--max-lora-rank 16": ({"r": 16}, matrices(f"{attention}.o_proj", r=16)),
            "use_rslora": ({"use_rslora": True}, good),
            "use_dora": ({"use_dora": True}, good),
            "alpha_pattern": ({"alpha_pattern": {"o_proj": 2}}, good),
            "bias=": ({"bias": "lora_only"}, good),
            "holds base_model.model.score": ({}, good | {"base_model.model.score": torch.ones(2)}),
            "--lora-target-modules": ({}, matrices("model.layers.0.mlp.down_proj", inputs=192)),
            "only with v_proj": ({}, matrices(f"{attention}.q_proj")),
            "does not match": ({}, matrices(f"{attention}.o_proj", outputs=96)),
            "no place for base_model.model.visual": ({}, matrices("visual.blocks.0.o_proj")),
            "no place for": ({}, good | matrices("tower.layers.0.self_attn.o_proj")),
        }
        job.trainer.start("qwen3")
        ranks.start(job.next_version()[1], lora=LAYERS[:4])
        for index, (complaint, (settings, tensors)) in enumerate(cases.items()):
            name, config = f"bad-{index}", {"r": 4, "lora_alpha": 4} | settings
            with kuberefit.Publisher(
                tensors, rendezvous=job.address, name=name, adapter=config
            ) as publisher:
                publisher.publish(1)
                assert complaint in refusal(job, name)

    def test_an_adapter_whose_modules_are_a_pattern_is_taken(self, job, ranks):
        job.trainer.start("qwen3")
        ranks.start(job.next_version()[1], lora=LAYERS)
        tensors = matrices("model.layers.0.self_attn.o_proj")
        config = {"r": 4, "lora_alpha": 8, "target_modules": r".*\.0\..*o_proj"}
        with kuberefit.Publisher(
            tensors, rendezvous=job.address, name="pattern", adapter=config
        ) as publisher:
            publisher.publish(1)
            assert ranks.install(1, "pattern") == ["", ""]
        for slot in ranks.adapter("pattern"):
            assert slot[".o_proj.0.B"] != slot[".o_proj.1.B"]

    @pytest.mark.parametrize(
        ("name", "adapter", "way_out"),
        [("lone", {"r": 4}, "--enable-lora"), ("draft", None, "--speculative-algorithm")],
    )
    def test_a_set_that_the_engine_has_no_use_for_is_refused(
        self, job, ranks, name, adapter, way_out
    ):
        job.trainer.start("qwen3")
        ranks.start(job.next_version()[1])
        tensors = matrices("model.o_proj") if adapter else {"fc.weight": torch.ones(2)}
        with kuberefit.Publisher(
            tensors, rendezvous=job.address, name=name, adapter=adapter
        ) as publisher:
            publisher.publish(1)
            assert way_out in refusal(job, name)

    @pytest.mark.parametrize(("model", "kind"), [("llama", eagle), ("deepseek_v3", mtp)])
    def test_a_draft_equals_the_one_from_disk_and_leaves_the_target_alone(
        self, job, ranks, model, kind
    ):
        job.trainer.start(model)
        draft = Draft(kind, job.next_version()[1])
        refit(job, ranks, draft=draft.train(0))
        target = ranks.digests()
        with kuberefit.Publisher(draft.tensors, rendezvous=job.address, name="draft") as publisher:
            for version in (job.version + 1, job.version + 2):
                before, folder = ranks.draft_digests(), draft.train(version)
                publisher.publish(version)
                assert ranks.install(version, "draft") == ["", ""]
                assert ranks.draft_digests() == ranks.draft_from_disk(folder) != before
                assert ranks.digests() == target
