"""Every C body gives the reference's results and bytes, and those are the right ones."""

import ctypes

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kuberefit.kernels import WHOLE, Installed, Patches, Tiles, reference
from kuberefit.tiles.catalog import ITEM_SIZES
from tests.kernels.cases import Memory, Shape, columns, encode, formats_of, tile_of

dtypes = st.sampled_from(["bfloat16"] * 8 + list(ITEM_SIZES))
gaps = st.sampled_from([0, 1, 5, 64])
shapes = st.one_of(
    st.builds(Shape, dtypes, st.just(1), st.integers(1, 200), gaps),
    st.builds(Shape, dtypes, st.just(1), st.integers(2000, 140_000), gaps),
    st.builds(Shape, dtypes, st.integers(2, 300), st.integers(1, 70), gaps),
    st.builds(
        Shape, dtypes, st.integers(2, 50), st.sampled_from([64, 192, 1024, 2049, 3072]), gaps
    ),
)
# Enough work that threads are started, and the largest tile there is.
MANY = [Shape("bfloat16", 64, 4096, 64)] * 9 + [Shape("uint8", 1, 301, 0)] * 40
LARGEST = [Shape("float64", 1, 2 << 20, 0)]


def for_random_tiles(test):
    test = given(st.lists(shapes, min_size=1, max_size=3), st.integers(0, 2**32), st.just(1))(test)
    test = example(MANY, 1, 3)(example(LARGEST, 0, 1)(test))
    return settings(max_examples=80)(test)


def digest_of(units):
    return int(reference.digest(tile_of(units), 1)[0])


@for_random_tiles
def test_a_digest_does_not_depend_on_the_view(shapes, seed, threads):
    memory = Memory(np.random.default_rng(seed))
    contents = [memory.units(shape) for shape in shapes]
    tiles = Tiles(*columns(list(map(memory.place_tile, shapes, contents))))

    digests = memory.on_each_body(lambda body: body.digest(tiles, threads).tolist())

    assert digests == [digest_of(units) for units in contents]


@for_random_tiles
def test_apply_returns_the_true_change_even_for_a_malformed_patch(shapes, seed, threads):
    memory = Memory(np.random.default_rng(seed))
    rows, sound = [], {}
    for number, shape in enumerate(shapes):
        old = memory.units(shape)
        patch, new = memory.history(old)
        if memory.random.random() < 0.5:
            patch = memory.damage(patch)
        else:
            sound[number] = digest_of(new)
        rows.append((*memory.place_tile(shape, old), memory.place(patch), len(patch)))
    table = columns(rows)
    tiles, patches = Tiles(*table[:5]), Patches(*table[5:])
    before = reference.digest(tiles, 1)

    changes = memory.on_each_body(lambda body: body.apply(tiles, patches, threads).tolist())

    after = reference.digest(tiles, 1)
    assert (before + changes).tolist() == after.tolist()
    assert {number: after[number] for number in sound} == sound


@for_random_tiles
def test_install_says_wrong_exactly_when_the_live_tile_is(shapes, seed, threads):
    memory = Memory(np.random.default_rng(seed))
    rows, known = [], {}
    for number, shape in enumerate(shapes):
        live = memory.units(shape)
        patch, new = memory.history(live)
        staged, size = new, len(patch)
        match memory.random.choice(["sound", "whole", "malformed", "stale", "bad copy"]):
            case "sound":
                known[number] = Installed.PATCHED
            case "whole":
                size, known[number] = WHOLE, Installed.COPIED
            case "malformed":
                patch = memory.damage(patch)
                size = len(patch)
            case "stale":
                live = memory.step(live)
            case "bad copy":
                live, staged = memory.step(live), memory.step(new)
        has_copy = number in known or memory.random.random() < 0.6
        copy = memory.place(staged.tobytes(), shape.item_size) if has_copy else 0
        tile = memory.place_tile(shape, live)
        rows.append((*tile, memory.place(patch), size, copy, digest_of(new)))
    table = columns(rows)
    tiles, patches, copies, digests = Tiles(*table[:5]), Patches(*table[5:7]), table[7], table[8]

    outcomes = memory.on_each_body(
        lambda body: body.install(tiles, patches, copies, digests, threads).tolist()
    )

    wrong = reference.digest(tiles, 1) != digests
    assert [outcome == Installed.WRONG for outcome in outcomes] == wrong.tolist()
    assert {number: outcomes[number] for number in known} == known


@for_random_tiles
def test_publish_leaves_the_source_in_the_snapshot_and_makes_its_patch(shapes, seed, threads):
    memory = Memory(np.random.default_rng(seed))
    random = memory.random
    rows, contents, known = [], [], {}
    for number, shape in enumerate(shapes):
        older = memory.units(shape)
        catch_up, old = memory.history(older)
        new = source = memory.step(old)
        narrow = shape.dtype == "bfloat16" and random.random() < 0.5
        if narrow:
            new[new & 0x7FFF > 0x7F80] = 0x7FC0
            below_half = random.integers(0x8000, size=len(new), dtype="<u4")
            source = new.astype("<u4") << 16 | below_half * (new & 0x7FFF != 0x7F80)
        patch = encode(old, new)
        limit = random.choice([len(patch), max(len(patch) - 1, 0), shape.size // 8, 4 * shape.size])
        known[number] = patch if len(patch) <= limit else None
        # A sample may mislead about a large tile whose patch is near its limit.
        by_chance = shape.size >= reference.MIN_SAMPLED_BYTES and limit / 4 < len(patch) <= limit
        snapshot = base = memory.place(older.tobytes(), shape.item_size)
        match random.choice(["in place"] * 3 + ["malformed", "apart", "no base", "no snapshot"]):
            case "malformed":
                catch_up = memory.damage(catch_up)
                del known[number]
            case "apart":
                catch_up, base = b"", memory.place(old.tobytes(), shape.item_size)
            case "no base":
                catch_up, base, known[number] = b"", 0, None
            case "no snapshot":
                catch_up, snapshot, base = b"", 0, memory.place(old.tobytes(), shape.item_size)
        if by_chance:
            known.pop(number, None)
        tile = memory.place_tile(shape, source)
        rows.append((*tile, memory.place(catch_up), len(catch_up), narrow, snapshot, base, limit))
        contents.append(new)
    table = columns(rows)
    sources, catch_ups = Tiles(*table[:5]), Patches(*table[5:7])
    narrows, snapshots, bases, limits = table[7:]
    arguments = (sources, narrows != 0, formats_of(shapes), snapshots, bases, catch_ups, limits)

    def publish(body):
        out = np.zeros(limits.sum() + 64, np.uint8)
        result = body.publish(*arguments, out.ctypes.data, threads)
        places = list(zip(result.patch_offsets, result.patch_sizes, strict=True))
        patches = [None if size == WHOLE else bytes(out[at : at + size]) for at, size in places]
        in_order = [bytes(out[at : at + size]) for at, size in sorted(places) if size > 0]
        assert b"".join(in_order) == bytes(out[: result.patch_bytes])
        assert not out[result.patch_bytes :].any()
        return result.digests.tolist(), patches, result.not_finite.tolist()

    digests, patches, _ = memory.on_each_body(publish)

    assert digests == [digest_of(new) for new in contents]
    assert all(patches[number] == patch for number, patch in known.items())
    for snapshot, new in zip(snapshots.tolist(), contents, strict=True):
        assert not snapshot or ctypes.string_at(snapshot, new.nbytes) == new.tobytes()
