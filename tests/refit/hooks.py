"""Named ways for tests of whole refits to reach into a rank's or an agent's private state."""

import numpy as np

from kuberefit.net.documents import decode_ints, encode_ints
from kuberefit.net.offers import TileServer
from kuberefit.net.protocol import copy
from kuberefit.tiles.tileset import TileSet

# A Publisher


def trainer_view(publisher):
    """What it has heard from the rendezvous."""
    return publisher._rank._view.publisher


def readers_edges(publisher):
    return publisher._rank._edges


def snapshots(publisher):
    """Those that it offers."""
    return list(publisher._rank._offered.values())


def snapshot_arena(publisher):
    """That of its first slot."""
    return publisher._rank._slots[0].arena


def patch_log(publisher):
    return publisher._rank._writer._plan.log


def gpu_copy(publisher):
    return publisher._rank._writer._copy.arena


def silence(publisher, monkeypatch):
    """Its agent hears no more from it, as if that had been stopped."""
    monkeypatch.setattr(publisher._rank._connection, "send", lambda *_: None)


def own_mover(publisher_or_receiver):
    return publisher_or_receiver._rank._attachment.mover()


# A Receiver


def agreement(receiver):
    """What it has been handed, has asked and has heard."""
    return receiver._rank._agreement


def is_preparing(receiver):
    return receiver._rank._preparer._handling.locked()


def tile_numbers(receiver):
    return receiver._rank._installer._tiles.numbers.tolist()


def gpu_staging(receiver):
    return receiver._rank._installer._staging.arena


# An Agent


def staged(agent):
    """The tiles of its one replica."""
    (staging,) = agent.jobs.resources.stagings.values()
    return staging.tiles


# A TileServer


def served(server, name):
    return server._sets.get(name, ())


def mislabelled_offer(server, query, offer=TileServer.offer):
    """What it answers if it takes the bytes of its oldest TileSet for those that are asked for."""
    if sets := served(server, query.tile_set):
        oldest = min(sets, key=lambda tiles: tiles.versions.max(initial=0))
        rows, _ = oldest.tiling.find(decode_ints(query.tiles))
        query = copy(query)
        query.version = oldest.versions[0]
        query.digests = encode_ints(oldest.digests[rows])
    return offer(server, query)


def trust_holders(replace=setattr):
    """Takes out the check against the commit: whatever arrives is taken to be right."""

    def matches(tiles, rows, digests):
        tiles.target.digests[rows] = digests
        return np.ones(len(digests), bool)

    replace(TileSet, "_matches", matches)
