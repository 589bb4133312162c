"""Real trainer layouts, through the public classes, against an engine that loads full tensors."""

import contextlib
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from kuberefit import IncompleteRefit, Publisher, Receiver, RefitError, Rendezvous, Shard
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.layout import Edges, assemble, cut
from tests.trainers import layouts, megatron
from tests.trainers.models import checkpoint, tiny
from tests.trainers.ranks import WORLD
from tests.trainers.whole import assert_same, numbered, put_together, rows, shardings

TIMEOUT = 120


@torch.no_grad()
def poisoned(model):
    for tensor in model.state_dict().values():
        tensor.fill_(torch.nan)
    return model


def holding(**shapes):
    return poisoned(nn.ParameterDict({name: torch.empty(shape) for name, shape in shapes.items()}))


def refit_twice(ranks, address, build, engine, start, *arguments):
    """`start` is the engine's state dict for the weights that the trainer begins with."""
    expected = {name: tensor.clone() for name, tensor in start.items()}
    try:
        ranks.call(layouts.connect, build, address, *arguments)
        with Receiver(poisoned(engine), rendezvous=address) as receiver:
            for version in (1, 2):
                for rank in reversed(range(WORLD)):
                    ranks.call(layouts.step_and_publish, version, only=[rank])
                report = receiver.update(version, TIMEOUT)
                expected = {name: tensor + 1 for name, tensor in expected.items()}
                assert_same(engine.state_dict(), expected)
    finally:
        ranks.call(layouts.close)
    return report


@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp_on_columns", "hsdp", "tp", "fsdp_tp"])
def test_every_layout_arrives_exactly_and_a_tied_weight_once(ranks, address, name):
    whole = layouts.network()
    report = refit_twice(
        ranks, address, getattr(layouts, name), layouts.network(), whole.state_dict()
    )
    assert report.wire_bytes == sum(t.nbytes for t in [*whole.parameters(), *whole.buffers()])


@pytest.mark.parametrize(
    "name", ["", "_on_a_mesh", "_hybrid", "_with_original_parameters", "_unsharded"]
)
def test_fsdp1_arrives_exactly_with_no_gather(ranks, address, name):
    build, whole = getattr(layouts, f"fsdp1{name}"), layouts.network()
    refit_twice(ranks, address, build, layouts.network(), whole.state_dict())


def test_pipeline_stages_hold_different_names(ranks, address):
    engine = layouts.network()
    engine[4].weight = nn.Parameter(torch.empty(7, 6))
    refit_twice(ranks, address, layouts.pipeline, engine, layouts.network().state_dict())


def test_hsdp_copies_share_the_load(ranks):
    helds = ranks.call(layouts.read, layouts.hsdp)
    tables = [BoxTable.of(h.catalog, [(p.name, p.box) for p in h.pieces]) for h in helds]
    assembly = assemble([cut(h.catalog, t, Edges()) for h, t in zip(helds, tables, strict=True)])
    sizes = assembly.tiles[assembly.elected].nbytes(assembly.catalog)
    sent = np.bincount(assembly.numbers(assembly.elected) >> 32, sizes, WORLD)
    assert sent.min() > sent.sum() / WORLD / 2


def test_experts_under_fsdp_reach_a_transformers_engine(ranks, address):
    refit_twice(ranks, address, layouts.ep_fsdp, tiny("qwen3_moe"), tiny("qwen3_moe").state_dict())


@pytest.mark.parametrize(("kind", "ep"), [("llama", 1), ("qwen3_moe", 2)])
def test_a_model_that_transformers_itself_has_split(ranks, address, tmp_path, kind, ep):
    start, engine = (tiny(kind, vocab_size=40) for _ in range(2))
    start.save_pretrained(tmp_path)
    refit_twice(ranks, address, layouts.pretrained, engine, start.state_dict(), tmp_path, ep)


