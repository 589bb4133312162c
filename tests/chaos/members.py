"""What the fleet's processes run. They are forked from one that has imported this."""

import os
import sys
import time
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import torch
import xxhash

import kuberefit
from kuberefit import cli
from tests.refit.rig import Engine, row_shards, weights

# Several tiles for each tensor and rank.
ROWS = 60_000
STEP_SECONDS = 0.02


class Sample(NamedTuple):
    """What one rank would compute a forward pass with. With no version it is out of service."""

    run: str
    version: int | None
    digest: int


@lru_cache(8)
def published(run, version):
    """All elements change with every fourth version, and a few in each row block with the rest."""
    full = weights(version // 4, ROWS, int(run) % 50)
    for tensor in full.values():
        tensor.view(-1)[version % 4 :: 997] = -2.0 - version
    return full


def digest(tensors):
    state = xxhash.xxh3_64()
    for tensor in tensors:
        state.update(tensor.contiguous().numpy())
    return state.intdigest()


def start(log, body, *arguments):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    body(*arguments)


def command(*arguments):
    sys.argv = ["kuberefit", *map(str, arguments)]
    cli.main()


def patiently(connect):
    """As a container that is restarted until its peers are there."""
    while True:
        with suppress(kuberefit.errors.Unreachable):
            return connect()


def trainer(step, rank, size, run, options):
    current = {}
    publisher = patiently(
        lambda: kuberefit.Publisher(current, rank=rank, world_size=size, run=run, **options)
    )
    last = None
    while True:
        if (version := step.value) == last:
            time.sleep(STEP_SECONDS)
            continue
        current.update(row_shards(published(run, version), rank, size))
        publisher.publish(last := version)
        if version % 8 == 0:
            with suppress(kuberefit.RefitTimeout):
                publisher.wait(version, 0.1)


def engine(checker, peer, rank, size, options):
    """The ranks of a replica step together, as their collectives would make them."""
    model, run = Engine(rank, size, ROWS), ""
    receiver = patiently(lambda: kuberefit.Receiver(model, rank=rank, world_size=size, **options))
    while True:
        try:
            if report := receiver.update():
                run = report.run
        except kuberefit.RefitError as error:
            print(f"{time.time():.3f} update: {error!r}", flush=True)
        samples = [Sample(run, receiver.version, digest(model.parameters()))]
        if peer:
            try:
                peer.send(samples[0])
                samples.append(peer.recv())
            except (OSError, EOFError):
                time.sleep(3600)  # The whole engine is about to be restarted.
        if rank == 0:
            checker.send(samples)
        time.sleep(STEP_SECONDS)
