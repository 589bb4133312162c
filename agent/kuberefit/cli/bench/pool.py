"""Worker processes that keep objects between calls, so that every method uses the same ranks."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from kuberefit.errors import RefitError, RefitTimeout
from kuberefit.tiles.cores import usable_cores

TIMEOUT_SECONDS = 300.0

Prepare = Callable[[], None]


class Pool:
    """Starts a process for each of `prepare`, which it calls first, as to enter a namespace."""

    def __init__(self, prepare: Sequence[Prepare | None]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        threads = max(usable_cores() // len(prepare), 1)
        self.pipes: list[Connection] = []
        self._processes = []
        self._keys = itertools.count()
        for first in prepare:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, first, threads), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self._processes.append(process)

    def make(self, kind: Callable[..., object], *args: object) -> Objects:
        """Make `kind(worker, workers, *args)` in each worker."""
        key, size = next(self._keys), len(self.pipes)
        for worker, pipe in enumerate(self.pipes):
            pipe.send((key, kind, (worker, size, *args)))
        gather(self)
        return Objects(self, key)

    def post(self, function: Callable[..., object], *args: object, keep: bool = False) -> Objects:
        key = next(self._keys)
        for pipe in self.pipes:
            pipe.send((key if keep else None, function, args))
        return Objects(self, key)

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        for pipe in self.pipes:
            pipe.close()
        for process in self._processes:
            process.join(0 if failed else 5)
        self.kill()


@dataclass(frozen=True)
class _Key:
    """Stands, in a call's arguments, for an object that the worker keeps."""

    key: int


@dataclass(frozen=True)
class Objects:
    """One object in each of a pool's workers. Functions get it as their first argument."""

    pool: Pool
    key: int

    def start(self, function: Callable[..., object], *args: object) -> Pool:
        self.pool.post(function, _Key(self.key), *args)
        return self.pool

    def call(self, function: Callable[..., object], *args: object) -> list[Any]:
        return gather(self.start(function, *args))[0]

    def start_making(self, kind: Callable[..., object], *args: object) -> Objects:
        """Begin to make new objects from these. They can be used once the pool is gathered."""
        return self.pool.post(kind, _Key(self.key), *args, keep=True)


def gather(*pools: Pool) -> list[list[Any]]:
    """Wait for the result of each worker's last call. The first failure is raised at once."""
    results: dict[object, object] = {}
    pipes = [pipe for pool in pools for pipe in pool.pipes]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        if not (ready := wait(waiting, deadline - time.monotonic())):
            raise RefitTimeout(f"A benchmark process has not answered in {TIMEOUT_SECONDS:.0f} s.")
        for pipe in (pipe for pipe in waiting if pipe in ready):
            try:
                error, results[pipe] = pipe.recv()
            except (EOFError, ConnectionError):
                error = "it was killed, perhaps for lack of memory"
            if error:
                raise RefitError(f"A benchmark process failed: {error}")
    return [[results[pipe] for pipe in pool.pipes] for pool in pools]


def _work(pipe: Connection, prepare: Prepare | None, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Some releases of gloo print to stdout, which belongs to the results.
    os.dup2(2, 1)
    if prepare:
        prepare()
    import torch

    torch.set_num_threads(threads)
    objects: dict[int, object] = {}
    with suppress(EOFError, ConnectionError):
        while True:
            key, function, args = pipe.recv()
            try:
                result = function(*(objects[a.key] if isinstance(a, _Key) else a for a in args))
            except Exception as error:
                pipe.send((f"{type(error).__name__}: {error}", None))
                continue
            if key is not None:
                objects[key], result = result, None
            pipe.send(("", result))
