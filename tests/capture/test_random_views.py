"""Random chains of views on both sides, installed from random blocks."""

import math

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kuberefit.tiles.boxes import Box
from kuberefit.tiles.views import View, footprint, in_bytes, meetings, unfilled
from tests.capture.rig import Staged, bits, model_of

shapes = st.lists(st.integers(1, 7), min_size=1, max_size=4).map(tuple)


@st.composite
def factors(draw, count):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0])))
        count //= shape[-1]
    return (*shape, count)


@st.composite
def step(draw, tensor):
    """A function that views or copies a tensor like this one."""
    if not tensor.ndim:
        return lambda t: t.unsqueeze(0)
    dim = draw(st.integers(0, tensor.ndim - 1))
    size = tensor.shape[dim]
    start = draw(st.integers(0, size - 1))
    length = draw(st.integers(1, size - start))
    stride = draw(st.integers(1, 3))
    order = draw(st.permutations(range(tensor.ndim)))
    shape = draw(factors(tensor.numel()))
    choices = [
        lambda t: t.narrow(dim, start, length),
        lambda t: t[(slice(None),) * dim + (slice(start, None, stride),)],
        lambda t: t.select(dim, start),
        lambda t: t.permute(order),
        lambda t: t.reshape(shape),
        lambda t: t.reshape(shape),
        lambda t: t.split(length, dim)[-1],
        lambda t: t.chunk(stride, dim)[0],
        lambda t: t.unbind(dim)[start],
        lambda t: t.unsqueeze(dim).expand(*t.shape[:dim], 2, *t.shape[dim:]),
        lambda t: t.squeeze(),
        lambda t: t.unfold(dim, length, stride),
        lambda t: t.contiguous(),
        lambda t: t.clone(),
        lambda t: torch.cat([t.narrow(dim, start, length), t], dim),
        lambda t: t.flip(dim),
    ]
    return draw(st.sampled_from(choices))


@settings(max_examples=250)
@given(shapes, st.data())
def test_any_chain_of_views_is_installed_exactly(shape, data):
    count = math.prod(shape)
    source = torch.arange(count, dtype=torch.float32).view(shape)
    steps, wanted = [], source
    for _ in range(data.draw(st.integers(1, 5))):
        steps.append(data.draw(step(wanted)))
        wanted = steps[-1](wanted)
    order = data.draw(st.permutations(range(wanted.ndim)))
    back = [order.index(dim) for dim in range(wanted.ndim)]
    model = model_of(p=(*(wanted.shape[dim] for dim in order), 2))

    def load(weights):
        for _, weight in weights:
            for function in steps:
                weight = function(weight)
            for half in model.p.unbind(-1):
                half.permute(back).copy_(weight)

    staged = Staged(model, load, {"w": source}, seed=data.draw(st.integers(0, 99)))
    for shift in (0, count):
        staged.install({"w": source + shift})
        assert bits(model.p) == bits(torch.stack([wanted.permute(order) + shift] * 2, -1))
    pulled = sum(box.volume for box in staged.recipe.needs["w"])
    assert len(wanted.unique()) * 4 <= staged.recipe.needed_bytes <= pulled * 4 <= count * 4


views = st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, 2, 3, 4, 8, 12])), max_size=3)
views = st.builds(
    lambda offset, dims: View(offset, tuple(n for n, _ in dims), tuple(s for _, s in dims)),
    st.integers(0, 12),
    views,
)


def elements(view):
    numbers = torch.arange(200).as_strided(view.shape, view.strides, view.offset)
    return set(numbers.flatten().tolist())


@settings(max_examples=400)
@given(views, st.lists(views, max_size=4))
def test_overlap_and_coverage_agree_with_counting(whole, parts):
    sets, spans = [elements(part) for part in parts], [in_bytes(part, 2) for part in parts]
    met = {(i, j) for j in range(len(sets)) for i in range(j) if sets[i] & sets[j]}
    assert set(meetings(spans)) == met
    left = elements(whole).difference(*sets)
    assert bool(unfilled(in_bytes(whole, 2), spans)) == bool(left)


@settings(max_examples=300)
@given(views, st.integers(1, 9), st.integers(1, 5))
def test_a_footprint_covers_its_view(view, rows, columns):
    shape = (200, rows, columns)
    covered = np.zeros(shape, bool)
    for box in footprint(view, shape)[0]:
        covered[box.within(Box.whole(shape))] = True
    assert covered.flatten()[list(elements(view))].all()


def test_no_work_grows_with_rows():
    rows = 10**12
    assert footprint(View(3, (rows // 2, 4), (16, 1)), (rows, 8)) == (
        (Box((0, 3), (rows - 1, 4)),),
        rows * 2,
    )
    assert len(footprint(View(5, (rows * 8 - 9,), (1,)), (rows, 8))[0]) <= 4
