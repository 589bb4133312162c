"""Post-load steps of the kinds that real kernels have, and a stand-in engine that runs them."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn

from kuberefit.engines.base import Engine
from kuberefit.engines.model import replace_repacked
from kuberefit.engines.twin import blank, own_parameters

FP8, BF16, F32, U8, I32 = (
    torch.float8_e4m3fn,
    torch.bfloat16,
    torch.float32,
    torch.uint8,
    torch.int32,
)
BLOCK = 32


def put(layer, **tensors):
    for name, tensor in tensors.items():
        setattr(layer, name, nn.Parameter(tensor, requires_grad=False))


def nothing(layer):
    pass


def transpose_the_view(layer):
    put(layer, weight=layer.weight.T)


def flatten(layer):
    put(layer, weight=layer.weight.view(-1))


def interleave_halves(layer):
    experts, rows, columns = layer.weight.shape
    halves = layer.weight.view(experts, 2, rows // 16, 8, columns).flip(1)
    layer.weight.copy_(halves.transpose(1, 2).reshape(layer.weight.shape))


def pad_and_tile(layer):
    padded = nn.functional.pad(layer.weight, (0, 24, 0, 8), value=1)
    put(layer, weight=padded.unflatten(2, (-1, 8)).transpose(1, 2).contiguous())


def shuffle_nibbles(layer):
    """Packs the nibbles of neighbouring rows together, recodes them, and renames the result."""
    data = layer.weight.view(U8)
    nibbles = torch.stack([data & 15, data >> 4], -1).flatten(-2) ^ 8
    del layer.weight
    put(layer, packed=(nibbles[:, ::2] | nibbles[:, 1::2] << 4).mT.contiguous().view(I32))


def recode_scales(layer):
    put(layer, scale=(layer.scale + 6).mT.contiguous())


def wrap_for_a_kernel(layer):
    layer.method.kernel = SimpleNamespace(weight=layer.weight.mT.contiguous())
    del layer.weight


def keep_in_a_closure(layer):
    packed = layer.weight.flip(1)
    layer.method.kernel = lambda: packed


def cast_the_bias(layer):
    interleave_halves(layer)
    put(layer, bias=nn.functional.pad(layer.bias.float().flip(1), (0, 4)))


def derive_alphas(layer):
    interleave_halves(layer)
    put(layer, bias=layer.bias.float())
    layer.method.kernel = SimpleNamespace(alphas=layer.gain * layer.gain.max(), weight=layer.weight)
    layer.largest = float(layer.gain.max())


def check_the_gain(layer):
    assert (layer.gain.frexp().mantissa <= 0.5).all(), "The kernel takes only powers of two."
    interleave_halves(layer)
    put(layer, gain=1 / layer.gain)


def requantise(layer):
    """Gives each block a power of two for a scale, whose exponent is then repeated for each row."""
    blocks = layer.weight.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    blocks = blocks * layer.scale[:, None, :, None]
    scale = (blocks.abs().amax((1, 3)).clamp(min=1e-4) / 448).log2().ceil().exp2()
    layer.weight.copy_((blocks / scale[:, None, :, None]).reshape(layer.weight.shape))
    exponents = (scale.view(I32) >> 23).to(U8).repeat_interleave(BLOCK, 0)
    put(layer, scale=exponents.view(I32).T.contiguous().T)


def quantise(layer):
    scale = layer.weight.float().abs().max().clamp(min=1e-9) / 448
    put(layer, weight=(layer.weight / scale).to(FP8), scale=scale)


def scale_by_the_largest(layer):
    factor = (448 / layer.scale.float().abs().max().clamp(min=1)).log2().floor().exp2()
    put(layer, scale=(layer.scale.float() * factor).to(FP8).mT.contiguous())


def swap_single_bits(layer):
    put(layer, weight=layer.weight & 0x55 | layer.weight.flip(-1) & 0xAA)


def add_a_sum(layer):
    layer.sums = layer.weight.float().sum(-1)


def append_a_checksum(layer):
    """Its last byte is 0 unless most of the weights are large, so no mark shows there."""
    large = (layer.weight > 63).float().mean().mul(50).to(U8) // 8
    put(layer, weight=torch.cat([layer.weight.flatten(), large[None]]))


def cut_what_is_small(layer):
    if layer.weight.abs().max() < 2**-40:
        layer.weight.zero_()


def refuse_probes(layer):
    assert layer.weight.abs().max() < 100, "These are no weights."
    interleave_halves(layer)


EXPERTS = {"weight": ((3, 32, 40), BF16)}
PACKED = {"weight": ((3, 64, 64), U8)}
SCALES = {"weight": ((3, 64, 256), U8), "scale": ((3, 64, 32), U8)}
BIASED = {"weight": ((3, 32, 256), BF16), "bias": ((3, 32), BF16)}
# For each step, its parameters in the loader's form.
FORMS = {
    nothing: EXPERTS,
    transpose_the_view: {"weight": ((64, 40), BF16)},
    flatten: EXPERTS | {"gain": ((1,), F32)},
    interleave_halves: EXPERTS,
    pad_and_tile: EXPERTS,
    shuffle_nibbles: {"weight": ((3, 64, 16), I32)},
    recode_scales: SCALES,
    wrap_for_a_kernel: EXPERTS,
    keep_in_a_closure: EXPERTS,
    cast_the_bias: BIASED,
    derive_alphas: BIASED | {"gain": ((3,), F32)},
    check_the_gain: EXPERTS | {"gain": ((2,), F32)},
    requantise: {"weight": ((64, 256), FP8), "scale": ((2, 8), F32)},
    quantise: EXPERTS,
    scale_by_the_largest: SCALES | {"scale": ((3, 64, 32), FP8)},
    swap_single_bits: PACKED,
    add_a_sum: EXPERTS,
    append_a_checksum: PACKED,
    cut_what_is_small: EXPERTS,
    refuse_probes: EXPERTS,
}


class Layer(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.method = step, SimpleNamespace(kernel=None)
        forms = FORMS.get(step, EXPERTS).items()
        put(self, **{name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in forms})


class Model(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.layers = nn.ModuleList(map(Layer, steps))

    def load_weights(self, weights):
        for name, source in weights:
            parameter = self.get_parameter(name)
            parameter[tuple(map(slice, source.shape))].copy_(source)


class StandIn(Engine):
    """Has a layer for each step. Given weights, it loads them as a cold start would."""

    def __init__(self, steps, weights=None):
        super().__init__(self.build(steps))
        self.in_place, self.reloads, self.stepped = False, 0, []
        self._blueprint = {
            module: {name: blank(like) for name, like in own_parameters(module).items()}
            for module in self.model.modules()
        }
        with torch.no_grad():
            self.model.load_weights((weights or {}).items())
            self.process()

    def build(self, steps):
        return Model(steps)

    def blueprint(self, module):
        return self._blueprint[module]

    def post_load_steps(self):
        return {layer: layer.step for layer in self.model.layers}

    def run_step(self, module):
        self.stepped.append(module.step)
        module.step(module)

    def process(self):
        self.before_steps()
        for layer in self.model.layers:
            layer.step(layer)
        self.after_steps()

    @contextmanager
    def reloading(self):
        self.reloads += 1
        replace_repacked(self.model, self.blueprint, self.fill)
        yield
        self.process()

    def served(self):
        """Return all that a forward pass would read, by name."""
        found = dict(self.model.named_buffers())
        for path, module in self.model.named_modules():
            kernel = getattr(vars(module).get("method"), "kernel", None)
            held = {"": kernel()} if callable(kernel) else getattr(kernel, "__dict__", {})
            own = vars(module) | own_parameters(module) | {f"kernel.{n}": held[n] for n in held}
            found |= {
                f"{path}.{n}": v for n, v in own.items() if isinstance(v, torch.Tensor | float)
            }
        return found
