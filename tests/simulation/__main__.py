"""Runs the real state machines of the agents and the directory under seeded faults."""

import argparse
import itertools
import logging
from collections import Counter

from tests.refit import hooks
from tests.simulation.world import run

# After this many, the job begins anew with other replicas and another policy.
STORMS = 10


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--faults", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument(
        "--trust-holders", action="store_true", help="take out the check against the commit"
    )
    arguments = parser.parse_args()
    if arguments.trust_holders:
        hooks.trust_holders()
    logging.disable()
    faults, seeds = Counter(), itertools.count(arguments.seed)
    while faults.total() < arguments.faults:
        faults += run(next(seeds), STORMS)
    print(", ".join(f"{count} {kind}" for kind, count in faults.most_common()))
    print(f"{faults.total()} faults, seeds {arguments.seed} to {next(seeds) - 1}: no violation")


if __name__ == "__main__":
    main()
