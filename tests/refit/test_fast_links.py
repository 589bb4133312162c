"""What keeps the bookkeeping of a pull from limiting a fast link."""

import numpy as np
import pytest

from benchmarks.bookkeeping import rows
from benchmarks.bookkeeping.pods import Model, tiling_of
from kuberefit.errors import TransferFailed
from kuberefit.net import fetch, offers, traffic
from kuberefit.net.documents import decode_ints
from kuberefit.net.offers import Lacking, TileServer
from kuberefit.net.transports.regions import FEW_SPANS, HOST, RegionTable, Spans
from kuberefit.tiles.layout import tile_numbers
from kuberefit.tiles.tileset import TileSet
from kuberefit.v1.rendezvous_pb2 import Holding
from tests.refit.rig import WAIT
from tests.transport.machines import pretend_rdma

MIB = 1 << 20


@pytest.mark.parametrize("offloaded", [False, True])
def test_batches_outgrow_a_cache_only_where_their_bytes_pass_none(offloaded):
    batches = []

    class Instant:
        """A link, and its transfers."""

        rdma, settled = False, True

        def offloaded(self, local):
            return offloaded

        def read(self, remote, local, sizes):
            batches.append(sizes.sum())
            return self

        def wait(self, timeout):
            return True

    sizes = np.full(2000, MIB)
    reads = traffic.Reads(Holding(), Instant(), None, sizes, sizes, sizes, lambda tiles: True)
    traffic.Traffic([reads], lambda: None, rate=400e9).run()
    assert sum(batches) == sizes.sum() and (max(batches) > traffic.MAX_BATCH_BYTES) == offloaded


def test_a_large_batch_over_rdma_is_digested_on_several_threads(job, monkeypatch):
    pretend_rdma(monkeypatch)
    monkeypatch.setattr(fetch, "BYTES_PER_DIGEST_THREAD", 64)
    monkeypatch.setattr(fetch, "MAX_DIGEST_THREADS", 5)
    trainer = job.trainer(transport="auto")
    trainer.publish(1)
    threads, digest = set(), fetch.TileSetSink.take_tiles

    def noting(sink, rows):
        arena = sink._tiles.arena
        monkeypatch.setattr(
            arena, "digest", lambda p, n=1: threads.add(n) or type(arena).digest(arena, p, n)
        )
        return digest(sink, rows)

    monkeypatch.setattr(fetch.TileSetSink, "take_tiles", noting)
    model, receiver = job.engine(transport="auto")
    receiver.update(1, WAIT)
    assert model.holds(trainer.full) and 5 in threads


def test_a_fast_follower_asks_for_more_tiles_at_a_time_and_misses_none():
    lacks, numbers = np.ones(100 * offers.HEAD_TILES, bool), np.arange(100 * offers.HEAD_TILES)
    left = offers.Backlog(lambda among: Lacking(*[numbers[among][lacks[among]]] * 5))
    heads = []
    while left.next_round(400e9 * (len(heads) % 2)):
        heads.append(len(left.head.rows))
        assert left.nbytes == numbers[lacks].sum()
        lacks[left.head.rows[-(len(left.head.rows) + 1) // 2 :]] = False
    assert not lacks.any()
    assert heads[0] == offers.HEAD_TILES and heads[1] > 30 * offers.HEAD_TILES


def test_a_holder_offers_only_the_tiles_whose_numbers_and_digests_it_has():
    numbers = tile_numbers(np.array([3, 1, 3]), np.array([7, 0, 2]))
    server = offers.TileServer()
    server.put("s", [TileSet.holding(tiling_of(numbers, 8), None, np.array([10, 11, 12]), 1)])
    strangers = [-1, 0, numbers[1] + 1, numbers[0] + 1, 2**63 - 1, -(2**63)]
    asked = np.array([(n, digest) for n in [*numbers, *strangers] for digest in (10, 12, 13)]).T
    query = Lacking(asked[0], asked[0], asked[0], asked[1], 0 * asked[0]).query("s", version=5)
    offered = np.delete(np.arange(len(asked.T)), decode_ints(server.offer(query).absent))
    assert asked.T[offered].tolist() == [[numbers[0], 10], [numbers[2], 12]]


@pytest.mark.parametrize(
    ("address", "size"), [(999, 1), (1999, 2), (1500, 0), (1500, -1), (2**62, 2**62 + 2**61)]
)
def test_one_span_outside_its_region_fails_a_large_read(address, size):
    table = RegionTable("holder", np.array([[7, 1000, 1000, HOST]]))
    addresses, sizes = np.full((2, 2 * FEW_SPANS), 1000)
    assert Spans.within(table, addresses, sizes).keys.tolist() == [7] * len(sizes)
    addresses[-1], sizes[-1] = address, size
    with pytest.raises(TransferFailed, match="outside"):
        Spans.within(table, addresses, sizes)


def test_in_the_benchmark_each_replica_pulls_every_byte_and_the_follower_from_its_parent():
    (first,), (follower,) = rows.pulls(Model(1000, 10**9, trainers=3), 1)
    assert first.nbytes == first.trainer_bytes == follower.nbytes == 10**9
    assert follower.trainer_bytes < follower.nbytes / 10


def test_a_reader_that_waits_is_woken_only_by_what_it_waits_for():
    server, looks = TileServer(), []

    def look():
        looks.append(len(looks))
        server.announce(["other", "wanted"] if len(looks) == 1 else ["other"])

    assert server.wait_for(["wanted"], look, 1) is None and looks == [0, 1]
