"""Takes maxima over the ranks that share a block. A maximum is the same in any order.

Ranks that share something form a gloo group of their own, so nothing here meets the trainer's
collectives. They find each other through torch.distributed's store: a rank that has no group
posts there, for each version, how much it shares or why it has failed. One that shares nothing
waits for nobody.

A rank that fails, or whose shards have changed, still joins the next collective, with a flag. All
then drop the group and turn to the store, so only a rank that never calls costs the deadline.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from xxhash import xxh3_64_intdigest

from kuberefit.errors import RefitError, RefitTimeout
from kuberefit.kernels.tiles import Ints
from kuberefit.net.protocol import MAX_RETAIN, some, to_error, to_failure
from kuberefit.store.checkpoints import summary
from kuberefit.tiles.boxes import SPAN, expand
from kuberefit.v1.fleet_pb2 import Failure

# What a rank offers for a number that it does not know.
UNKNOWN = -(1 << 31)
# A post is a count, or this and a Failure.
_FAILED = b"!"


class Cells(NamedTuple):
    """Some numbers of one table. Equal names and indices, here or on another rank, are merged.

    Each number belongs to a unit, a block or a word, and stands for `held` of its `full` elements.
    """

    indices: Ints
    units: Ints
    held: Ints
    full: Ints


class Maxima:
    """Merges a list of numbers, within this rank and with its peers.

    A unit that this rank's own pieces complete is shared too, since a peer may have a copy of one
    of those pieces and lack the others.
    """

    def __init__(self, tables: Sequence[tuple[str, Cells]]) -> None:
        hashes = [xxh3_64_intdigest(name.encode()) >> 1 for name, _ in tables]
        names, numbers = np.unique(np.array(hashes, np.int64), return_inverse=True)
        owners = np.repeat(np.arange(len(tables)), [len(cells.indices) for _, cells in tables])
        indices, units, held, full = (
            np.concatenate([np.empty(0, np.int64), *(cells[n] for _, cells in tables)])
            for n in range(len(Cells._fields))
        )
        starts = numbers[owners] * SPAN
        _, unit = np.unique(starts + units, return_inverse=True)
        incomplete = np.bincount(unit, held)[unit] < full
        # The name of some table that this rank cannot complete alone.
        self.cut = tables[owners[incomplete.argmax()]][0] if incomplete.any() else None
        keys, slots = np.unique(starts + indices, return_inverse=True)
        self._count, self._slots = len(keys), torch.from_numpy(slots)
        first = np.flatnonzero(np.diff(keys, prepend=-2) != 1)
        # The numbers as runs: a name's hash, the first index and the length.
        self.runs = np.column_stack(
            [names[keys[first] // SPAN], keys[first] % SPAN, np.diff(first, append=len(keys))]
        )

    def merged(self, values: Tensor, peers: "Peers | None") -> Tensor:
        """Return, for each of these int32 on the host, the largest that has its name and index."""
        maxima = values.new_full((self._count,), UNKNOWN)
        maxima.scatter_reduce_(0, self._slots, values, "amax")
        return (peers.maximum(maxima) if peers else maxima)[self._slots]


class Peers:
    """A trainer's ranks, as one of them sees them. One thread at a time calls it."""

    def __init__(self, launch: str, rank: int, world_size: int) -> None:
        store: Any = dist.distributed_c10d._get_default_store()
        # A wait would hold up the trainer's own use of a shared connection.
        self._store = dist.PrefixStore(f"kuberefit/{launch}/blocks", store.clone())  # type: ignore[attr-defined]
        self._rank, self._world_size = rank, world_size
        self._group: Any = None
        self._rounds: Sequence[Maxima] = ()
        # For each round: the size of its collective, and where this rank's numbers lie in that.
        self._places: list[tuple[int, Tensor]] = []
        self._posts: deque[str] = deque()
        # Of the publish that is under way.
        self._version, self._round, self._posted = 0, 0, False
        self._seconds = self._deadline = 0.0
        # Whether the error under way is another rank's, which that rank has posted itself.
        self._second_hand = False

    @contextmanager
    def publishing(self, version: int, seconds: float) -> Iterator[None]:
        """Tell the other ranks if the block fails before its last exchange."""
        self._version, self._round, self._posted, self._seconds = version, 0, False, seconds
        self._second_hand = False
        try:
            yield
        except Exception as error:
            exchanged = 0 < len(self._rounds) <= self._round
            if not (exchanged or self._second_hand):
                with suppress(RuntimeError):
                    self._post(_FAILED + to_failure(error).SerializeToString())
                self._leave()
            raise

    def begin(self, rounds: Sequence[Maxima]) -> None:
        """Say what will be merged in this publish, in order."""
        if rounds is not self._rounds:
            self._leave()
            self._rounds = rounds

    def maximum(self, values: Tensor) -> Tensor:
        """Run the next round on its shared numbers."""
        self._deadline = monotonic() + self._seconds
        result = self._reduce(values) if self._group else None
        if result is None and self._round == 0:
            self._meet()
            result = self._reduce(values) if self._group else None
        if result is None and any(len(each.runs) for each in self._rounds):
            raise self._lost("A rank has failed or gone, and its own error says why.")
        self._round += 1
        return values if result is None else result

    def _leave(self) -> None:
        if self._group:
            with suppress(RefitError):
                self._reduce(None)

    def _reduce(self, values: Tensor | None) -> Tensor | None:
        """Run a collective, with a flag if there are no values. None means the group is over."""
        size, slots = self._places[self._round]
        high, low = divmod(self._version, 1 << 31)
        header = [values is None, high % (1 << 31), low, -low]
        buffer = torch.full((size + len(header),), UNKNOWN, dtype=torch.int32, device="cpu")
        buffer[size:] = buffer.new_tensor(header)
        if values is not None:
            buffer[slots] = values
        group, self._group = self._group, None
        try:
            _all_reduce(group, buffer)
        except RuntimeError:
            return None
        flag, *versions = buffer[size:].tolist()
        if versions != header[1:]:
            raise self._lost("Another rank is publishing another version.")
        if flag:
            return None
        self._group = group
        return buffer[slots]

    def _meet(self) -> None:
        """Form the group of the ranks that share anything, and give each shared number a place."""
        own = [np.insert(each.runs, 0, nth, axis=1) for nth, each in enumerate(self._rounds)]
        count = sum(map(len, own))
        self._post(b"%d" % count)
        if not count:
            return
        try:
            counts = self._counts()
            members = [rank for rank, runs in enumerate(counts) if runs]
            store = dist.PrefixStore(f"group/{self._version}", self._store)  # type: ignore[attr-defined]
            timeout = timedelta(seconds=self._seconds)
            group = dist.ProcessGroupGloo(store, members.index(self._rank), len(members), timeout)
            runs, first = np.zeros((sum(counts), 4), np.int64), sum(counts[: self._rank])
            runs[first : first + count] = np.concatenate(own)
            _all_reduce(group, torch.from_numpy(runs))
        except RefitError:
            raise
        except RuntimeError as error:
            raise self._lost(
                f"If hosts cannot reach each other, set GLOO_SOCKET_IFNAME. {summary(error)}"
            ) from error
        self._places = [
            _places(runs[runs[:, 0] == nth, 1:], each.runs) for nth, each in enumerate(self._rounds)
        ]
        self._group = group

    def _counts(self) -> list[int]:
        """Wait for every rank's post of this version."""
        keys = [f"{self._version}/{rank}" for rank in range(self._world_size)]
        try:
            self._store.wait(keys, timedelta(seconds=max(self._deadline - monotonic(), 0.1)))
        except RuntimeError:
            absent = [str(rank) for rank, key in enumerate(keys) if not self._store.check([key])]
            raise RefitTimeout(
                f"Version {self._version} was not published: within {self._seconds:g} s, publish() "
                f"was not called for it on rank {some(absent)}. Shards cut blocks of the format, "
                "so all ranks must publish together."
            ) from None
        posts = self._store.multi_get(keys)
        for rank, post in enumerate(posts):
            if post.startswith(_FAILED):
                failure, self._second_hand = Failure.FromString(post.removeprefix(_FAILED)), True
                failure.message = f"Trainer rank {rank}: {failure.message}"
                raise to_error(failure)
        return list(map(int, posts))

    def _post(self, post: bytes) -> None:
        key = f"{self._version}/{self._rank}"
        self._store.set(key, post)  # type: ignore[arg-type]
        if not self._posted:
            self._posted = True
            self._posts.append(key)
        if len(self._posts) > MAX_RETAIN:
            self._store.delete_key(self._posts.popleft())

    def _lost(self, cause: str) -> RefitError:
        return RefitError(
            f"Version {self._version} was not published, since the ranks could not exchange the "
            f"maxima of the blocks that their shards cut. {cause}"
        )


def _all_reduce(group: Any, tensor: Tensor) -> None:
    options: Any = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    group.allreduce([tensor], options).wait()


def _places(runs: Ints, own: Ints) -> tuple[int, Tensor]:
    """Lay the union of all ranks' runs end to end. Return its size, and the places of `own`."""
    names, numbers = np.unique(runs[:, 0], return_inverse=True)
    order = np.argsort(starts := numbers * SPAN + runs[:, 1])
    starts, reach = starts[order], np.maximum.accumulate((starts + runs[:, 2])[order])
    # How many keys before each run are in no run.
    skipped = np.cumsum(np.maximum(starts - np.append(0, reach)[:-1], 0))
    first = np.searchsorted(names, own[:, 0]) * SPAN + own[:, 1]
    first -= skipped[np.searchsorted(starts, first)]
    run, nth = expand(own[:, 2])
    return int((reach - skipped).max(initial=0)), torch.from_numpy(first[run] + nth)
