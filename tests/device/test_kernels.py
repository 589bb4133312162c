"""The Triton kernels give the reference's results and leave its bytes."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from kuberefit.kernels import WHOLE, Patches, Tiles, reference
from kuberefit.kernels.device import marks_sizes, passes_on
from kuberefit.kernels.device.mapped import mapped_passes_on
from kuberefit.kernels.mapped import Reference
from kuberefit.tiles.catalog import ITEM_SIZES
from tests.kernels import fp8_cases as fp8
from tests.kernels.cases import Memory, Shape, columns, encode, formats_of, tile_of
from tests.kernels.mapped_cases import MappedCase

dtypes = st.sampled_from(["bfloat16"] * 8 + list(ITEM_SIZES))
gaps = st.sampled_from([0, 1, 16, 64])
shapes = st.one_of(
    st.builds(Shape, dtypes, st.just(1), st.integers(1, 5000), gaps),
    st.builds(Shape, dtypes, st.integers(2, 90), st.integers(1, 70), gaps),
    st.builds(Shape, dtypes, st.integers(1, 9), st.sampled_from([64, 192, 1024]), gaps),
)
EVERY_DTYPE = [Shape(dtype, 3, 48, 16) for dtype in ITEM_SIZES] * 2
# Several windows, and enough bytes that publish takes a sample first.
LARGE = [Shape("bfloat16", 33, 4096, 64), Shape("uint8", 1, 270_001, 0)]
# An item size and a shift for each form of the kernels through a map, and for longer pieces.
MAPPED_FORMS = [
    (size, shift) for size in (1, 2, 4, 8) for shift in range(min(size.bit_length(), 3) + 1)
]
MAPPED_FORMS += [(1, 5), (2, 6), (16, 5)]


def for_random_tiles(test):
    test = given(shapes=st.lists(shapes, min_size=1, max_size=3), seed=st.integers(0, 2**32))(test)
    for seed in range(3):
        test = example(shapes=LARGE, seed=seed)(example(shapes=EVERY_DTYPE, seed=seed)(test))
    checks = [HealthCheck.function_scoped_fixture]
    return settings(max_examples=40, suppress_health_check=checks)(test)


class Mirrored(Memory):
    """Each block has a copy on the device, at the same place within 16 bytes."""

    def __init__(self, seed, device):
        super().__init__(np.random.default_rng(seed))
        self.device, self.passes = device, passes_on(device)

    def upload(self):
        self._copies = [torch.tensor(block).to(self.device) for block in self._blocks]

    def there(self, addresses):
        moved = np.array(addresses)
        for block, copy in zip(self._blocks, self._copies, strict=True):
            within = addresses - block.ctypes.data
            moved = np.where((within >= 0) & (within < len(block)), copy.data_ptr() + within, moved)
        return moved

    def moved(self, table):
        return table._replace(addresses=self.there(table.addresses))

    def check_same_bytes(self):
        for block, copy in zip(self._blocks, self._copies, strict=True):
            assert np.array_equal(copy.cpu().numpy(), block)


def digest_of(units):
    return int(reference.digest(tile_of(units), 1)[0])


@for_random_tiles
def test_digest_equals_the_reference(device, shapes, seed):
    memory = Mirrored(seed, device)
    tiles = Tiles(*columns([memory.place_tile(shape, memory.units(shape)) for shape in shapes]))
    memory.upload()
    assert memory.passes.digest(memory.moved(tiles)).tolist() == reference.digest(tiles, 1).tolist()
    memory.check_same_bytes()


@for_random_tiles
def test_apply_equals_the_reference_even_for_a_malformed_patch(device, shapes, seed):
    memory, rows = Mirrored(seed, device), []
    for shape in shapes:
        old = memory.units(shape)
        patch, _ = memory.history(old)
        patch = memory.damage(patch) if memory.random.random() < 0.5 else patch
        rows.append((*memory.place_tile(shape, old), memory.place(patch), len(patch)))
    table = columns(rows)
    tiles, patches = Tiles(*table[:5]), Patches(*table[5:])
    memory.upload()

    changes = memory.passes.apply(memory.moved(tiles), memory.moved(patches))

    assert changes.tolist() == reference.apply(tiles, patches, 1).tolist()
    memory.check_same_bytes()


@for_random_tiles
def test_install_equals_the_reference(device, shapes, seed):
    memory, rows = Mirrored(seed, device), []
    for shape in shapes:
        live = memory.units(shape)
        patch, new = memory.history(live)
        staged, size = new, len(patch)
        match memory.random.choice(["sound", "whole", "malformed", "stale", "bad copy"]):
            case "whole":
                size = WHOLE
            case "malformed":
                patch = memory.damage(patch)
                size = len(patch)
            case "stale":
                live = memory.step(live)
            case "bad copy":
                live, staged = memory.step(live), memory.step(new)
        has_copy = memory.random.random() < 0.8
        copy = memory.place(staged.tobytes(), shape.item_size) if has_copy else 0
        tile = memory.place_tile(shape, live)
        rows.append((*tile, memory.place(patch), size, copy, digest_of(new)))
    table = columns(rows)
    tiles, patches, copies, digests = Tiles(*table[:5]), Patches(*table[5:7]), table[7], table[8]
    memory.upload()

    outcomes = memory.passes.install(
        memory.moved(tiles), memory.moved(patches), memory.there(copies), digests
    )

    assert outcomes.tolist() == reference.install(tiles, patches, copies, digests, 1).tolist()
    memory.check_same_bytes()


@for_random_tiles
def test_publish_equals_the_reference(device, shapes, seed):
    memory, rows = Mirrored(seed, device), []
    random = memory.random
    for shape in shapes:
        old = memory.units(shape)
        new = source = memory.step(old)
        narrow = shape.dtype == "bfloat16" and random.random() < 0.5
        if narrow:
            low = random.choice([0, 1, 0x7FFF, 0x8000], len(new), p=[0.6, 0.2, 0.19, 0.01])
            source = new.astype("<u4") << 16 | low.astype("<u4")
        size = len(encode(old, new))
        limit = random.choice([size, max(size - 1, 0), shape.size // 8, 4 * shape.size])
        snapshot = memory.place(old.tobytes(), shape.item_size)
        match random.choice(["in place"] * 4 + ["no base", "no snapshot"]):
            case "no base":
                limit = WHOLE
            case "no snapshot":
                snapshot = 0
        rows.append((*memory.place_tile(shape, source), narrow, snapshot, limit))
    table = columns(rows)
    check_publish(memory, Tiles(*table[:5]), table[5] != 0, formats_of(shapes), *table[6:])


@pytest.mark.parametrize("share", [0.005, 0.03, 0.05, 0.5])
def test_publish_gives_up_on_a_tile_where_the_reference_does(device, share):
    memory, shape = Mirrored(0, device), Shape("bfloat16", 1, 1 << 17, 0)
    old = memory.units(shape)
    new = old ^ (memory.random.random(len(old)) < share)
    # Where no sample looks, so only the limit can stop it.
    crowded = old ^ (np.arange(len(old)) < share * len(old))
    rows = [
        (*memory.place_tile(shape, source), memory.place(old.tobytes(), 16), shape.size * 7 // 100)
        for source in (new, crowded)
    ]
    table = columns(rows)
    formats = formats_of([shape] * 2)
    sizes = check_publish(memory, Tiles(*table[:5]), np.zeros(2, bool), formats, *table[5:])
    assert (sizes == WHOLE).tolist() == [share > 0.035] * 2


def test_every_float32_class_is_narrowed_as_the_reference_does(device):
    memory = Mirrored(0, device)
    tops = np.array([0, 1, 0x3F80, 0x3F81, 0x7F7F, 0x7F80, 0x7FC0, 0x7FFF], "<u4")
    lows = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "<u4")
    source = ((np.append(tops, tops | 0x8000)[:, None] << 16) | lows).ravel().astype("<u4")
    shape = Shape("bfloat16", 1, len(source), 0)
    table = columns([(*memory.place_tile(shape, source), memory.place(bytes(shape.size), 2), 999)])
    check_publish(memory, Tiles(*table[:5]), np.ones(1, bool), formats_of([shape]), *table[5:])


@pytest.mark.parametrize("seed", range(12))
def test_block_fp8_equals_the_reference(device, seed):
    memory = Mirrored(seed, device)
    check_publish(memory, *fp8.random_call(memory, large=seed < 2))


@pytest.mark.parametrize("exponent", [105, 106, 127, 247])
def test_every_bfloat16_gets_the_code_that_the_reference_gives(device, exponent):
    memory = Mirrored(0, device)
    check_publish(memory, *fp8.every_number(memory, exponent))


@pytest.mark.parametrize(("item_size", "shift"), MAPPED_FORMS)
def test_each_pass_through_a_map_equals_the_reference(device, item_size, shift):
    memory = Mirrored([item_size, shift], device)
    case = MappedCase(memory, item_size, shift, height=12)
    memory.upload()
    here, there = Reference(), mapped_passes_on(device)
    tiles, patches = case.tiles, case.patches
    tables = ("addresses", "rows", "columns", "values")
    moved = tiles._replace(**{name: memory.there(getattr(tiles, name)) for name in tables})

    assert np.array_equal(there.digest_mapped(moved, 1), here.digest_mapped(tiles, 1))
    changes = there.apply_mapped(moved, memory.moved(patches), 1)
    assert np.array_equal(changes, here.apply_mapped(tiles, patches, 1))
    memory.check_same_bytes()
    staged = np.array([memory.place(memory.noise(size), 16) for size in tiles.sizes])
    memory.upload()
    moved = tiles._replace(**{name: memory.there(getattr(tiles, name)) for name in tables})
    digests = there.write_mapped(moved, memory.there(staged), 1)
    assert np.array_equal(digests, here.write_mapped(tiles, staged, 1))
    memory.check_same_bytes()


def check_publish(memory, sources, narrow, formats, snapshots, limits, blocks=None):
    bases, room = np.where(limits == WHOLE, 0, snapshots), np.maximum(limits, 0)
    out = np.zeros(room.sum() + 1, np.uint8)
    out_there, sizes = torch.tensor(out).to(memory.device), marks_sizes(sources)
    room_for_marks = torch.full((sizes.sum(),), 0xA5, dtype=torch.uint8).to(memory.device)
    marks = room_for_marks.data_ptr() + np.cumsum(sizes) - sizes
    memory.upload()

    found = memory.passes.compare(
        memory.moved(sources),
        narrow,
        formats,
        memory.there(snapshots),
        limits,
        marks,
        blocks and blocks._replace(scales=memory.there(blocks.scales)),
    )
    written, changed = Tiles.dense(memory.there(snapshots), *sources[1:3]), found.patch_sizes > 0
    places = out_there.data_ptr() + found.patch_offsets
    memory.passes.write_patches(written.take(changed), marks[changed], places[changed])

    nothing = Patches(0 * room, 0 * room)
    expected = reference.publish(
        sources, narrow, formats, snapshots, bases, nothing, room, out.ctypes.data, 1, blocks
    )
    assert described(found, out_there.cpu().numpy()) == described(expected, out)
    memory.check_same_bytes()
    return found.patch_sizes


def described(published, out):
    places = zip(published.patch_offsets, published.patch_sizes, strict=True)
    patches = [None if size == WHOLE else bytes(out[at : at + size]) for at, size in places]
    assert not out[published.patch_bytes :].any()
    return published.digests.tolist(), patches, published.not_finite.tolist(), published.patch_bytes
