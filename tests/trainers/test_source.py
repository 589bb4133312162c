import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.multiprocessing.reductions import StorageWeakRef

from kuberefit import Shard, UnsupportedReshard
from kuberefit.trainer.launch import place
from kuberefit.trainer.sources.source import Source
from tests.trainers.whole import assert_same, numbered, put_together, rows


def published(weights, **options):
    return put_together([Source(weights, **options).read()])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((numbered(2, 3), (0,), (4, 3)), "each of its dimensions"),
        ((numbered(2, 3), (0,), (6,)), "each of its dimensions"),
        ((numbered(2, 3), (3, 0), (4, 3)), "ends outside"),
        ((numbered(2, 3), (-1, 0), (4, 3)), "offset cannot be negative"),
        ((numbered(2, 3), 0, (4, 3)), "offset is an integer for each dimension"),
        ((numbered(2, 3), (0, 0), (4.0, 3)), "shape is an integer for each dimension"),
        (([1, 2], (0,), (2,)), "not a list"),
    ],
)
def test_a_shard_that_is_no_box_of_its_tensor_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Shard(*arguments)


def test_importing_shard_needs_no_torch():
    code = "import sys; from kuberefit import Shard; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def freed():
    tensor = numbered(4, 3)[1:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (lambda: {"w": torch.empty(3, device="meta")}, "w has no data"),
        (lambda: {"w": freed()}, "w has no data"),
        (lambda: {"w": numbered(2, 2).to_sparse()}, "w is not a dense tensor"),
        (lambda: {"w": 1.5}, "w is a float"),
        (lambda: {"w": []}, "one or more Shards"),
        (lambda: {0: numbered(2)}, "name is a string"),
        (lambda: [("w", numbered(2)), ("w", numbered(2))], "w is published twice"),
        (lambda: {"w": [rows(numbered(4), 0, 2), rows(numbered(6), 1, 2)]}, "Shards of w differ"),
        (lambda: {"block._flat_param": numbered(8)}, "block._flat_param .* the module itself"),
    ],
)
def test_weights_that_cannot_be_published_are_refused_by_name(weights, message):
    with pytest.raises(UnsupportedReshard, match=message):
        Source(weights).read()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_generator_may_reuse_or_restore_each_tensor_once_it_has_been_taken(mode):
    def reusing():
        with mode():
            scratch = torch.empty(3)
        for number, name in enumerate("abc"):
            with mode():
                scratch.data.fill_(number // 2)
            yield name, scratch
        with mode():
            scratch.data.fill_(7)

    assert_same(published(reusing), {"a": torch.zeros(3), "b": torch.zeros(3), "c": torch.ones(3)})


def test_a_generators_tensors_are_not_held_after_their_turn():
    def gathering():
        given = []
        for number in range(4):
            tensor = numbered(3, first=number)
            assert all(storage.expired() for storage in given[:-1])
            given.append(StorageWeakRef(tensor.untyped_storage()))
            yield f"w{number}", tensor

    assert_same(published(gathering), {f"w{n}": numbered(3, first=n) for n in range(4)})


def test_a_lazy_conjugate_or_negation_is_no_tie():
    z = torch.complex(numbered(4), numbered(4, first=9))
    weights = {"z": z, "conjugate": z.conj(), "imag": z.imag, "negated": z.conj().imag}
    held = Source(weights).read()
    assert not held.catalog.aliases
    assert_same(
        put_together([held]), {n: t.resolve_conj().resolve_neg() for n, t in weights.items()}
    )


def test_an_iterator_is_refused_because_it_could_be_read_only_once():
    with pytest.raises(TypeError, match="not a generator"):
        Source(nn.Linear(2, 2).named_parameters())


def test_the_catalog_is_one_object_until_names_shapes_or_ties_change():
    weights = {"a": numbered(4, 3), "b": numbered(4, 3, first=50)}
    source = Source(weights)
    catalog = source.read().catalog
    for same, change in [
        (True, {"a": -numbered(4, 3)}),
        (True, {"a": numbered(3, 4).T}),
        (False, {"a": weights["b"]}),
        (False, {"a": numbered(4, 3)}),
        (False, {"a": numbered(2, 6)}),
        (False, {"c": torch.tensor(7), "d": torch.empty(0, 2), "e": torch.empty(0, 2)}),
    ]:
        weights.update(change)
        held = source.read()
        assert_same(put_together([held]), weights)
        assert (held.catalog is catalog) == same
        catalog = held.catalog


def test_a_shard_that_moves_is_followed():
    full = numbered(4, 3)
    weights = {"w": rows(full, 0, 2)}
    source = Source(weights)
    first = source.read()
    weights["w"] = rows(full, 1, 2)
    assert_same(put_together([first, source.read()]), {"w": full})


def test_only_the_same_elements_in_the_same_order_are_tied():
    square = numbered(3, 3)
    weights = {"a": square, "same": square.detach(), "turned": square.T, "top": square[:2]}
    held = Source(weights).read()
    assert held.catalog.aliases == {"same": "a"}
    assert_same(put_together([held]), weights)


def test_empty_shards_neither_make_a_tie_nor_break_one():
    tied, other = numbered(2, 3), -numbered(2, 3)
    helds = []
    for rank in range(4):
        shard = rows(tied, rank, 4)
        again = Shard(shard.tensor.detach(), shard.offset, shard.shape)
        helds.append(Source({"a": shard, "other": rows(other, rank, 4), "b": again}).read())
    assert_same(put_together(helds), {"a": tied, "other": other, "b": tied})
    assert all("b" not in held.catalog.tensors for held in helds)


def test_dtype_applies_to_floating_tensors_only():
    weights = {"w": numbered(3) / 7, "router": numbered(3) / 7, "steps": torch.tensor(2**40 + 1)}
    cast = published(weights, dtype=lambda name: None if name == "router" else torch.bfloat16)
    assert_same(cast, weights | {"w": weights["w"].bfloat16()})
    with pytest.raises(UnsupportedReshard, match="gives 'bfloat16' for w"):
        published(weights, dtype="bfloat16")


def test_compile_and_checkpoint_wrappers_leave_no_trace_in_names():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.module = nn.Linear(2, 2)
    expected = model.state_dict()
    model[0], model[1] = checkpoint_wrapper(model[0]), torch.compile(model[1])
    wrapped = torch.compile(nn.DataParallel(model))
    assert_same(published(wrapped), expected)
    parameters = {name: expected[name] for name in expected if name.endswith(("weight", "bias"))}
    assert_same(published(torch.compile(model).named_parameters), parameters)


@pytest.mark.parametrize("state", [torch.ones(3, dtype=torch.uint8), {"recipe": "delayed"}])
def test_a_modules_extra_state_is_not_published_whatever_its_type(state):
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return state

    model = nn.Sequential(Stateful(2, 2))
    model.register_buffer("no_extra_state", torch.ones(2))
    expected = dict(model.named_parameters()) | dict(model.named_buffers())
    assert_same(published(model), expected)
    assert published(model[0]).keys() == {"weight", "bias"}
    if isinstance(state, torch.Tensor):
        assert "0._extra_state" in published(model.state_dict)


def test_without_a_process_group_there_is_one_rank():
    assert place(None, None) == (0, 1)
    assert place(2, 3) == (2, 3)
    with pytest.raises(ValueError, match="Rank 2"):
        place(2, None)
