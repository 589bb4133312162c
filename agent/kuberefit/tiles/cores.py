"""Counts the cores that this process can keep busy.

A container sees all of its node's cores. With more threads than its quota pays for, the kernel
stops every thread in it for the rest of each period, also the engine's or the trainer's own.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas())])


def _quotas() -> Iterator[float]:
    """Yield, in cores, the quota of this process's cgroup and of each one above it."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers:
            root, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # Version 1 of cgroups.
            root, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may have its own cgroup mounted as the root, under the host's name for it.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError):
                quota, period = "".join((root / folder / f).read_text() for f in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
