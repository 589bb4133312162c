"""The table through which the Triton programs take their arguments and give their results."""

from enum import IntEnum


class Column(IntEnum):
    """Each is an int64. A program leaves alone those that it has no use for."""

    # The tile, as in `Tiles`.
    ADDRESS = 0
    SIZE = 1
    RUN = 2
    PITCH = 3
    # The address of a dense copy, or 0: the staged tile, or the snapshot.
    DENSE = 4
    # For publish: first the room for a draft and its limit, and afterwards the patch.
    PATCH = 5
    PATCH_SIZE = 6
    DIGEST = 7
    # A digest, the change of one, an `Installed`, or whether a value is not finite.
    RESULT = 8
    # From a `FloatFormat`. With HALVES, a unit holds two such numbers.
    MASK = 9
    PATTERN = 10
    HALVES = 11


# Even, so that every row starts at a multiple of 16 bytes. Triton compiles anew for one that
# does not.
WIDTH = len(Column)