def test_a_megatron_setting_that_keeps_shapes_but_not_meanings_needs_convert(ranks):
    saved = tiny("qwen2", num_hidden_layers=4, vocab_size=40).state_dict()
    with pytest.raises(RefitError, match=r"rotary_interleaved.*convert="):
        ranks.call(layouts.read, megatron.with_interleaved_rope, saved)


def test_megatrons_half_precision_wrapper_is_seen_through(ranks):
    saved = tiny("qwen2", num_hidden_layers=4, vocab_size=40).state_dict()
    helds = ranks.call(layouts.read, megatron.in_bfloat16, saved)
    assert_same(put_together(helds), {name: tensor.bfloat16() for name, tensor in saved.items()})


@pytest.mark.parametrize(
    ("kind", "tp", "pp", "ep", "chunks"),
    [("qwen2", 2, 2, 1, None), ("qwen2", 2, 2, 1, 2), ("qwen3_moe", 2, 1, 2, None)],
)
def test_megatron_interleaved_qkv_and_fused_gate_up_match_in_value(
    ranks, address, tmp_path, kind, tp, pp, ep, chunks
):
    start, engine = (tiny(kind, num_hidden_layers=4, vocab_size=40) for _ in range(2))
    saved = checkpoint(start, tmp_path)
    refit_twice(
        ranks, address, megatron.build, engine, start.state_dict(), saved, tp, pp, ep, chunks
    )


def test_megatrons_padded_vocabulary_is_left_out(ranks):
    saved = tiny("qwen2", num_hidden_layers=4, vocab_size=37).state_dict()
    tables = ("model.embed_tokens.weight", "lm_head.weight")
    padded = saved | {name: nn.functional.pad(saved[name], (0, 0, 0, 128 - 37)) for name in tables}
    helds = ranks.call(partial(layouts.read, vocab_size=37), megatron.build, padded, 2, 2, 1, None)
    assert_same(put_together(helds), saved)


def test_megatron_with_multi_token_prediction_reaches_an_engine_that_has_none(ranks, address):
    start, engine = (tiny("qwen2", num_hidden_layers=4, vocab_size=40) for _ in range(2))
    engine.load_weights = lambda pairs: engine.load_state_dict(dict(pairs), strict=True)
    saved = start.state_dict()
    refit_twice(ranks, address, megatron.build, engine, saved, saved, 2, 2, 1, None, 1)


class OneExpert(nn.Module):
    """A rank of an EP-4 engine, which fuses gate and up again."""

    def __init__(self, expert):
        super().__init__()
        self.prefix = f"model.layers.1.mlp.experts.{expert}."
        self.gate_up, self.down = (
            nn.Parameter(torch.empty(24, 16)),
            nn.Parameter(torch.empty(16, 12)),
        )

    def load_weights(self, weights):
        gate, up = self.gate_up.data.chunk(2)
        targets = {
            "gate_proj.weight": gate,
            "up_proj.weight": up,
            "down_proj.weight": self.down.data,
        }
        for name, weight in weights:
            if name.startswith(self.prefix):
                targets[name.removeprefix(self.prefix)].copy_(weight)


def test_fused_experts_at_ep2_tp2_into_ep4(ranks, address):
    experts = tiny("qwen3_moe").model.layers[1].mlp.experts
    gate_up, down = experts.gate_up_proj.data, experts.down_proj.data
    engines = [poisoned(OneExpert(number)) for number in range(4)]
    with contextlib.ExitStack() as stack:
        stack.callback(ranks.call, layouts.close)
        ranks.call(layouts.connect, layouts.ep_tp, address)
        receivers = [stack.enter_context(Receiver(e, rendezvous=address)) for e in engines]
        for version in (1, 2):
            ranks.call(layouts.step_and_publish, version)
            gate_up, down = gate_up + 1, down + 1
            for number, receiver in enumerate(receivers):
                report = receiver.update(version, TIMEOUT)
                expected = {"gate_up": gate_up[number], "down": down[number]}
                assert_same(engines[number].state_dict(), expected)
                assert report.wire_bytes == 3 * 12 * 16 * 4


