"""The host memory in which a real loader gets its tensors."""

import gc
import mmap
import weakref

import pytest
import torch

from kuberefit.inference.capture import capture
from kuberefit.inference.capture import weights as pool
from kuberefit.inference.capture.weights import TensorPool
from tests.capture.rig import assert_exact, bind, catalog_of, model_of, page_faults

# Too large for malloc to keep when it is freed.
ROWS, COLUMNS = 8192, 2048


@pytest.fixture
def buffers(monkeypatch):
    """A weak reference to each buffer that any pool makes."""
    made, make = [], pool._untouched

    def noted(nbytes):
        buffer = make(nbytes)
        made.append(weakref.ref(buffer))
        return buffer

    monkeypatch.setattr(pool, "_untouched", noted)
    return made


def alive(buffers):
    return sum(buffer() is not None for buffer in buffers)


def installer(names, rows, wrap=lambda weights: weights):
    """For a loader that computes, and so runs at each install, on the first rows of each source."""
    model = model_of(**dict.fromkeys(names, (rows, COLUMNS)))

    def load(weights):
        for name, weight in wrap(weights):
            model.get_parameter(name).copy_(weight[:rows].neg_())

    source = torch.ones(1).expand(ROWS, COLUMNS)
    recipe = capture(model, load, catalog_of(dict.fromkeys(names, source)))
    blocks = {n: [(box, source[: box.shape[0]]) for box in own] for n, own in recipe.needs.items()}
    return bind(recipe, blocks)


def all_at_once(weights):
    return dict(weights).items()


def steered_by_values(weights):
    return ((name, weight) for name, weight in weights if weight[0, 0] > 0)


@pytest.mark.parametrize("wrap", [iter, all_at_once, steered_by_values])
def test_a_warm_install_through_the_loader_touches_no_new_pages(wrap):
    install = installer("ab", ROWS // 4, wrap)
    install()
    one_parameter = ROWS // 4 * COLUMNS * 4 // mmap.PAGESIZE
    assert page_faults(install) < one_parameter // 4


def test_rows_that_the_loader_does_not_read_take_no_memory():
    install = installer("ab", 8, all_at_once)
    assert page_faults(install) < ROWS * COLUMNS * 4 // mmap.PAGESIZE // 10


@pytest.mark.parametrize(("wrap", "kept"), [(iter, 2), (all_at_once, 6)])
def test_a_recipe_keeps_what_its_loader_held_at_once_and_frees_it_when_it_goes(buffers, wrap, kept):
    install = installer("abcdef", 8, wrap)
    for _ in range(3):
        install()
    assert len(buffers) == alive(buffers) == kept
    del install
    gc.collect()
    assert not alive(buffers)


@pytest.mark.parametrize(
    "keep",
    [lambda t: t, lambda t: t[1:].detach(), torch.Tensor.numpy, torch.Tensor.untyped_storage],
    ids=["tensor", "view", "array", "storage"],
)
def test_a_buffer_is_used_again_only_when_nothing_refers_to_it(keep):
    tensors = TensorPool()
    first = tensors.empty("a", (4,), torch.float32).fill_(7)
    address, kept = first.data_ptr(), keep(first)
    del first
    second = tensors.empty("a", (4,), torch.float32)
    assert second.data_ptr() != address
    del kept
    assert tensors.empty("a", (4,), torch.float32).tolist() == [7] * 4


def test_tensors_that_are_written_in_other_places_share_no_buffer():
    tensors = TensorPool()
    tensors.empty("a", (4,), torch.float32, written="top").fill_(7)
    assert not tensors.empty("b", (4,), torch.float32, written="bottom").any()


def test_many_versions_that_are_let_go_together_leave_one_buffer_for_each_name(buffers):
    tensors = TensorPool()
    versions = [tensors.empty(name, (4,), torch.float32) for name in "ab" * 5]
    versions.clear()
    assert alive(buffers) == 2


def test_a_tensor_that_outlives_its_pool_holds_only_its_own_buffer(buffers):
    tensors = TensorPool()
    kept, dropped = (tensors.empty(name, (4,), torch.float32).fill_(7) for name in "ab")
    del dropped, tensors
    assert alive(buffers) == 1
    assert kept.tolist() == [7] * 4


@pytest.mark.parametrize(
    "resize", [lambda w: w.untyped_storage().resize_(0), lambda w: w.resize_(8, 4)]
)
def test_a_loader_may_resize_the_tensors_that_it_is_handed(resize):
    def build():
        model = model_of(p=(4, 4))

        def load(weights):
            for _, weight in weights:
                model.p.copy_(weight)
                resize(weight)

        return model, load

    assert_exact(build, {"p": (4, 4)})
