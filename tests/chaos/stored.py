"""Compares what is in a store with the versions that were published."""

import numpy as np

from tests.chaos.members import published
from tests.store.rig import Disk


def inspect(objects):
    """The sound commits, and each flaw with the revision that it costs. Wrong bytes have None."""
    with objects.reading():
        disk = Disk(objects).reopened()
        flaws = [(disk.history.kept[n], str(error)) for n, error in disk.history.lost.items()]
        commits = [record.commit for record in disk.history.sound]
        for commit in commits:
            full = published(commit.run, commit.version)
            # A bad version may lack a tensor or a row, and is stored as it is.
            for name, found in disk.read(commit.revision).items():
                if not np.array_equal(found, full[name][: len(found)]):
                    flaws.append((None, f"{name} is wrong in revision {commit.revision}"))
    return commits, flaws