def test_a_half_published_as_the_whole_is_refused_before_any_write(address):
    prefix, engine = "model.layers.1.mlp.experts.0.", poisoned(OneExpert(0))

    def convert(w):
        gate, up = w["gate_up"].chunk(2)
        parts = {"down": w["down"], "gate": gate, "up": up}
        return {f"{prefix}{name}_proj.weight": tensor for name, tensor in parts.items()}

    half = {"down": numbered(16, 12), "gate_up": numbered(12, 16)}
    with (
        Publisher(half, convert=convert, rendezvous=address) as publisher,
        Receiver(engine, rendezvous=address) as receiver,
    ):
        publisher.publish(1)
        with pytest.raises(RefitError, match="gate_proj"):
            receiver.update(1, TIMEOUT)
    assert all(tensor.isnan().all() for tensor in engine.parameters())


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = nn.Parameter(numbered(4, 2, 3))

    def state_dict(self):
        return {"gate": self.gate_up[:, 0].contiguous(), "up": self.gate_up[:, 1].contiguous()}


def test_a_state_dict_of_copies_is_read_afresh(address):
    trainer, engine = Fused(), holding(gate=(4, 3), up=(4, 3))
    with (
        Publisher(trainer, rendezvous=address) as publisher,
        Receiver(engine, rendezvous=address) as receiver,
    ):
        for version in (1, 2, 3):
            trainer.gate_up.data *= 2
            publisher.publish(version)
            receiver.update(version, TIMEOUT)
            assert_same(engine.state_dict(), trainer.state_dict())


@contextlib.contextmanager
def publishing(address, held):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Publisher(w, rendezvous=address, run="r", rank=n, world_size=len(held))
            )
            for n, w in enumerate(held)
        ]


def refit_from(address, held, engine):
    with publishing(address, held) as publishers, Receiver(engine, rendezvous=address) as receiver:
        for publisher in publishers:
            publisher.publish(1)
        receiver.update(1, TIMEOUT)


@pytest.mark.parametrize(("height", "count"), [(7, 3), (2, 4)])
def test_uneven_and_empty_shards_arrive_exactly(address, height, count):
    full, engine = numbered(height, 3), holding(w=(height, 3))
    refit_from(address, [{"w": rows(full, rank, count)} for rank in range(count)], engine)
    assert_same(engine.state_dict(), {"w": full})


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_checkpoint_wrapped_module."])
def test_a_wrappers_prefix_in_a_mapping_is_matched(address, prefix):
    engine = holding(w=(3,))
    refit_from(address, [{f"{prefix}w": numbered(3)}], engine)
    assert_same(engine.state_dict(), {"w": numbered(3)})


def test_names_that_share_memory_on_one_rank_only_are_not_taken_for_tied(address):
    a, b = numbered(4, 3), torch.cat([numbered(2, 3), -numbered(2, 3)])
    shared, engine = Shard(a[:2], (0, 0), (4, 3)), holding(a=(4, 3), b=(4, 3))
    held = [{"a": shared, "b": shared}, {"a": rows(a, 1, 2), "b": rows(b, 1, 2)}]
    with pytest.raises(IncompleteRefit, match="shards of b"):
        refit_from(address, held, engine)
    assert all(tensor.isnan().all() for tensor in engine.parameters())


@settings(max_examples=10)
@given(st.data(), st.lists(st.integers(1, 6), max_size=3))
def test_random_shardings_arrive_as_the_full_tensor(data, shape):
    full, engine = numbered(*shape), holding(w=shape)
    with Rendezvous() as rendezvous:
        refit_from(rendezvous.address, [{"w": s} for s in data.draw(shardings(full, 3))], engine)
    assert_same(engine.state_dict(), {"w": full})
