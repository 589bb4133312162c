"""Random layout maps, and what they make of a parameter, worked out nibble by nibble."""

import functools
import math

import numpy as np
import torch

from kuberefit.inference.layouts.maps import LayoutMap


def random_map(random, shape, item_size, piece, padded=False, recoded=False):
    """Splits each axis, reorders the parts and shuffles each one. Returns it with the live size.

    The last `piece` nibbles, which must divide a row, stay together.
    """
    sizes, kept = [*shape, 2 * item_size], []
    for axis in range(len(sizes) - 1, -1, -1):
        kept.insert(0, math.gcd(sizes[axis], piece))
        piece //= kept[0]
    parts = []
    for axis, (size, inner) in enumerate(zip(sizes, kept, strict=True)):
        left = size // inner
        low = int(random.choice([n for n in range(1, left + 1) if left % n == 0]))
        parts += [(axis, left // low, low * inner), (axis, low, inner)]
    axes = [np.zeros(size, np.int64) for size in sizes]
    stride = 1
    for axis in range(len(sizes) - 1, -1, -1):
        axes[axis] += np.arange(sizes[axis]) % kept[axis] * stride
        stride *= kept[axis]
    for number in random.permutation(len(parts)):
        axis, size, step = parts[number]
        room = size + int(padded and size > 1 and random.random() < 0.5)
        order = random.permutation(room)[:size] if random.random() < 0.5 else np.arange(size)
        axes[axis] += order[np.arange(sizes[axis]) // step % size] * stride
        stride *= room
    values = random.permutation(256).astype(np.uint8).tobytes() if recoded else None
    nbytes = -(-stride // 8) * 4 + 4 * padded if padded or stride % 8 else stride // 2
    return LayoutMap(tuple(axes), values), nbytes


def rearranged(parameter, layout, nbytes, padding=0x5A):
    """The live bytes of a parameter."""
    data = parameter.contiguous().view(-1).view(torch.uint8).numpy()
    if layout.values:
        data = np.frombuffer(layout.values, np.uint8)[data]
    places = functools.reduce(np.add.outer, layout.axes).ravel()
    nibbles = np.tile(np.array([padding & 15, padding >> 4], np.uint8), nbytes)
    nibbles[places] = np.column_stack([data & 15, data >> 4]).ravel()
    return torch.from_numpy(nibbles[::2] | nibbles[1::2] << 4)


def noise(random, shape, dtype):
    data = random.integers(256, size=math.prod(shape) * dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(data).view(dtype).view(shape)
