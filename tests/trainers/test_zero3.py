import pytest
import torch
from torch import nn

from kuberefit import Receiver, UnsupportedReshard
from kuberefit.trainer.sources.source import Source
from tests.trainers import adapters, parts, zero3
from tests.trainers.models import tiny
from tests.trainers.ranks import WORLD, started
from tests.trainers.whole import assert_same, put_together


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Of its own, since DeepSpeed changes torch in the processes that import it."""
    with started(tmp_path_factory.mktemp("gloo") / "store") as running:
        yield running


@pytest.mark.parametrize("method", [None, "lora"])
def test_real_steps_arrive_exactly_with_no_gather_of_the_base(ranks, address, method):
    engine, seen = tiny("qwen2", seed=1, tie_word_embeddings=not method), []
    ranks.call(zero3.connect, address, method)
    with Receiver(engine, rendezvous=address) as receiver:
        for version in (1, 2):
            ranks.call(zero3.step)
            # Ranks that publish in turn would hang in any collective. An adapter takes one.
            for turn in [range(WORLD)] if method else [[rank] for rank in range(WORLD)]:
                ranks.call(zero3.publish, version, only=turn)
            receiver.update(version, 120)
            expected = ranks.call(zero3.gathered)[0]
            if method:
                whole = adapters.trained(method)
                whole.load_state_dict(expected)
                expected = adapters.merged(whole)
            assert_same(engine.state_dict(), expected)
            seen.append(expected["lm_head.weight"])
    assert not torch.equal(*seen)
    ranks.call(zero3.close)


def test_an_adapter_alone_needs_no_collective(ranks, address):
    engine = adapters.trained("lora")
    ranks.call(zero3.connect, address, "lora", "default")
    ranks.call(zero3.step)
    for rank in range(WORLD):
        ranks.call(zero3.publish, 1, only=[rank])
    with Receiver(engine, rendezvous=address) as receiver:
        receiver.update(1, 120)
    assert_same(engine.state_dict(), ranks.call(zero3.gathered)[0])
    ranks.call(zero3.close)


def test_a_partition_that_is_not_in_memory_is_refused_by_name():
    model = nn.Linear(4, 4)
    model.weight.ds_shape, model.weight.ds_tensor = model.weight.shape, torch.empty(0)
    model.weight.ds_tensor.ds_numel, model.weight.data = 8, torch.empty(0)
    with pytest.raises(UnsupportedReshard, match=r"weight is partitioned.*NVMe"):
        Source(model).read()


@pytest.mark.parametrize(
    ("kind", "as_method"), [("qwen2", False), ("phi3", False), ("llama", True)]
)
def test_the_parts_of_deepspeeds_tensor_parallelism_are_put_together(ranks, kind, as_method):
    helds = ranks.call(parts.read_autotp, kind, 2, as_method)
    expected = parts.whole(kind).state_dict()
    assert sum(piece.tensor.numel() for piece in helds[0].pieces) < sum(
        tensor.numel() for tensor in expected.values()
    )
    assert_same(put_together(helds), expected)


def test_those_parts_are_refused_if_zero3_partitions_them_again(ranks):
    with pytest.raises(UnsupportedReshard, match=r"q_proj\.weight is only .* tensor parallelism"):
        ranks.call(parts.read_autotp, "llama", 3)


def test_experts_under_their_local_numbers_are_refused(ranks):
    with pytest.raises(UnsupportedReshard, match=r"experts\.0\.weight is this rank's own expert"):
        ranks.call(parts.read_experts)
