"""A tile's digest: XXH3, 64 bits. It guards against faults, not against an adversary."""

import numpy as np
import xxhash

from kuberefit.buffers.memory import view_at
from kuberefit.geometry.catalog import Ints


def digests(addresses: Ints, sizes: Ints) -> Ints:
    spans = zip(addresses.tolist(), sizes.tolist(), strict=True)
    values = (xxhash.xxh3_64_intdigest(view_at(address, size)) for address, size in spans)
    return np.fromiter(values, np.uint64, len(sizes)).view(np.int64)
