import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kuberefit import IncompleteRefit, UnsupportedReshard
from kuberefit.tiles import layout as tiling
from kuberefit.tiles.boxes import Box, BoxTable
from kuberefit.tiles.catalog import Catalog, TensorSpec
from kuberefit.tiles.layout import Edges, assemble
from kuberefit.tiles.tiling import plan


def layout(catalog, boxes, edges=None):
    return tiling.cut(catalog, BoxTable.of(catalog, boxes), edges or Edges())


def rows(start, stop, width=4):
    return Box((start, 0), (stop - start, width))


def draw_box(data, shape):
    low = [data.draw(st.integers(0, n - 1)) for n in shape]
    high = [data.draw(st.integers(a + 1, n)) for a, n in zip(low, shape, strict=True)]
    return Box.between(low, high)


def draw_grid(data, shape):
    cuts = [sorted({0, n, *data.draw(st.lists(st.integers(0, n), max_size=2))}) for n in shape]
    cells = itertools.product(*map(itertools.pairwise, cuts))
    return [Box.between([a for a, _ in cell], [b for _, b in cell]) for cell in cells]


@given(st.data())
def test_staged_blocks_hold_what_is_needed_and_after_a_cut_nothing_else(data):
    shapes = data.draw(st.lists(st.lists(st.integers(1, 7), max_size=3), min_size=1, max_size=3))
    full = {
        f"t{i}": np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape) + 1000 * i
        for i, shape in enumerate(shapes)
    }
    catalog = Catalog({name: TensorSpec("int32", value.shape) for name, value in full.items()})
    ranks = [[], [], []]
    for name, value in full.items():
        for box in draw_grid(data, value.shape):
            for rank in data.draw(st.sets(st.integers(0, 2), min_size=1)):
                ranks[rank].append((name, box))
    needs = [(name, draw_box(data, value.shape)) for name, value in full.items()]
    table = BoxTable.of(catalog, needs)
    informed = data.draw(st.booleans())
    edges = Edges.of(catalog, table) if informed else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "TILE_BYTES", data.draw(st.sampled_from([4, 24, 1 << 20])))
        assembly = assemble([layout(catalog, boxes, edges) for boxes in ranks])
    chosen = plan(assembly, table)

    def part(array, name, box):
        return array[(*box.within(Box.whole(full[name].shape)), ...)]

    staging = np.zeros(chosen.nbytes // 4, np.int32)
    tiles = chosen.boxes.boxes(catalog)
    for (name, box), at in zip(tiles, chosen.offsets // 4, strict=True):
        staging[at : at + box.volume] = part(full[name], name, box).ravel()
    got = {name: np.full_like(value, -1) for name, value in full.items()}
    blocks = chosen.blocks[0].boxes(catalog)
    for (name, box), at in zip(blocks, chosen.blocks[1] // 4, strict=True):
        part(got[name], name, box)[...] = staging[at : at + box.volume].reshape(box.shape)
    for name, box in needs:
        assert np.array_equal(part(got[name], name, box), part(full[name], name, box))
    if informed:
        assert chosen.sizes.sum() == 4 * sum(box.volume for _, box in needs)


@given(st.data())
def test_overlaps_finds_exactly_the_pairs_that_intersect(data):
    catalog = Catalog({"a": TensorSpec("int8", (6, 5)), "b": TensorSpec("int8", (4, 3, 2))})
    left, right = (
        [
            (name, draw_box(data, catalog.tensors[name].shape))
            for name in data.draw(st.lists(st.sampled_from("ab"), max_size=6))
        ]
        for _ in range(2)
    )
    found = BoxTable.of(catalog, left).overlaps(BoxTable.of(catalog, right))
    assert sorted(zip(*found, strict=True)) == [
        (i, j)
        for i, (name, box) in enumerate(left)
        for j, (other_name, other) in enumerate(right)
        if name == other_name and box.intersect(other) is not None
    ]


@pytest.mark.parametrize("first", [rows(0, 4), rows(0, 2)], ids=["volumes add up", "plain"])
def test_a_gap_is_named_even_when_an_overlap_hides_it(first):
    catalog = Catalog({"w": TensorSpec("float32", (8, 4))})
    with pytest.raises(IncompleteRefit, match=r"w \(float32\[8, 4\]\).*\[6:8, 0:4\]"):
        assemble([layout(catalog, [("w", box)]) for box in (first, rows(2, 6))])


def test_ranks_that_disagree_on_a_shape_are_refused():
    catalogs = [Catalog({"w": TensorSpec("float32", (n, 4))}) for n in (8, 9)]
    with pytest.raises(UnsupportedReshard, match="disagree on w"):
        assemble([layout(catalog, [("w", rows(0, 8))]) for catalog in catalogs])


def test_copies_share_the_load():
    catalog = Catalog({f"w{i}": TensorSpec("float32", (8, 4)) for i in range(6)})
    halves = [[(name, rows(a, a + 4)) for name in catalog.names] for a in (0, 4, 0, 4)]
    assembly = assemble([layout(catalog, boxes) for boxes in halves])
    assert np.bincount(assembly.numbers(assembly.elected) >> 32).tolist() == [3, 3, 3, 3]
