"""What goes wrong inside a process: bits flip, tiles get wrong labels, and needs move."""

import mmap
import multiprocessing
import os
import random
import threading
from contextlib import suppress
from pathlib import Path

import xxhash

from kuberefit.net.offers import TileServer
from kuberefit.tiles.host import HEADER
from tests.refit import hooks

SPOIL_SECONDS = 0.01
# The patches of a step begin at the start of its arena, and take more than this.
SPOILED_BYTES = 1024


class PatchSpoiler(threading.Thread):
    """Keeps flipping bits in the patches that a process has mapped, until it is stopped."""

    def __init__(self, pid, seed):
        super().__init__(daemon=True)
        self._descriptors, self._random = Path(f"/proc/{pid}/fd"), random.Random(seed)
        self._over, self.flips = threading.Event(), 0
        self.start()

    def stop(self):
        self._over.set()
        self.join()

    def run(self):
        while not self._over.wait(SPOIL_SECONDS):
            for path in self._descriptors.iterdir():
                with suppress(OSError, ValueError):  # It has been closed, or is not sized yet.
                    self._spoil(path)

    def _spoil(self, path):
        if "kuberefit-patches" in os.readlink(path):
            with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as arena:
                # The descriptor's number may have gone to another file since the first look.
                if "kuberefit-patches" in os.readlink(f"/proc/self/fd/{file.fileno()}"):
                    at = HEADER + self._random.randrange(SPOILED_BYTES)
                    arena[at] ^= 1 << self._random.randrange(8)
                    self.flips += 1


class Mislabelling:
    """While it is on, a holder takes whatever bytes it has for those that it is asked for."""

    def __init__(self):
        self.on, self.offers = (multiprocessing.RawValue("q", 0) for _ in range(2))

    def hook(self):
        honest = TileServer.offer

        def offer(server, query):
            if not self.on.value:
                return honest(server, query)
            self.offers.value += 1
            return hooks.mislabelled_offer(server, query)

        TileServer.offer = offer


class Strikes:
    """Counts what the storm has done to one engine rank, which takes one of `parts` parts."""

    def __init__(self, parts):
        self.parts = parts
        self.overwrites, self.moves = (multiprocessing.RawValue("q", 0) for _ in range(2))


class Parameters:
    """An engine rank's. They are overwritten, or their needs move, as the strikes say."""

    def __init__(self, model, strikes):
        self.model, self._strikes, self._first_part = model, strikes, model.rank
        self._overwrites, self._share, self._damaged = strikes.overwrites.value, None, False

    def installed(self):
        self._share, self._damaged = (self.model.rank, self.model.size), False

    def forward(self):
        """The last three fields of a Sample."""
        self.model.rank = (self._first_part + self._strikes.moves.value) % self.model.size
        if (overwrites := self._strikes.overwrites.value) != self._overwrites:
            self._overwrites, self._damaged, draw = overwrites, True, random.Random(overwrites)
            elements = draw.choice(list(self.model.parameters())).view(-1)
            start = draw.randrange(len(elements))
            elements[start : start + draw.choice([1, 1000, len(elements)])] = 0.5
        return digest(self.model.parameters()), self._damaged, self._share


def digest(tensors):
    state = xxhash.xxh3_64()
    for tensor in tensors:
        state.update(tensor.contiguous().numpy())
    return state.intdigest()
