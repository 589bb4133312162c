"""Through a map, every C body gives the reference's results and bytes, and those are right."""

import numpy as np
import pytest

from kuberefit.kernels import reference
from kuberefit.kernels.mapped import Reference
from tests.kernels.cases import Memory
from tests.kernels.mapped_cases import ITEM_SIZES, SHIFTS, MappedCase


def cases(seed):
    for item_size in ITEM_SIZES:
        for shift in SHIFTS:
            yield MappedCase(
                Memory(np.random.default_rng([seed, item_size, shift])), item_size, shift
            )


def on_each_body(case, call):
    return case.memory.on_each_body(
        lambda body: np.array(call(Reference() if body is reference else body)).tolist()
    )


def check_apply(case, threads):
    before, live_before, padding = case.digests(), case.live_digest(), case.padding()

    tiles, live = on_each_body(case, lambda b: b.apply_mapped(case.tiles, case.patches, threads))

    assert (before + tiles).tolist() == case.digests().tolist()
    assert live_before + np.sum(live) == case.live_digest()
    same = list(map(np.array_equal, case.contents(), case.new))
    assert np.all(same, where=case.sound) and case.padding() == padding


def check_write(case, threads):
    padding = case.padding()

    digests = on_each_body(case, lambda body: body.write_mapped(case.tiles, case.staged, threads))

    assert all(map(np.array_equal, case.contents(), case.new)) and case.padding() == padding
    assert digests == case.digests().tolist()


@pytest.mark.parametrize("seed", range(2))
def test_a_digest_is_that_of_the_tile_as_it_was_sent(seed):
    for case in cases(seed):
        digests = on_each_body(case, lambda body, case=case: body.digest_mapped(case.tiles, 1))
        assert digests == case.digests().tolist()


@pytest.mark.parametrize("seed", range(4))
def test_apply_returns_both_true_changes_even_for_a_malformed_patch(seed):
    for case in cases(seed):
        check_apply(case, 1)


@pytest.mark.parametrize("seed", range(2))
def test_a_whole_tile_lands_where_the_map_says_and_nowhere_else(seed):
    for case in cases(seed):
        check_write(case, 1)


@pytest.mark.parametrize("check", [check_apply, check_write])
def test_threads_keep_each_others_nibbles_across_windows_and_sections(check):
    check(MappedCase(Memory(np.random.default_rng(0)), 1, 0, 1024, 4200, 1), 3)
