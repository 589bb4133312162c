"""Random tiles behind random maps, for each body of the passes through a map."""

import ctypes
import functools
import math

import numpy as np

from kuberefit.kernels import Patches, reference
from kuberefit.kernels.mapped import MappedTiles, Sections
from tests.kernels.cases import columns, ints, tile_of
from tests.support.maps import random_map

ITEM_SIZES, SHIFTS = [1, 2, 4, 8, 16], [0, 0, 1, 2, 3, 4, 5, 6, 8]


class MappedCase:
    """A live tensor that some tiles cover between them, with a patch and a whole copy of each."""

    def __init__(self, memory, item_size, shift, height=None, width=None, planes=None):
        self.memory, random = memory, memory.random
        planes, height = planes or int(random.integers(1, 4)), height or int(random.integers(1, 50))
        row_size = (width or int(random.integers(1, 13))) * max(item_size, (1 << shift) // 2)
        recoded = random.random() < 0.3
        shape = height, row_size // item_size
        layout, plane = random_map(random, shape, item_size, 1 << shift, True, recoded)
        pitch = 2 * plane + -2 * plane % (1 << shift)
        self.nbytes = planes * pitch // 2
        self.live = memory.place(memory.noise(self.nbytes).tobytes(), 16)
        across = functools.reduce(np.add.outer, layout.axes[1:]).ravel()[:: 1 << shift]
        tables = [memory.place(table.tobytes(), 8) for table in (layout.axes[0], across)]
        forward = np.frombuffer(layout.values or b"", np.uint8)
        values = recoded and memory.place(forward.tobytes() + bytes(np.argsort(forward).tolist()))
        self._values = forward if recoded else np.arange(256).astype(np.uint8)
        places = functools.reduce(np.add.outer, [np.arange(planes) * pitch, *layout.axes]).ravel()

        items = planes * math.prod(shape)
        edges = np.unique([0, items, *random.integers(items, size=5)]) * item_size
        self._places = np.split(places, 2 * edges[1:-1])
        where = (0, height, pitch, *tables, shift, values, 1)
        rows = [
            (self.live, size, item_size, row_size, skip, *where)
            for skip, size in zip(edges, np.diff(edges), strict=False)
        ]
        self.tiles = MappedTiles(*columns(rows))
        self._unit = f"<u{min(item_size, 8)}"
        patches, self.new = zip(*map(memory.history, self.contents()), strict=True)
        # For these tiles, the patch leads to what `new` has.
        self.sound = random.random(len(patches)) < 0.6
        patches = [
            p if sound else memory.damage(p) for p, sound in zip(patches, self.sound, strict=True)
        ]
        self.patches = Patches(ints(*map(memory.place, patches)), ints(*map(len, patches)))
        self.staged = ints(*(memory.place(units.tobytes(), 16) for units in self.new))

    def nibbles(self):
        data = np.frombuffer(ctypes.string_at(self.live, self.nbytes), np.uint8)
        return np.column_stack([data & 15, data >> 4]).ravel()

    def padding(self):
        return np.delete(self.nibbles(), np.concatenate(self._places)).tobytes()

    def contents(self):
        """Each tile's units, read with the map's own axes and not with the tables."""
        nibbles, inverse = self.nibbles(), np.argsort(self._values).astype(np.uint8)
        own = [nibbles[places] for places in self._places]
        return [inverse[each[::2] | each[1::2] << 4].view(self._unit) for each in own]

    def digests(self):
        return np.concatenate([reference.digest(tile_of(units), 1) for units in self.contents()])

    def live_digest(self):
        sections = Sections.of(ints(self.live), ints(self.nbytes))
        return sections.total(reference.digest(sections.tiles, 1), 1)
