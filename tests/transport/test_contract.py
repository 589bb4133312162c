"""What every transport must do, with both agents in this process."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kuberefit.errors import TransferFailed
from kuberefit.tiles.arena import Region
from tests.transport.peers import (
    MIB,
    WAIT,
    eventually,
    ints,
    new_selector,
    noise,
    region,
    registered,
    start_copy,
)

SIZE = 20 * MIB
CHOICES = ["memory", "nixl", "nixl over tcp", "sendrecv", "sendrecv in the clear"]


@pytest.fixture(scope="module", params=CHOICES)
def pair(request):
    choice = request.param.split()[0]
    with pytest.MonkeyPatch.context() as patch:
        if request.param.endswith("tcp"):
            patch.setenv("UCX_TLS", "tcp")
        with closing(new_selector()) as holder, closing(new_selector(choice)) as reader:
            reader.encrypt = not request.param.endswith("clear")
            source = registered(holder, noise(SIZE))
            holder.serve(choice)
            yield SimpleNamespace(
                choice=choice,
                holder=holder,
                reader=reader,
                source=source,
                target=registered(reader, np.zeros(SIZE, np.uint8)),
                link=lambda: reader.link(holder.endpoint(), choice),
            )


def assert_reads(pair, sources, targets, sizes):
    """The spans arrive and no other byte changes. Offsets are from the start of each buffer."""
    sources, targets, sizes = (np.asarray(c, np.int64) for c in (sources, targets, sizes))
    expected = np.zeros(int((targets + sizes).max(initial=0)) + 64, np.uint8)[:SIZE]
    pair.target[: len(expected)] = 0
    for source, target, size in zip(sources, targets, sizes, strict=True):
        expected[target : target + size] = pair.source[source : source + size]
    remote, local = sources + pair.source.ctypes.data, targets + pair.target.ctypes.data
    transfer = pair.link().read(remote, local, sizes)
    assert transfer.wait(WAIT) and transfer.settled and transfer.wait(0)
    assert transfer.landed_bytes == sizes.sum()
    assert np.array_equal(pair.target[: len(expected)], expected)


def test_a_link_is_cached_and_names_its_transport(pair):
    assert pair.link() is pair.link()
    assert pair.link().name == pair.choice


def test_a_whole_region_arrives(pair):
    assert_reads(pair, [0], [0], [SIZE])


def test_a_read_of_nothing_is_done(pair):
    assert_reads(pair, [], [], [])
    assert_reads(pair, [5, 9], [0, 0], [0, 3])


def test_rows_of_a_column_slice_arrive_both_ways(pair):
    rows = np.arange(3000)
    assert_reads(pair, 7 + rows * 4096, rows * 1000, np.full(3000, 1000))
    assert_reads(pair, rows * 1000, 7 + rows * 4096, np.full(3000, 1000))


def test_more_spans_than_one_request_holds_arrive(pair):
    rows = np.arange(66_000)
    assert_reads(pair, rows * 5, rows * 3, np.full(len(rows), 2))


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 16, 32, 48, 64, 4099, 3 * MIB]),
            st.sampled_from([0, 8]),
            st.sampled_from([1, 8, 8, 8, 5000, 128 * 1024, MIB + 1]),
        ),
        max_size=12,
    )
)
def test_any_mixture_of_spans_arrives(pair, spans):
    sources, gaps, sizes = np.array(spans, np.int64).reshape(-1, 3).T
    assert_reads(pair, sources, np.cumsum(gaps + sizes) - sizes, sizes)


def test_eight_threads_share_a_link(pair, monkeypatch):
    # sendrecv opens several streams within one host only if it has the cores for them.
    monkeypatch.setattr("kuberefit.net.transports.sendrecv.backend.usable_cores", lambda: 64)
    pair.reader.forget(pair.holder.endpoint().agent)
    pair.target[:] = 0
    link, piece = pair.link(), SIZE // 32

    def pull(thread):
        starts = range(thread * piece, SIZE, 8 * piece)
        base = pair.source.ctypes.data
        transfers = [start_copy(link, base + at, pair.target[at : at + piece]) for at in starts]
        return all(transfer.wait(WAIT) for transfer in reversed(transfers))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(pull, range(8)))
    assert np.array_equal(pair.target, pair.source)


@pytest.mark.parametrize(
    ("offset", "size"),
    [(-1, 2), (SIZE - 1, 2), (0, SIZE + 1), (0, -1), (0, 2**63 - 1), (-(2**62), 8)],
)
def test_a_span_that_leaves_the_holders_memory_is_refused(pair, offset, size):
    inner = registered(pair.reader, np.zeros(SIZE + 8, np.uint8))
    source, target = pair.source.ctypes.data, inner.ctypes.data
    with pytest.raises(TransferFailed, match="outside the memory"):
        pair.link().read(ints(source, source + offset), ints(target, target), ints(4, size))
    assert not inner.any()
    pair.reader.deregister(region(inner))
    assert_reads(pair, [0], [0], [100])


def test_a_destination_that_is_not_registered_is_refused(pair):
    with pytest.raises(TransferFailed, match="outside the memory"):
        start_copy(pair.link(), pair.source.ctypes.data, np.zeros(8, np.uint8))


def test_the_endpoint_changes_with_the_regions_alone(pair):
    before = pair.holder.endpoint().SerializeToString()
    assert_reads(pair, [0], [0], [100])
    pair.holder.serve(pair.choice)
    assert pair.holder.endpoint().SerializeToString() == before
    extra = registered(pair.holder, noise(64))
    assert pair.holder.endpoint().SerializeToString() != before
    pair.holder.deregister(region(extra))


def test_a_newer_endpoint_adds_regions_while_a_read_is_in_flight(pair):
    older = pair.holder.endpoint()
    pair.target[:] = 0
    in_flight = start_copy(pair.link(), pair.source.ctypes.data, pair.target)
    extra = registered(pair.holder, noise(4096, seed=1))
    into = registered(pair.reader, np.zeros(4096, np.uint8))
    pair.link()
    link = pair.reader.link(older, pair.choice)
    assert start_copy(link, extra.ctypes.data, into).wait(WAIT) and in_flight.wait(WAIT)
    assert np.array_equal(into, extra) and np.array_equal(pair.target, pair.source)

    pair.holder.deregister(region(extra))
    with pytest.raises(TransferFailed, match="outside the memory"):
        start_copy(pair.link(), extra.ctypes.data, into)


def test_regions_may_overlap_repeat_and_leave_in_any_order(pair):
    data, into = noise(3 * 4096, seed=2), pair.target[:4096]
    whole, inner, tail = region(data), region(data[100:200]), region(data[4096:])
    for each in (whole, inner, tail, tail):
        pair.holder.register(each)

    def reads(offset):
        assert start_copy(pair.link(), data.ctypes.data + offset, into).wait(WAIT)
        return np.array_equal(into, data[offset : offset + 4096])

    assert reads(150) and reads(300)
    for each in (whole, tail):
        pair.holder.deregister(each)
    assert reads(5000)
    with pytest.raises(TransferFailed):
        reads(150)
    pair.holder.register(whole)
    assert reads(0)
    for each in (whole, inner, tail):
        pair.holder.deregister(each)


def test_one_read_spans_a_thousand_regions(pair):
    data = noise(1000 * 64, seed=3).reshape(1000, 64)
    for row in data:
        pair.holder.register(region(row))
    offsets = np.arange(1000) * 64
    read = data.ctypes.data + offsets, pair.target.ctypes.data + offsets, np.full(1000, 64)
    assert pair.link().read(*read).wait(WAIT)
    assert np.array_equal(pair.target[: data.size], data.ravel())
    for row in data:
        pair.holder.deregister(region(row))


def test_an_agent_reads_its_own_memory(pair):
    into = registered(pair.holder, np.zeros(MIB, np.uint8))
    link = pair.holder.link(pair.holder.endpoint(), pair.choice)
    assert start_copy(link, pair.source.ctypes.data, into).wait(WAIT)
    assert np.array_equal(into, pair.source[:MIB])
    pair.holder.forget(pair.holder.endpoint().agent)
    pair.holder.deregister(region(into))


def test_a_forgotten_holder_can_be_linked_again(pair):
    link = pair.link()
    pair.reader.forget(pair.holder.endpoint().agent)
    with pytest.raises(TransferFailed, match="closed"):
        start_copy(link, pair.source.ctypes.data, pair.target[:8])
    assert_reads(pair, [3], [0], [100])


def test_deregistered_memory_is_let_go_at_both_ends(pair):
    source = registered(pair.holder, noise(MIB))
    target = registered(pair.reader, np.zeros(MIB, np.uint8))
    transfer = start_copy(pair.link(), source.ctypes.data, target)
    assert transfer.wait(WAIT)
    pair.holder.deregister(Region(source.ctypes.data, MIB))
    pair.reader.deregister(Region(target.ctypes.data, MIB))
    alive = [weakref.ref(source), weakref.ref(target)]
    gc.disable()
    try:
        del source, target
        eventually(lambda: all(ref() is None for ref in alive))
    finally:
        gc.enable()


def test_a_holder_that_does_not_serve_the_transport_is_named(pair):
    with closing(new_selector()) as silent, pytest.raises(TransferFailed, match="does not serve"):
        pair.reader.link(silent.endpoint(), pair.choice)


def test_a_closed_selector_refuses_to_read(pair):
    selector = new_selector()
    into = registered(selector, np.zeros(8, np.uint8))
    link = selector.link(pair.holder.endpoint(), pair.choice)
    assert start_copy(link, pair.source.ctypes.data, into).wait(WAIT)
    selector.close()
    selector.close()
    with pytest.raises(TransferFailed, match="closed"):
        start_copy(link, pair.source.ctypes.data, into)
    with pytest.raises(TransferFailed, match="closed"):
        selector.link(pair.holder.endpoint(), pair.choice)
