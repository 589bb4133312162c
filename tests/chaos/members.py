"""What the fleet's processes run. They are forked from one that has imported this."""

import os
import sys
import time
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import torch

import kuberefit
from kuberefit import cli
from tests.chaos.cable import lay_data_links
from tests.chaos.damage import Parameters
from tests.refit import hooks
from tests.refit.rig import Engine, row_shards, weights

# Several tiles for each tensor and rank.
ROWS = 60_000
STEP_SECONDS = 0.02
# The ways in which a version can be bad. No engine may serve one.
FLAWS = ["NaN", "gap", "missing tensor", "wrong shape"]


class Sample(NamedTuple):
    """What one rank would compute a forward pass with. With no version it is out of service."""

    run: str
    version: int | None
    digest: int
    # The storm has overwritten some of it, and no install has come since.
    damaged: bool = False
    # Which part of how many it took at its last install, unless that is its rank's.
    share: tuple[int, int] | None = None


@lru_cache(8)
def published(run, version):
    """All elements change with every fourth version, and a few in each row block with the rest."""
    full = weights(version // 4, ROWS, int(run) % 50)
    for tensor in full.values():
        tensor.view(-1)[version % 4 :: 997] = -2.0 - version
    return full


def start(log, data_links, mislabelling, trusting, body, *arguments):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    if data_links:
        lay_data_links(data_links)
        mislabelling.hook()
    if trusting:
        hooks.trust_holders()
    body(*arguments)


def command(*arguments):
    sys.argv = ["kuberefit", *map(str, arguments)]
    cli.main()


def patiently(connect):
    """As a container that is restarted until its peers are there."""
    while True:
        with suppress(kuberefit.errors.Unreachable):
            return connect()


def flawed_shards(full, flaw, rank, size, cut):
    """With each new cut the ranks swap their rows, and with some the tensors change places."""
    full, rank = dict(reversed(full.items()) if cut % 3 == 2 else full), (rank + cut) % size
    if flaw == "NaN":
        full["norm"] = torch.full_like(full["norm"], torch.nan)
    elif flaw == "missing tensor":
        del full["by_rows"]
    elif flaw == "wrong shape":
        full["by_columns"] = full["by_columns"][:-1]
    return row_shards(full, rank, size + (flaw == "gap"))


def trainer(step, bad, cuts, rank, size, run, options):
    """`bad` has the number of the last bad version, and of its flaw. `cuts` is by version."""
    current, options = {}, options | {"rank": rank, "world_size": size, "run": run}
    publisher = patiently(lambda: kuberefit.Publisher(current, require_finite=True, **options))
    last = None
    while True:
        if (version := step.value) == last:
            time.sleep(STEP_SECONDS)
            continue
        flaw = FLAWS[bad[1]] if bad[0] == version else None
        current.clear()
        cut = cuts[version % len(cuts)]
        current.update(flawed_shards(published(run, version), flaw, rank, size, cut))
        with suppress(*[kuberefit.NotFinite] * (flaw == "NaN")):
            publisher.publish(last := version)
        if version % 8 == 0:
            # It also raises if the version, or one that a replica is still at, is bad.
            with suppress(kuberefit.RefitError):
                publisher.wait(version, 0.1)


def engine(checker, peer, rank, size, strikes, options):
    """The ranks of a replica step together, as their collectives would make them."""
    parameters, run = Parameters(Engine(rank, strikes.parts, ROWS), strikes), ""
    model = parameters.model
    receiver = patiently(lambda: kuberefit.Receiver(model, rank=rank, world_size=size, **options))
    while True:
        try:
            if report := receiver.update():
                run = report.run
                parameters.installed()
        except kuberefit.RefitError as error:
            print(f"{time.time():.3f} update: {error!r}", flush=True)
        forward = parameters.forward()
        samples = [Sample(run, receiver.version, *forward)]
        if peer:
            try:
                peer.send(samples[0])
                samples.append(peer.recv())
            except (OSError, EOFError):
                time.sleep(3600)  # The whole engine is about to be restarted.
        if rank == 0:
            checker.send(samples)
        time.sleep(STEP_SECONDS)
