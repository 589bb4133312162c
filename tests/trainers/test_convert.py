import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from kuberefit import UnsupportedReshard
from kuberefit.trainer.sources.source import Source
from tests.trainers.whole import assert_same, numbered, put_together, rows, shardings


def converted(full, convert, ranks=3, dim=0, **options):
    shards = [
        {name: rows(t, rank, ranks, dim) for name, t in full.items()} for rank in range(ranks)
    ]
    return [Source(held, convert=convert, **options).read() for held in shards]


@st.composite
def reshapes(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        rest = size // math.prod(shape)
        shape.append(draw(st.sampled_from([n for n in range(1, rest + 1) if rest % n == 0])))
    return [*shape, size // math.prod(shape)]


@st.composite
def operations(draw, x):
    dim = draw(st.integers(-x.ndim, x.ndim - 1))
    size = x.shape[dim]
    at, step = draw(st.integers(0, size - 1)), draw(st.integers(1, 3))
    order, shape = draw(st.permutations(range(x.ndim))), draw(reshapes(x.numel()))
    picks = draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=5))
    before = (slice(None),) * (dim % x.ndim)
    choices = {
        "reshape": lambda t: t.reshape(shape),
        "flatten": lambda t: t.flatten(dim),
        "permute": lambda t: t.permute(order),
        "transpose": lambda t: t.transpose(0, dim).contiguous(),
        "slice": lambda t: t[(*before, slice(at, None, step))],
        "select": lambda t: t.select(dim, at)[None],
        "split": lambda t: torch.cat(t.split(step, dim)[::-1], dim),
        "chunk": lambda t: t.chunk(step, dim)[-1],
        "unbind": lambda t: torch.stack(t.unbind(dim), -1),
        "squeeze": lambda t: t.squeeze().unsqueeze(0),
        "expand": lambda t: t.expand(2, *t.shape),
        "repeat": lambda t: t.repeat_interleave(2, dim),
        "tile": lambda t: t.tile(2),
        "index": lambda t: t[(*before, picks)],
        "pad": lambda t: pad(t, (step, 1), value=-1),
        "zeros": lambda t: torch.cat([t, torch.zeros_like(t)], dim),
        "cast": lambda t: t.bfloat16().float(),
        "arithmetic": lambda t: t * 3 + t,
        "in place": lambda t: t.data.clone().add_(1).mul_(t),
    }
    return choices[draw(st.sampled_from(sorted(choices)))]


@settings(max_examples=250)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=3))
def test_random_chains_on_random_shards_equal_the_chain_on_the_full_tensor(data, shape):
    full = expected = numbered(*shape, first=250)
    chain = []
    for _ in range(data.draw(st.integers(1, 5))):
        chain.append(data.draw(operations(expected)))
        expected = chain[-1](expected)

    def convert(tensors):
        tensor = tensors["w"]
        for operation in chain:
            tensor = operation(tensor)
        return {"out": tensor}

    held = data.draw(shardings(full, 3))
    helds = [Source({"w": shards}, convert=convert).read() for shards in held]
    assert_same(put_together(helds), {"out": expected})


def regrouping(w):
    q, k = w["qk"].split([8, 4])
    return {
        "renamed": w["a"].T,
        "q": q.view(2, 2, 2, 6).transpose(1, 2).reshape(8, 6),
        "k": k,
        "fused": torch.cat([w["a"], w["b"]]),
        "stacked": torch.stack([w["a"], w["b"]], dim=1),
    }


def weights():
    return {"qk": numbered(12, 6), "a": numbered(7, 6, first=100), "b": numbered(7, 6, first=200)}


@pytest.mark.parametrize("dim", [0, 1])
def test_regroupings_are_views_of_the_local_shards(dim):
    shards = [{name: rows(t, rank, 3, dim) for name, t in weights().items()} for rank in range(3)]
    helds = [Source(held, convert=regrouping).read() for held in shards]
    assert_same(put_together(helds), regrouping(weights()))
    for given_, held in zip(shards, helds, strict=True):
        local = {shard.tensor.data_ptr() for shard in given_.values()}
        assert {piece.tensor.untyped_storage().data_ptr() for piece in held.pieces} <= local


