"""A loader that indexes by a fixed table takes patches, and a table that changes is noticed."""

import array
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.capture.public import Job, same
from tests.capture.rig import Staged, assert_exact, model_of, version

ROWS, COLUMNS = 48, 40
SHAPES = {"w": (ROWS, COLUMNS)}


def shuffled(count, seed=0):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


DOWN, ACROSS = shuffled(ROWS), shuffled(COLUMNS)
INDEXING = {
    "rows": lambda p, w: p.copy_(w[DOWN]),
    "columns": lambda p, w: p.copy_(w.index_select(1, ACROSS)),
    "both": lambda p, w: p.copy_(w[DOWN][:, ACROSS]),
    "transposed": lambda p, w: p.view(COLUMNS, ROWS).copy_(w[DOWN].T),
    "flipped": lambda p, w: p.copy_(w.flip(0, 1)),
    "scattered": lambda p, w: p.index_copy_(0, DOWN, w),
}


@pytest.fixture
def job():
    with Job() as job:
        yield job


def steps():
    weight = version(1, SHAPES, torch.bfloat16)["w"]
    for number in range(100):
        weight = weight.clone()
        weight.view(-1)[number::211] += 1
        yield {"w": weight}


@pytest.mark.parametrize("mode", ["staged", "direct"])
@pytest.mark.parametrize("write", INDEXING.values(), ids=INDEXING)
def test_a_step_goes_into_the_parameter_as_a_patch(job, write, mode):
    model, right = (model_of(torch.bfloat16, p=SHAPES["w"]) for _ in range(2))
    receiver = job.receiver(model, lambda weights: write(model.p, weights["w"]), mode=mode)
    for _, tensors in zip(range(3), steps(), strict=False):
        job.publish(tensors)
        refit = receiver._rank.update(job.version, 120)
        write(right.p, tensors["w"])
        assert same(model.p, right.p)
    assert (refit.patched_bytes, refit.rewritten_bytes) == (model.p.nbytes, 0)


@settings(max_examples=120)
@given(st.data())
def test_any_chain_of_tables_and_views_is_installed_exactly(data):
    shape, chain = (4, 6, 2), []
    sample = torch.zeros(shape)
    for _ in range(data.draw(st.integers(1, 4))):
        dim = data.draw(st.integers(0, sample.ndim - 1))
        size = sample.shape[dim]
        picks = data.draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=6))
        choices = [
            lambda t, dim=dim, picks=picks: t[(slice(None),) * dim + (picks,)],
            lambda t, dim=dim, picks=picks: t[(slice(None),) * dim + (torch.tensor([picks] * 2),)],
            lambda t, dim=dim: t.flip(dim),
            lambda t, dim=dim: t.transpose(0, dim),
            lambda t, dim=dim: t.flatten(dim),
            lambda t, dim=dim: torch.cat([t, t.flip(0)], dim),
            lambda t: t[::2],
            lambda t: t.double(),
        ]
        chain.append(data.draw(st.sampled_from(choices)))
        sample = chain[-1](sample)

    def build():
        def load(weights):
            weight = weights["w"]
            for link in chain:
                weight = link(weight)
            model.p.copy_(weight)

        return (model := model_of(sample.dtype, p=sample.shape)), load

    assert_exact(build, {"w": shape}, as_mapping=True)


def in_a_buffer(model):
    model.register_buffer("order", DOWN.clone(), persistent=False)
    return lambda: model.order, lambda new: model.order.copy_(new)


def in_an_attribute_that_is_replaced(model):
    model.order = DOWN
    return lambda: model.order, lambda new: setattr(model, "order", new)


def in_the_closure(model):
    order = DOWN.clone()
    return lambda: order, order.copy_


def in_a_list(model):
    order = DOWN.tolist()
    return lambda: order, lambda new: order.__setitem__(slice(None), new.tolist())


def in_a_modules_array(model):
    module = types.ModuleType("placement")
    module.order = DOWN.numpy().copy()
    return lambda: module.order, lambda new: np.copyto(module.order, new.numpy())


def in_floats(model):
    ranks = DOWN.float()
    return lambda: ranks.long(), ranks.copy_


def in_a_tensor_too_large_to_watch(model):
    orders = DOWN.repeat(4096)
    return lambda: orders[:ROWS], lambda new: orders[:ROWS].copy_(new)


def in_a_plain_buffer(model):
    order = array.array("q", DOWN.tolist())
    return lambda: list(order), lambda new: np.copyto(np.asarray(order), new.numpy())


@pytest.mark.parametrize(
    "place",
    [
        in_a_buffer,
        in_an_attribute_that_is_replaced,
        in_the_closure,
        in_a_list,
        in_a_modules_array,
        in_floats,
        in_a_tensor_too_large_to_watch,
        in_a_plain_buffer,
    ],
)
def test_a_table_that_changes_is_followed(job, place):
    model = model_of(torch.bfloat16, p=SHAPES["w"])
    table, change = place(model)
    receiver = job.receiver(model, lambda weights: model.p.copy_(weights["w"][table()]))
    for seed, tensors in zip((0, 0, 1, 1), steps(), strict=False):
        change(order := shuffled(ROWS, seed))
        job.refit(receiver, tensors)
        assert same(model.p, tensors["w"][order])


@pytest.mark.parametrize("first", [False, True], ids=["as a source", "once loaded"])
def test_a_table_that_is_published_goes_through_the_loader(first):
    def load(weights):
        model.order.copy_(weights["order"])
        model.p.copy_(weights["w"][model.order if first else weights["order"]])

    model = model_of(p=SHAPES["w"])
    model.register_buffer("order", torch.arange(ROWS))
    versions = [version(seed, SHAPES) | {"order": shuffled(ROWS, seed)} for seed in range(3)]
    staged = Staged(model, load, versions[0])
    for tensors in versions:
        staged.install(tensors)
        assert same(model.p, tensors["w"][tensors["order"]])
