"""Runs a fleet under random faults, on both transports, with and without deltas.

Then a fifth as many faults strike two jobs that share a bucket.
"""

import argparse
import itertools
import secrets
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

import tests.conftest  # noqa: F401  It keeps the transports on loopback.
from tests.chaos.abroad import BucketStorm
from tests.chaos.storm import VIOLATIONS, Storm

RECOVERY_SECONDS = 10
SETTINGS = list(itertools.product(["nixl", "sendrecv"], [False, True]))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument(
        "--trust-holders", action="store_true", help="take out the check against the commit"
    )
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    Path("build/chaos").mkdir(parents=True, exist_ok=True)
    logs = Path(tempfile.mkdtemp(prefix=f"seed-{arguments.seed}-", dir="build/chaos"))
    counts, kinds, recoveries = Counter(), Counter(), []
    for transport, delta in SETTINGS:
        name = f"{transport}-delta" if delta else transport
        print(f"Seed {arguments.seed}, {name}", flush=True)
        with Storm(logs / name, arguments.seed, transport, delta, arguments.trust_holders) as storm:
            storm.begin()
            storm.blow(-(-arguments.faults // len(SETTINGS)), long_share=0.05)
        counts += storm.counts
        kinds += storm.kinds
        recoveries += storm.recoveries
    print(f"Seed {arguments.seed}, two jobs and a bucket", flush=True)
    with BucketStorm(logs / "bucket", arguments.seed) as abroad:
        abroad.begin()
        abroad.blow(-(-arguments.faults // 5))
    counts += abroad.counts
    kinds += abroad.kinds
    print(", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    totals = "faults", "bits flipped in patches", "mislabelled offers", "samples", "store kills"
    totals += "stored revisions checked", *VIOLATIONS
    print(", ".join(f"{counts[kind]} {kind}" for kind in totals))
    slowest = max(recoveries, default=0)
    print(f"Recovery: median {median(recoveries or [0]):.2f} s, slowest {slowest:.2f} s")
    across = abroad.recoveries or [0]
    print(f"Through the bucket: median {median(across):.2f} s, slowest {max(across):.2f} s")
    if any(counts[kind] for kind in VIOLATIONS) or slowest > RECOVERY_SECONDS:
        sys.exit(f"Failed. The history and the logs are in {logs}")
    shutil.rmtree(logs)


if __name__ == "__main__":
    main()