def test_the_geometry_of_convert_is_worked_out_once_and_new_values_still_arrive(monkeypatch):
    full = weights()

    def convert(w):
        return {"sum": w["a"] + w["b"], **regrouping(w)}

    source = Source(full, convert=convert)
    first = source.read()
    monkeypatch.delattr("kuberefit.trainer.sources.tracing._apply")
    full["a"] = full["a"] + 0.5
    full["b"].mul_(2)
    with torch.inference_mode():
        second = source.read()
    assert second.catalog is first.catalog
    assert_same(put_together([second]), convert(full))


def test_a_tensor_that_convert_closes_over_is_read_afresh():
    scale = torch.ones(6)

    def convert(w):
        return {"a": w["a"] * (scale * 2), "scale": scale + 1}

    source = Source({"a": numbered(7, 6)}, convert=convert)
    first = source.read()
    scale += 4
    assert_same(put_together([source.read()]), convert({"a": numbered(7, 6)}))
    assert source.read().catalog is first.catalog


def test_an_interleave_is_one_piece_rather_than_one_for_each_column():
    full = {"gate": numbered(6, 500), "up": -numbered(6, 500)}

    def convert(w):
        return {"gate_up": torch.stack([w["gate"], w["up"]], dim=-1).flatten(1)}

    helds = converted(full, convert)
    assert_same(put_together(helds), convert(full))
    assert [len(held.pieces) for held in helds] == [1, 1, 1]


def test_a_final_cast_is_left_to_the_copy_but_its_rounding_is_never_skipped():
    full = {"a": numbered(7, 6) / 7}

    def convert(w):
        return {"a": w["a"].bfloat16()}

    helds = converted(full, convert)
    assert {piece.tensor.dtype for held in helds for piece in held.pieces} == {torch.float32}
    assert_same(put_together(helds), convert(full))
    widened = put_together(converted(full, convert, dtype=torch.float32))
    assert_same(widened, {"a": full["a"].bfloat16().float()})


def test_any_operation_runs_on_tensors_that_the_rank_holds_whole():
    full = {"w": numbered(7, 6), "p.lora_A": numbered(2, 6), "p.lora_B": numbered(7, 2)}

    def convert(w):
        merged = w["w"] + w["p.lora_B"] @ w["p.lora_A"]
        return {"w": merged.half() / merged.abs().max(), "top": merged.max(dim=1).values}

    sources = [Source(full, convert=convert)]
    assert_same(put_together([source.read() for source in sources]), convert(full))

    def add(w):
        return {"w": w["w"] + w["p.lora_B"] @ w["p.lora_A"]}

    mixed = [Source(full | {"w": rows(full["w"], rank, 2)}, convert=add) for rank in range(2)]
    assert_same(put_together([source.read() for source in mixed]), add(full))


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda t: t / t.max(), "max to a, which this rank holds only a part of"),
        (lambda t: t + t.T, "add to a, which is not sharded like"),
        (lambda t: t.mul_(2), "mul_ to a, which it may not change in place"),
        (lambda t: t.clone()[0].mul_(2), "mul_ to a, which it may not change in place"),
        (lambda t: (own := t + 1, own[0], own.mul_(2))[1], "mul_ to a, which it may not change"),
        (lambda t: setattr(t, "data", t + 1), "assigns to a tensor's data"),
        (lambda t: torch.empty(6, 6).copy_(t), "copy_ to a"),
        (lambda t: t * t[0, 0].item(), "to a, which has no values"),
        (lambda t: t + torch.rand_like(t), "would differ from rank to rank"),
        (lambda t: t.view(5, 5), "convert failed"),
        (lambda t: t.numpy(), "convert failed"),
        (lambda t: [t], "gave 'a' a list"),
    ],
)
def test_what_would_need_a_gather_is_refused_by_name(operation, message):
    with pytest.raises(UnsupportedReshard, match=message):
        converted({"a": numbered(6, 6)}, lambda w: {"a": operation(w["a"])})


def test_a_tensor_given_under_two_names_is_sent_once():
    helds = converted({"e": numbered(2, 3)}, lambda w: {"e": w["e"], "head": w["e"].clone()})
    assert [held.catalog.aliases for held in helds] == [{"head": "e"}, {"head": "e"}, {}]
    assert_same(put_together(helds), {"e": numbered(2, 3), "head": numbered(2, 3)})
