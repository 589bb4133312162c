"""A quantised engine names the argument that a trainer lacks, and then equals the export."""

import re
from ast import literal_eval
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.real_engines import quantisers
from tests.real_engines.checkpoints import Checkpoints
from tests.real_engines.ranks import NEWEST, Ranks, python, release
from tests.real_engines.setups import SETUPS
from tests.refit.rig import Job, eventually
from tests.store.rig import RunningStore
from tests.store.test_checkpoints import export


def model_of(setup, seed):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(setup.architecture, **setup.config("small"))
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@pytest.mark.timeout(900)
class ExportChecks:
    """Subclasses have the engine's `name`, and `setups`: a set-up and a GPU for each format.

    Their `overriding` gives the options that replace some fields of a checkpoint's config.
    """

    def __init_subclass__(cls):
        cls.__test__ = release(cls.name) == NEWEST[cls.name]  # Only that has forced back ends.

    @pytest.fixture(scope="class")
    @classmethod
    def job_and_rank(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("job")
        with Job(folder) as job:
            address = {"KUBEREFIT_RENDEZVOUS": job.address}
            with Ranks(python(cls.name), f"{cls.name}_rank", 1, folder, **address) as rank:
                yield job, rank

    def test_block_fp8_is_what_the_engines_requantiser_leaves_alone(self, job_and_rank):
        assert job_and_rank[1].call(quantisers.blocks_that_are_requantised, self.name) == [0]

    @pytest.mark.parametrize("form", ["block FP8", "MXFP8", "MXFP4", "NVFP4", "INT4"])
    def test_the_advice_works_and_the_export_loads_cold_alike(self, job_and_rank, tmp_path, form):
        (setup, gpu), base = self.setups[form], tmp_path / "base"
        released = model_of(setup, 0)
        Checkpoints(setup, released, base).save(released, base)
        self.follow_the_advice(*job_and_rank, model_of(setup, 1), base, gpu=gpu)

    def test_the_advice_is_a_config_where_the_checkpoint_is_bf16(self, job_and_rank, tmp_path):
        setup, base = SETUPS["dense_fp8"], tmp_path / "base"
        model_of(setup, 0).save_pretrained(base)
        options = self.overriding({"quantization_config": setup.quantization})
        self.follow_the_advice(*job_and_rank, model_of(setup, 1), base, gpu="H100", **options)

    def follow_the_advice(self, job, rank, trained, base, **options):
        tmp_path = base.parent
        rank.start(str(base), **options)
        try:
            before = rank.digests()
            with job.publisher(trained, transport="auto") as publisher:
                publisher.publish(1)
                with pytest.raises(RuntimeError, match="The engine is quantised") as refusal:
                    rank.update(1)
            assert rank.digests() == before
            argument = literal_eval(re.search(r'quantize=(".*?"|{.*})', str(refusal.value))[1])

            store = RunningStore(job, tmp_path / "store")
            with store, job.publisher(trained, transport="auto", quantize=argument) as publisher:
                publisher.publish(2)
                rank.update(2)
                revision = publisher.wait(2).revision
                eventually(lambda: revision in job.client.status().stored_revisions)
            (cold,) = rank.cold(str(export(tmp_path / "store", tmp_path / "out")))
            (live,) = rank.digests()
            assert live == cold, sorted(live.items() ^ cold.items())
        finally:
            rank.stop()


def setups(mxfp8, int4_gpu):
    """`mxfp8` is the `quantization_config` by which the engine knows that format."""
    return {
        "block FP8": (SETUPS["deepseek_fp8"], "H100"),
        "MXFP8": (replace(SETUPS["dense"], quantization=mxfp8), "B200"),
        "MXFP4": (SETUPS["gpt_oss_mxfp4"], "B200"),
        "NVFP4": (SETUPS["experts_nvfp4"], "B200"),
        "INT4": (SETUPS["kimi_int4"], int4_gpu),
    }
