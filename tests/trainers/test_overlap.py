"""Real trainers run a whole step beside the pass, which gives what a plain publish gives."""

import pytest

from kuberefit import Receiver
from kuberefit.trainer.formats import quantized
from tests.trainers import overlap
from tests.trainers.formats import FORMATS, assert_same_bits, engine_for
from tests.trainers.models import tiny
from tests.trainers.ranks import started
from tests.trainers.test_format_trainers import widened


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Of its own, since DeepSpeed changes torch in the processes that import it."""
    with started(tmp_path_factory.mktemp("gloo") / "store") as running:
        yield running


def check_steps(ranks, address, tensors, options, *build):
    ours, plain = engine_for(tensors), engine_for(tensors)
    ranks.call(overlap.connect, address, options, *build)
    try:
        with (
            Receiver(ours, rendezvous=address) as receiver,
            Receiver(plain, rendezvous=address, name="plain") as other,
        ):
            for version in (1, 2, 3):
                assert all(ranks.call(overlap.publish_and_train, version))
                assert receiver.update(version, 120).wire_bytes and other.update(version, 120)
                assert_same_bits(ours.state_dict(), plain.state_dict())
    finally:
        ranks.call(overlap.close)


@pytest.mark.parametrize("format_name", [None, "fp8", "int4"])
def test_fsdp2(ranks, address, format_name):
    with widened():
        tensors = tiny("qwen2").state_dict()
    config = FORMATS.get(format_name)
    tensors = quantized(tensors, config) if config else tensors
    check_steps(ranks, address, tensors, {"quantize": config}, overlap.fsdp2)


@pytest.mark.parametrize("original_parameters", [False, True])
def test_fsdp1(ranks, address, original_parameters):
    check_steps(ranks, address, tiny("qwen2").state_dict(), {}, overlap.fsdp1, original_parameters)


def test_megatrons_chained_optimizers(ranks, address):
    tensors = tiny("qwen2", **overlap.MEGATRON).bfloat16().state_dict()
    check_steps(ranks, address, tensors, {}, overlap.megatron_in_bfloat16)


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed(ranks, address, stage):
    check_steps(ranks, address, tiny("qwen2").state_dict(), {}, overlap.deepspeed, stage)
