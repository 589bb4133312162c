"""Compares what is on the store's disk with the versions that were published."""

import numpy as np

from kuberefit.store.files import Folder
from tests.chaos.members import published
from tests.store.rig import Disk


def inspect(path):
    """The run and the version of each revision, and what is wrong with any. The store may run."""
    with Folder(path).reading():
        disk = Disk(path).reopened()
        flaws = [str(error) for error in disk.history.lost.values()]
        commits = [record.commit for record in disk.history.sound]
        for commit in commits:
            full = published(commit.run, commit.version)
            # A bad version may lack a tensor or a row, and is stored as it is.
            for name, found in disk.read(commit.revision).items():
                if not np.array_equal(found, full[name][: len(found)]):
                    flaws.append(f"{name} is wrong in revision {commit.revision}")
    return [(commit.run, commit.version) for commit in commits], flaws
