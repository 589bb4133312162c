"""Refits a model through a recipe alone, and compares it with a cold load of the full tensors."""

import itertools
import random
import resource

import torch
from torch import nn

from kuberefit.inference.capture import capture
from kuberefit.inference.capture.recipe import Blocks
from kuberefit.inference.layouts import scatter
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog, TensorSpec

POISON = 0x7B


def model_of(dtype=torch.float32, **shapes):
    model = nn.Module()
    for name, shape in shapes.items():
        model.register_parameter(name, nn.Parameter(torch.empty(shape, dtype=dtype), False))
    return poison(model)


def poison(model):
    for parameter in model.parameters():
        parameter.untyped_storage().fill_(POISON)
    return model


def version(number, shapes, dtype=torch.float32):
    """Random tensors. A shape may come with a dtype of its own, as (shape, dtype)."""
    generator = torch.Generator().manual_seed(number)
    tensors = {}
    for name, shape in shapes.items():
        shape, own = shape if shape and isinstance(shape[-1], torch.dtype) else (shape, dtype)
        values = torch.randn(shape, generator=generator)
        tensors[name] = (values if own.is_floating_point else values * 40).to(own)
    return tensors


def catalog_of(tensors, aliases=None):
    specs = {
        name: TensorSpec(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        for name, tensor in tensors.items()
    }
    return Catalog(specs, aliases or {})


def bits(tensor):
    dense = tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor.dtype, tuple(tensor.shape), bytes(dense.untyped_storage().tolist())


def tensors_of(model):
    return {
        f"{path}.{name}": value
        for path, module in model.named_modules()
        for holder in (module._parameters, module._buffers, vars(module))
        for name, value in holder.items()
        if isinstance(value, torch.Tensor)
    }


def state_of(model):
    return {name: bits(tensor) for name, tensor in tensors_of(model).items()}


def addresses_of(model):
    return {name: (id(t), t.data_ptr()) for name, t in tensors_of(model).items()}


def page_faults(action):
    """How many pages this process touches for the first time while `action` runs."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    action()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def cut(box, rng):
    """The box in a random grid of blocks."""
    spans = []
    for low, size in zip(*box, strict=True):
        edges = sorted({0, size, *(rng.randint(0, size) for _ in range(rng.randint(0, 2)))})
        spans.append([(low + a, b - a) for a, b in itertools.pairwise(edges)])
    return [
        Box(tuple(a for a, _ in parts), tuple(n for _, n in parts))
        for parts in itertools.product(*spans)
    ]


def bind(recipe, by_name):
    """The whole install from these blocks. It reads them at each call."""
    blocks = Blocks(by_name)
    copies = blocks.copies(recipe)

    def install():
        recipe.prove(blocks.fetch)
        recipe.install(lambda: scatter.copy_all(copies), blocks.fetch)

    return install


class Staged:
    """A recipe bound to blocks that hold only what it needs."""

    def __init__(self, model, load, tensors, aliases=None, seed=0, **options):
        before = state_of(model), addresses_of(model)
        try:
            self.recipe = capture(model, load, catalog_of(tensors, aliases), **options)
        finally:
            assert (state_of(model), addresses_of(model)) == before
        rng = random.Random(seed)
        self.blocks = {
            name: [
                (box, torch.empty(box.shape, dtype=tensors[name].dtype))
                for need in needs
                for box in cut(need, rng)
            ]
            for name, needs in self.recipe.needs.items()
        }
        self._install = bind(self.recipe, self.blocks)

    def install(self, tensors):
        pairs = [
            (data, tensors[name][box.within(Box.whole(tensors[name].shape))])
            for name, blocks in self.blocks.items()
            for box, data in blocks
        ]
        for data, values in pairs:
            data.copy_(values)
        self._install()
        for data, values in pairs:
            assert bits(data) == bits(values), "the install wrote to staging"
            data.untyped_storage().fill_(POISON)  # shows in a model that kept a view


def cold(build, tensors, as_mapping=False):
    model, load = build()
    full = {name: tensor.clone() for name, tensor in tensors.items()}
    with torch.no_grad():
        load(full if as_mapping else full.items())
    return state_of(model)


def assert_exact(build, shapes, dtype=torch.float32, as_mapping=False, **options):
    """`build` gives a new model and its loader. Returns the recipe, after three refits."""
    model, load = build()
    addresses = addresses_of(model)
    staged = Staged(model, load, version(0, shapes, dtype), **options)
    for number in (1, 2, 3):
        tensors = version(number, shapes, dtype)
        assert not staged.recipe.stale()
        staged.install(tensors)
        assert state_of(model) == cold(build, tensors, as_mapping)
        assert addresses.items() <= addresses_of(model).items()
    return staged.recipe
