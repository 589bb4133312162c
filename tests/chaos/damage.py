"""Bits that flip in memory."""

import mmap
import os
import random
import threading
from contextlib import suppress
from pathlib import Path

from kuberefit.tiles.host import HEADER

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


class Parameters:
    """An engine's, which something overwrites whenever the storm's counter `strikes` grows."""

    def __init__(self, model, strikes):
        self._model, self._strikes, self._seen = model, strikes, strikes.value
        # Since the last install.
        self.damaged = False

    def suffer(self):
        if (strikes := self._strikes.value) != self._seen:
            self._seen, self.damaged, draw = strikes, True, random.Random(strikes)
            elements = draw.choice(list(self._model.parameters())).view(-1)
            start = draw.randrange(len(elements))
            elements[start : start + draw.choice([1, 1000, len(elements)])] = 0.5
