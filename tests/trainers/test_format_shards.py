"""Quantised bits do not depend on the sharding, and no rank's failure leaves another waiting."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from kuberefit import (
    IncompleteRefit,
    NotFinite,
    Publisher,
    Receiver,
    RefitTimeout,
    Shard,
    UnsupportedReshard,
)
from kuberefit.trainer.formats import exchange, quantized
from kuberefit.trainer.sources.sharding import FlatShard
from tests.trainers.formats import (
    FORMATS,
    LINEAR,
    RULES,
    Rank,
    assert_same_bits,
    engine_for,
    in_threads,
    int4,
    joined,
    saved,
    together,
    values,
    weights_for,
)
from tests.trainers.whole import rows, shardings


def by_rows(weights, count, dim=0):
    return [
        {n: rows(w, rank, count, dim % w.ndim) for n, w in weights.items()} for rank in range(count)
    ]


@pytest.fixture
def collectives():
    with mock.patch.object(exchange, "_all_reduce", wraps=exchange._all_reduce) as counted:
        yield counted


@pytest.mark.parametrize("name", RULES)
@settings(max_examples=8, deadline=None, derandomize=True, phases=[Phase.generate])
@given(data=st.data())
def test_any_boxes_on_any_ranks_give_the_bits_of_the_whole(name, data):
    weights = weights_for(name)
    held = {key: data.draw(shardings(weight, 3)) for key, weight in weights.items()}
    ranks = in_threads([{key: held[key][n] for key in held} for n in range(3)], FORMATS[name])
    expected = quantized(weights, FORMATS[name])
    edges = {(key, dim): [3, 7] for key, t in expected.items() for dim in range(t.ndim)}
    assert_same_bits(joined(together(ranks, 1, edges=edges)), expected)


@pytest.mark.parametrize("name", RULES)
def test_flat_shards_that_cut_words_take_one_collective_and_nvfp4_two(name, collectives):
    weights = weights_for(name)
    key, flat = next(iter(weights)), next(iter(weights.values())).view(-1)
    edges = [0, 3, 4, 1001, len(flat)]
    runs = [FlatShard(flat[a:b], a, weights[key].shape, None) for a, b in itertools.pairwise(edges)]
    ranks = in_threads([weights | {key: run} for run in runs], FORMATS[name])
    for version in (1, 2):
        collectives.reset_mock()
        flat.copy_(values(len(flat), seed=version))
        assert_same_bits(joined(together(ranks, version)), quantized(weights, FORMATS[name]))
    assert collectives.call_count == len(ranks) * (2 if name == "nvfp4" else 1)
    assert all(len(call.args[1]) < 100 for call in collectives.call_args_list)


@pytest.mark.parametrize("name", ["fp8", "int4", "mxfp8"])
def test_ranks_that_cut_nothing_publish_in_turn_with_no_collective(name, collectives):
    weights = {LINEAR: values(256, 160)}
    results = [rank.publish(1) for rank in in_threads(by_rows(weights, 2), FORMATS[name])]
    assert_same_bits(joined(results), quantized(weights, FORMATS[name]))
    assert not collectives.called


def test_a_rank_whose_blocks_are_whole_waits_for_none_of_those_that_share():
    weight = values(256, 128)
    held = [
        {LINEAR: Shard(weight[a:b], (a, 0), weight.shape)}
        for a, b in [(0, 128), (128, 130), (130, 256)]
    ]
    first, *others = in_threads(held, FORMATS["fp8"])
    early = [first.publish(version) for version in (1, 2)]
    for version, result in enumerate(early, 1):
        expected = quantized({LINEAR: weight}, FORMATS["fp8"])
        assert_same_bits(joined([result, *together(others, version)]), expected)


@pytest.mark.parametrize("name", ["fp8", "int4"])
def test_a_copy_of_one_piece_gets_the_rest_of_its_blocks_from_a_rank_that_has_all(name):
    weight = values(4, 32)
    left, right = (Shard(weight[:, a:b], (0, a), weight.shape) for a, b in [(0, 1), (1, 32)])
    ranks = in_threads([{LINEAR: [left, right]}, {LINEAR: left}], FORMATS[name])
    assert_same_bits(joined(together(ranks, 1)), quantized({LINEAR: weight}, FORMATS[name]))


def test_shards_may_change_on_some_ranks_between_versions():
    weight = values(120, 128)
    held = by_rows({LINEAR: weight}, 3)
    ranks, expected = in_threads(held, FORMATS["fp8"]), quantized({LINEAR: weight}, FORMATS["fp8"])
    together(ranks, 1)
    for version, edge in [(2, 10), (3, 0), (4, 40)]:
        held[0][LINEAR] = Shard(weight[:edge], (0, 0), weight.shape)
        held[1][LINEAR] = Shard(weight[edge:80], (edge, 0), weight.shape)
        assert_same_bits(joined(together(ranks, version)), expected)


@pytest.mark.parametrize("failing", [1, 2])
@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_a_rank_that_fails_is_named_at_once_and_the_next_version_is_right(name, failing):
    weights = {LINEAR: values(120, 128)}
    held = by_rows(weights, 3)
    ranks = in_threads(held, FORMATS[name])
    for version in range(1, failing):
        together(ranks, version)
    with mock.patch.dict(held[1], {"broken": "no tensor"}):
        errors = together(ranks, failing)
    assert [type(error) for error in errors] == [UnsupportedReshard] * 3
    assert str(errors[0]) == str(errors[2]) == f"Trainer rank 1: {errors[1]}"
    assert_same_bits(joined(together(ranks, failing + 1)), quantized(weights, FORMATS[name]))


def test_a_rank_that_never_calls_costs_the_deadline_and_is_named():
    weights = {LINEAR: values(120, 128)}
    ranks = in_threads(by_rows(weights, 2), FORMATS["fp8"])
    with pytest.raises(RefitTimeout, match="not called for it on rank 1"):
        ranks[0].publish(1, seconds=0.1)
    with pytest.raises(RefitTimeout, match="Trainer rank 0"):
        ranks[1].publish(1)
    assert_same_bits(joined(together(ranks, 2)), quantized(weights, FORMATS["fp8"]))


def test_ranks_never_mix_the_maxima_of_two_versions():
    ranks = in_threads(by_rows({LINEAR: values(120, 128)}, 2), FORMATS["fp8"])
    together(ranks, 1)
    ahead = mock.Mock(publish=lambda version: ranks[1].publish(version + 1))
    errors = together([ranks[0], ahead], 2)
    assert all("another version" in str(error) for error in errors)


def test_a_nan_in_a_cut_block_is_refused_by_every_rank_that_shares_it():
    held = by_rows({LINEAR: values(4, 32)}, 2, dim=1)
    held[1][LINEAR].tensor[0, 0] = torch.nan
    assert list(map(type, together(in_threads(held, int4(32)), 1))) == [NotFinite] * 2


def test_a_gap_within_a_packed_word_is_not_filled_with_zeros():
    weight = values(2, 32)
    held = [{LINEAR: Shard(weight[:, a:b], (0, a), (2, 32))} for a, b in [(0, 3), (4, 32)]]
    assert isinstance(together(in_threads(held, int4(32)), 1)[0], IncompleteRefit)


def test_ranks_with_no_process_group_may_cut_blocks_only_among_their_own_shards(address):
    weight = values(256, 128)
    expected = quantized({LINEAR: weight}, FORMATS["fp8"])
    engine, edges = engine_for(expected), [[(0, 50), (50, 128)], [(128, 256)]]
    held = [{LINEAR: [Shard(weight[a:b], (a, 0), weight.shape) for a, b in own]} for own in edges]
    options = {"quantize": FORMATS["fp8"], "world_size": 2, "run": "a", "rendezvous": address}
    with contextlib.ExitStack() as stack:
        publishers = [stack.enter_context(Publisher(held[n], rank=n, **options)) for n in (0, 1)]
        for publisher in publishers:
            publisher.publish(1)
        stack.enter_context(Receiver(engine, rendezvous=address)).update(1, 60)
        held[0][LINEAR].pop()
        with pytest.raises(UnsupportedReshard, match=f"{LINEAR}.*torch.distributed group"):
            publishers[0].publish(2)
    assert_same_bits(engine.state_dict(), expected)


def test_ranks_with_no_process_group_keep_a_global_scale_or_refuse(tmp_path):
    weights = {LINEAR: values(8, 64)}
    expected = quantized(weights, FORMATS["nvfp4"])
    held, base = by_rows(weights, 2), saved(tmp_path, expected, FORMATS["nvfp4"])
    ranks = [Rank(held[n], base, ("", n, 2)) for n in (0, 1)]
    assert_same_bits(joined([rank.publish(1) for rank in ranks]), expected)
    held[1][LINEAR].tensor.mul_(100)
    for rank in (ranks[1], Rank(held[0], FORMATS["nvfp4"], ("", 0, 2))):
        with pytest.raises(UnsupportedReshard, match=f"{LINEAR} needs a new global scale"):
            rank.publish(2)
