"""A replica's patches move when they outgrow their arena, while a follower may be reading them."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import numpy as np
import pytest

from benchmarks.bookkeeping.pods import tiling_of
from kuberefit.net.fetch import TileSetSink
from kuberefit.net.mover import Mover
from kuberefit.net.offers import Lacking, Offer
from kuberefit.net.sources import Attempt, Holders, Sources
from kuberefit.net.staging import fill
from kuberefit.tiles.arena import Region
from kuberefit.tiles.patch_log import MIN_ARENA_BYTES, PatchWriter
from kuberefit.tiles.tileset import Target, TileSet
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.rendezvous_pb2 import Holding
from tests.refit.rig import WAIT

NAME, FIRST_PATCH = "weights", b"a patch."
FIRST, SECOND = np.arange(2).reshape(2, 1)


class Relay:
    """A replica that has the patch of its first tile, and one that follows it."""

    def __init__(self, parent, follower, transport):
        self.parent, self.follower, self._transport = parent, follower, transport
        tiling = tiling_of(np.arange(2), 16 * MIN_ARENA_BYTES)
        log = PatchWriter(tiling.sizes, parent.allocate_for_patches)
        self.tiles = TileSet(tiling, None, log)
        self.tiles.aim_at(Target(np.array([10, 11]), "run", 1))
        self.tiles.record(slice(None), 0)
        self.tiles.aim_at(Target(np.array([20, 21]), "run", 2))
        parent.serve(transport)
        self._sink = TileSetSink(parent, NAME, self.tiles, lambda nbytes: None)
        self._sink.room_for_patches(FIRST, np.array([len(FIRST_PATCH)]))
        self.first_arena = log.steps[-1].arena
        self.first_arena.array()[: len(FIRST_PATCH)] = list(FIRST_PATCH)
        self._sink.take_patches(FIRST, np.array([0]))

    def outgrow(self):
        self._sink.room_for_patches(SECOND, np.array([2 * MIN_ARENA_BYTES]))
        assert self.tiles.log.steps[-1].arena is not self.first_arena

    def ask(self):
        holding = Holding(contact=self.parent.contact)
        sizes = self.tiles.tiling.sizes[FIRST]
        lacking = Lacking(FIRST, FIRST, sizes, np.array([20]), np.array([1]))
        (answer,) = self.follower.query([(holding, lacking.query(NAME, 2))])
        return Offer.decode(holding, lacking, answer)

    def read(self, offer):
        landing = np.zeros(len(FIRST_PATCH), np.uint8)
        self.follower.register([Region(landing.ctypes.data, landing.nbytes, owner=landing)])
        link = self.follower.link(offer.holding, self._transport)
        local = np.array([landing.ctypes.data])
        assert link.read(offer.patch_addresses, local, offer.patch_sizes).wait(WAIT)
        return landing.tobytes()


@pytest.fixture(params=["sendrecv", "nixl"])
def relay(request):
    movers = (Mover(name, interface="", host="127.0.0.1", folder=None) for name in "ab")
    with closing(next(movers)) as parent, closing(next(movers)) as follower:
        yield Relay(parent, follower, request.param)


def test_an_offer_from_before_the_move_can_still_be_read(relay):
    offer = relay.ask()
    relay.outgrow()
    relay.ask()  # The follower now has the parent's newest list of regions.
    assert relay.read(offer) == FIRST_PATCH


def test_no_offer_names_the_new_arena_before_it_is_registered(relay, monkeypatch):
    register, asked = relay.parent.register, []
    with ThreadPoolExecutor(1) as pool:

        def late(regions):
            asked.append(pool.submit(relay.ask))
            wait(asked, 0.3)
            register(regions)

        monkeypatch.setattr(relay.parent, "register", late)
        relay.outgrow()
        assert relay.read(asked[0].result(WAIT)) == FIRST_PATCH


def test_the_old_arena_is_let_go_before_the_next_version_is_pulled(relay, monkeypatch):
    relay.outgrow()
    gone, deregister = [], relay.parent.deregister
    monkeypatch.setattr(relay.parent, "deregister", lambda old: gone.extend(old) or deregister(old))
    monkeypatch.setattr("kuberefit.net.staging.fetch", lambda *_: None)
    relay.tiles.aim_at(Target(np.array([30, 31]), "run", 3))
    fill(relay.parent, NAME, relay.tiles, Sources(Holders(relay.parent, None), Attempt(Commit())))
    assert gone == list(relay.first_arena.regions)
