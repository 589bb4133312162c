"""What callers rely on, case by case."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from kuberefit import kernels
from kuberefit.kernels import WHOLE, Installed, Patches, Tiles
from kuberefit.tiles.catalog import ITEM_SIZES
from tests.kernels.cases import (
    BODIES,
    NATIVE_BODIES,
    WINDOW,
    chunk,
    encode,
    ints,
    patch_of,
    tile_of,
)

NO_PATCH = Patches(ints(0), ints(0))


@pytest.fixture(params=BODIES)
def body(request):
    return BODIES[request.param]


def publish(body, source, snapshot=None, base=None, *, narrow=False, dtype="int8", limit=0):
    """What publishing one tile returns, and its patch."""
    out = np.zeros(limit, np.uint8)
    targets = [ints(0 if array is None else array.ctypes.data) for array in (snapshot, base)]
    kinds = np.array([narrow]), ints(kernels.float_format(dtype))
    result = body.publish(source, *kinds, *targets, NO_PATCH, ints(limit), out.ctypes.data, 1)
    return result, out[: result.patch_bytes]


def test_the_fastest_c_body_is_in_use():
    flags = Path("/proc/cpuinfo").read_text().split()
    vectors = "AVX-512" if "avx512_vbmi2" in flags else "AVX2" if "avx2" in flags else ""
    assert kernels.NATIVE
    assert kernels.describe() == (f"C with {vectors}" if vectors else "C")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
@pytest.mark.parametrize("tail", ["none", "cut short", "outside", "out of order"])
def test_a_merged_patch_has_the_last_value_of_each_position_before_a_fault(body, dtype, tail):
    random, old = np.random.default_rng(0), np.zeros(3 * WINDOW + 70, dtype)
    new, joined = old.copy(), b""
    for step in range(1, 5):
        before = new.copy()
        new[random.integers(WINDOW, size=9000)] = new[-step] = step
        joined += encode(before, new)
    nines = np.full(2, 9, dtype)
    faults = {"outside": chunk(3, [69, 70], nines), "out of order": chunk(3, [69, 69], nines)}
    if tail in faults:
        new[-1] = 9
        joined += faults[tail] + chunk(0, [0, 1], nines)
    elif tail == "cut short":
        joined += chunk(0, [0, 1], nines)[:-1]
    patch = np.frombuffer(joined, np.uint8).copy()

    (size,) = body.merge(tile_of(old), patch_of(patch), 1)

    assert patch[:size].tobytes() == encode(old, new)


def test_narrowing_rounds_as_torch_does(body):
    high = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    bits = (high | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).ravel()
    snapshot = np.zeros(len(bits), np.uint16)
    source = tile_of(snapshot)._replace(addresses=ints(bits.ctypes.data))

    publish(body, source, snapshot, narrow=True)

    floats = torch.from_numpy(bits.view(np.float32))
    expected = floats.to(torch.bfloat16).view(torch.uint16).numpy()
    # Which NaN torch gives depends on the processor.
    assert np.array_equal(snapshot, np.where(floats.isnan().numpy(), 0x7FC0, expected))


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_not_finite_agrees_with_torch(body, dtype):
    # Each tile is zeros and one item with some of these top bits, at a place of its own.
    size = ITEM_SIZES[dtype]
    tops = np.arange(256) << 8 if size == 1 else np.r_[0x7B00:0x8010:16, 0xFB00:0x10000:16, 0x7F7F]
    count, width = len(tops), 200 // size * size
    data = np.zeros((count, width), np.uint8)
    ends = (np.arange(count) * 7 % (width // size) + 1) * size
    if dtype.startswith("complex"):
        ends -= np.arange(count) % 2 * size // 2
    data[np.arange(count), ends - 2] = tops & 0xFF
    data[np.arange(count), ends - 1] = tops >> 8
    values = torch.from_numpy(data).view(getattr(torch, dtype))
    expected = [False] * count
    if dtype.startswith(("float", "bfloat", "complex")) and not dtype.startswith("float4"):
        wide = values if values.is_complex() else values.double()
        expected = (~wide.isfinite().all(dim=1)).tolist()
        assert any(expected)

    zeros = np.zeros(count, np.int64)
    tiles = Tiles.dense(data.ctypes.data + np.arange(count) * width, zeros + width, zeros + size)
    formats = zeros + kernels.float_format(dtype)
    result = body.publish(
        tiles, zeros != 0, formats, zeros, zeros, Patches(zeros, zeros), zeros, 0, 1
    )

    assert result.not_finite.tolist() == expected


def test_a_patch_takes_about_four_bytes_for_each_changed_bfloat16(body):
    old = np.zeros(1 << 20, np.uint16)
    new = (np.random.default_rng(0).random(len(old)) < 0.005).astype(np.uint16)
    _, patch = publish(body, tile_of(new), old, old, limit=old.nbytes)
    assert 4 < len(patch) / new.sum() < 4.02


def test_a_patch_keeps_its_layout(body):
    old = np.zeros(70_000, np.uint16)
    new = old.copy()
    new[[1, 258, 65_539]] = 0xAABB, 0x8000, 0xCCDD
    _, patch = publish(body, tile_of(new), old, old, limit=100)
    assert patch.tobytes() == bytes.fromhex("0000 0100 0100 0201 bbaa 0080  0100 0000 0300 ddcc")


def test_a_patch_reaches_the_last_window_of_the_largest_tile(body):
    old, new = np.zeros((2, kernels.MAX_TILE_BYTES), np.uint8)
    new[-1] = 1
    _, patch = publish(body, tile_of(new), old.copy(), old, limit=7)
    assert patch.tobytes() == chunk(255, [0xFFFF], new[-1:])
    body.apply(tile_of(old), patch_of(patch), 1)
    assert old[-1] == 1


def test_a_chunk_can_hold_its_whole_window(body):
    old, new = np.zeros(1 << 16, np.uint8), np.ones(1 << 16, np.uint8)
    _, patch = publish(body, tile_of(new), old.copy(), old, limit=1 << 18)
    body.apply(tile_of(old), patch_of(patch), 1)
    assert old.all()


@pytest.mark.parametrize(("share", "patched"), [(0.005, True), (0.025, True), (0.06, False)])
def test_a_large_tile_gets_a_patch_only_if_that_is_small(body, share, patched):
    old = np.zeros(1 << 20, np.uint16)
    new = (np.random.default_rng(0).random(len(old)) < share).astype(np.uint16)
    result, _ = publish(body, tile_of(new), old, old, limit=old.nbytes * 7 // 100)
    assert (result.patch_sizes[0] != WHOLE) == patched
    assert np.array_equal(old, new)


def test_a_few_rewritten_rows_of_an_embedding_get_a_patch(body):
    random = np.random.default_rng(0)
    for _ in range(20):
        old, new = np.zeros((2, 1024, 1024), np.uint16)
        new[random.choice(1024, 30, replace=False)] = 1
        _, patch = publish(body, tile_of(new), old, old, limit=old.nbytes * 7 // 100)
        assert 4 < len(patch) / new.sum() < 4.01


def test_an_unchanged_tile_is_not_written(body, tmp_path):
    source = np.arange(5001, dtype=np.uint16)
    source.tofile(tmp_path / "tile")
    read_only = np.memmap(tmp_path / "tile", np.uint16, "r")
    result, _ = publish(body, tile_of(source), read_only, read_only)
    assert result.patch_sizes.tolist() == [0]


def values(*numbers):
    return np.array(numbers, np.uint8)


GOOD = chunk(0, [3], values(9))


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        pytest.param(GOOD + chunk(0, [0, 3], values(1, 2)), [1, 0, 0, 2], id="later entries win"),
        pytest.param(chunk(0, [1, 4], values(1, 2)) + GOOD, [0, 1, 0, 0], id="beyond the tile"),
        pytest.param(chunk(0xFFFF, [0], values(1)) + GOOD, [0, 0, 0, 0], id="far beyond the tile"),
        pytest.param(chunk(0, [1, 0], values(1, 2)) + GOOD, [0, 1, 0, 0], id="descending"),
        pytest.param(chunk(0, [1, 1], values(1, 2)) + GOOD, [0, 1, 0, 0], id="repeated"),
        pytest.param(GOOD + chunk(0, [0, 1], values(1, 2))[:-1], [0, 0, 0, 9], id="cut short"),
    ],
)
def test_a_patch_is_written_in_order_up_to_its_first_fault(body, patch, expected):
    patches = patch_of(np.frombuffer(patch, np.uint8))
    applied, live, result = np.zeros(4, np.uint8), np.zeros(4, np.uint8), values(*expected)

    body.apply(tile_of(applied), patches, 1)
    outcomes = body.install(tile_of(live), patches, ints(0), kernels.digest(tile_of(result)), 1)

    assert applied.tolist() == live.tolist() == expected
    assert outcomes.tolist() == [Installed.PATCHED]


@pytest.mark.parametrize(
    ("patch_size", "live", "staged", "outcome"),
    [
        (0, 1, None, Installed.PATCHED),
        (0, 0, 1, Installed.MENDED),
        (0, 0, 2, Installed.WRONG),
        (0, 0, None, Installed.WRONG),
        (WHOLE, 0, 1, Installed.COPIED),
        (WHOLE, 0, 2, Installed.WRONG),
        (WHOLE, 1, None, Installed.WRONG),
    ],
)
def test_install_says_how_the_tile_came_to_match(body, patch_size, live, staged, outcome):
    wanted, tile, copy = values(1), values(live), values(staged or 0)
    address = ints(copy.ctypes.data if staged else 0)
    patches = Patches(ints(0), ints(patch_size))
    digests = kernels.digest(tile_of(wanted))
    assert body.install(tile_of(tile), patches, address, digests, 1).tolist() == [outcome]


def test_runs_may_go_backwards_or_repeat(body):
    data = np.arange(6 * 96, dtype=np.uint16).reshape(6, 96)
    for view in (data[::-1], np.broadcast_to(data[0], data.shape)):
        dense = np.ascontiguousarray(view)
        assert body.digest(tile_of(view), 1) == body.digest(tile_of(dense), 1)


@pytest.mark.parametrize("name", NATIVE_BODIES)
def test_a_patch_that_is_overwritten_meanwhile_does_no_harm(name):
    body, random = NATIVE_BODIES[name], np.random.default_rng(0)
    guarded = np.zeros((3, 40_000), np.uint16)
    tile, source = tile_of(guarded[1]), np.arange(40_000, dtype=np.uint16)
    sound = np.frombuffer(chunk(0, np.arange(0, 40_000, 2), source[:20_000]), np.uint8)
    damaged, patch = sound.copy(), sound.copy()
    damaged[random.integers(4, len(sound), size=20)] = 255
    done = threading.Event()

    def overwrite():
        while not done.is_set():
            patch[:] = damaged
            patch[:] = sound

    writer = threading.Thread(target=overwrite)
    writer.start()
    try:
        for _ in range(100):
            before = body.digest(tile, 1)
            assert before + body.apply(tile, patch_of(patch), 1) == body.digest(tile, 1)
            where, none = tile.addresses, ints(0)
            body.publish(tile_of(source), none, none, where, where, patch_of(patch), none, 0, 1)
            assert np.array_equal(guarded[1], source)
    finally:
        done.set()
        writer.join()
    assert not guarded[[0, 2]].any()


def test_no_tiles_give_no_results(body):
    none = ints()
    tiles, patches = Tiles.dense(none, none, none), Patches(none, none)
    published = body.publish(tiles, none != 0, none, none, none, patches, none, 0, 4)
    assert [len(column) for column in published[:4]] == [0] * 4
    assert published.patch_bytes == 0
    assert len(body.digest(tiles, 4)) == len(body.apply(tiles, patches, 4)) == 0
    assert len(body.install(tiles, patches, none, none, 4)) == 0


def test_a_step_travels_through_the_public_functions():
    trainer = np.arange(4 * 512, dtype=np.uint16).reshape(4, 512)
    snapshot, staged, live = trainer.copy(), trainer.copy(), trainer.copy()
    trainer[1, 5], trainer[2] = 0x7F80, 0
    sizes, items, zeros = np.full(4, 1024), np.full(4, 2), np.zeros(4, np.int64)
    sources, snapshots, stages, lives = (
        Tiles.dense(array.ctypes.data + np.arange(4) * 1024, sizes, items)
        for array in (trainer, snapshot, staged, live)
    )
    out, formats = np.zeros(512, np.uint8), zeros + kernels.float_format("bfloat16")
    where, no_patches = snapshots.addresses, Patches(zeros, zeros)

    published = kernels.publish(
        sources, zeros != 0, formats, where, where, no_patches, sizes // 8, out.ctypes.data
    )
    patches = Patches(out.ctypes.data + published.patch_offsets, published.patch_sizes)
    followed = kernels.digest(stages) + kernels.apply(stages, patches)
    outcomes = kernels.install(lives, patches, where, published.digests)

    assert published.patch_sizes.tolist() == [0, 8, WHOLE, 0]
    assert published.not_finite.tolist() == [False, True, False, False]
    assert (followed == published.digests).tolist() == [True, True, False, True]
    assert outcomes.tolist() == [Installed.PATCHED] * 2 + [Installed.COPIED, Installed.PATCHED]
    assert np.array_equal(live, trainer)
    assert kernels.digest(lives.take(ints(2, 0))).tolist() == published.digests[[2, 0]].tolist()


@pytest.mark.parametrize(
    ("size", "item_size", "row_size"),
    [(0, 1, 0), (8, 0, 8), (9, 3, 9), (32, 32, 32), (8, 2, 3), (8, 2, 6), (17 << 20, 1, 1)],
)
def test_an_impossible_tile_is_refused(size, item_size, row_size):
    with pytest.raises(ValueError, match=f"Tile 0 has {size} bytes"):
        kernels.digest(Tiles(*map(ints, (0, size, item_size, row_size, 0))))


def test_arguments_that_do_not_fit_the_tiles_are_refused():
    tile, zero = Tiles.dense(ints(0), ints(4), ints(4)), ints(0)
    with pytest.raises(ValueError, match="one entry for each tile"):
        kernels.apply(tile, Patches(ints(), ints()))
    with pytest.raises(ValueError, match="float_format"):
        kernels.publish(tile, zero != 0, ints(99), zero, zero, NO_PATCH, zero, 0)
    with pytest.raises(ValueError, match="item size of 2"):
        kernels.publish(tile, zero == 0, zero, zero, zero, NO_PATCH, zero, 0)
