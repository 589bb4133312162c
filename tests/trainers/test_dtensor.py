import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kuberefit import UnsupportedReshard
from tests.trainers import layouts, megatron
from tests.trainers.whole import assert_same, numbered, put_together

placement = st.tuples(st.sampled_from(["copy", "chunk", "thirds"]), st.integers(0, 1))


@settings(max_examples=150)
@given(st.tuples(st.integers(1, 13), st.integers(1, 7)), st.tuples(placement, placement))
def test_random_placements_give_back_the_full_tensor(ranks, shape, placements):
    helds = ranks.call(layouts.read_placed, shape, placements)
    assert_same(put_together(helds), {"w": numbered(*shape)})


def test_fsdp_over_a_fused_tensor_parallel_weight(ranks):
    helds = ranks.call(layouts.read, layouts.packed_fsdp_tp)
    assert_same(put_together(helds), {"weight": numbered(8, 3)})


def test_fsdp1_can_be_published_through_its_state_dict(ranks):
    helds = ranks.call(layouts.read, layouts.fsdp1_state_dict)
    assert_same(put_together(helds), layouts.network().state_dict())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (layouts.partial, r"w has the placement Partial.*redistribute"),
        (layouts.misdeclared, r"w has a local tensor of \[3\].*give this rank \[2\]"),
    ],
)
def test_layouts_that_hide_their_values_are_refused_by_name(ranks, build, message):
    with pytest.raises(UnsupportedReshard, match=message):
        ranks.call(layouts.read, build)


def test_ranks_agree_on_a_run_without_waiting_for_each_other(ranks):
    def names(attempt, order):
        found = [ranks.call(layouts.joined, attempt, only=[rank])[0] for rank in order]
        assert [(rank, size) for rank, size, *_ in found] == [(rank, 4) for rank in order]
        return {name for _, _, name, _ in found}

    first, second = names("1", [3, 0, 2, 1]), names("1", [0, 1, 2, 3])
    # One rank made a third Publisher before the crash, and the others did not.
    interrupted, restarted = names("1", [2]), names("2", [1, 2, 3, 0])
    assert len(first) == len(second) == len(restarted) == 1
    assert len(first | second | interrupted | restarted | {""}) == 5


def test_two_launches_under_one_name_are_told_apart(ranks):
    first, second = ({each[2:] for each in ranks.call(layouts.joined, n, "grpo")} for n in "34")
    assert len(first) == len(second) == 1 and first != second
    assert {run for run, _ in first | second} == {"grpo"}


def test_a_rank_that_had_to_try_again_joins_the_others(ranks):
    ranks.call(layouts.joined, "5", "", None, None, True, only=[2])
    assert len({each[2:] for each in ranks.call(layouts.joined, "5")}) == 1


def test_some_ranks_of_a_group_agree_on_a_run_and_more_than_it_has_must_name_one(ranks):
    found = [ranks.call(layouts.joined, "6", "", n, 2, only=[2 * n + 1])[0] for n in range(2)]
    assert found[0][2:] == found[1][2:] != ("", "")
    with pytest.raises(ValueError, match="run="):
        ranks.call(layouts.joined, "6", "", 0, 8, only=[0])


def test_megatrons_parameters_are_refused_as_parts_when_they_come_without_their_model(ranks):
    with pytest.raises(UnsupportedReshard, match="part under Megatron's tensor"):
        ranks.call(layouts.read, megatron.parameters_alone)
