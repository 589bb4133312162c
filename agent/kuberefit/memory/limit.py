"""The container's memory limit. The kernel kills a process that takes pages beyond it."""

from pathlib import Path

from kuberefit.errors import OutOfSharedMemory

CGROUP = Path("/sys/fs/cgroup")
# In cgroup v2 and v1: the limit's file, and what in memory.stat counts pages that are no cache.
_KINDS = {"memory.max": ("anon", "shmem"), "memory/memory.limit_in_bytes": ("rss", "shmem")}


def require_room(nbytes: int) -> None:
    for name, held in _KINDS.items():
        file = CGROUP / name
        try:
            limit = int(file.read_text())
            counts = dict(map(str.split, file.with_name("memory.stat").read_text().splitlines()))
        except (OSError, ValueError):  # It is not that kind, or its limit is "max".
            continue
        needed = nbytes + sum(int(counts.get(each, 0)) for each in held)
        if needed > limit:
            raise OutOfSharedMemory(
                f"A buffer of {-(-nbytes >> 20)} MiB does not fit under this container's memory "
                f"limit of {limit >> 20} MiB. Raise the limit to more than {-(-needed >> 20)}Mi. "
                "A sidecar's comes from the RefitJob's agent.resources, the chart or a LimitRange."
            )
