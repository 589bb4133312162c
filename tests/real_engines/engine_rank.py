"""What the two engines' ranks share in the loader tests."""

import enum
import hashlib

import torch
from safetensors import safe_open

from kuberefit.tiles.catalog import Catalog, TensorSpec

_KERNELS = "vllm.model_executor.", "vllm.v1.attention.", "vllm.third_party.", "triton_kernels."
_ENDS = torch.nn.Module, enum.Enum


def tensors(model):
    """Parameters, buffers, and what the engine derived from them and keeps as attributes."""
    for prefix, module in model.named_modules():
        found = vars(module) | module._buffers | module._parameters
        for name, value in found.items():
            if isinstance(value, torch.Tensor) and not value.is_meta:
                yield f"{prefix}.{name}", value
            elif name == "impl" or name.endswith("_triton"):
                yield from _held(f"{prefix}.{name}", value)
        kernel = getattr(getattr(module, "quant_method", None), "moe_kernel", None)
        yield from _held(f"{prefix}.moe_kernel", kernel)


def _held(path, value, depth=8):
    """The tensors that one of vLLM's kernel objects holds, and so hands to its kernel."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth and type(value).__module__.startswith(_KERNELS) and not isinstance(value, _ENDS):
        for name, inner in getattr(value, "__dict__", {}).items():
            yield from _held(f"{path}.{name}", inner, depth - 1)


def digests(model):
    def digest(tensor):
        data = tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        content = hashlib.sha1(data.view(torch.uint8).numpy()).hexdigest()
        return f"{tensor.dtype}{list(tensor.shape)} {content}"

    return {name: digest(tensor) for name, tensor in tensors(model)}


def parameter_digests(model):
    names = dict(model.named_parameters())
    return {name: digest for name, digest in digests(model).items() if name in names}


class EngineRank:
    """Subclasses have `build(folder, load_format, **options)`, `connect` and `update`."""

    engine = None

    def start(self, folder, **options):
        self.stop()
        self.options = options
        self.model = self.build(folder, "dummy", **options)
        self.engine = self.connect()

    def cold(self, folder):
        return digests(self.build(folder, "auto", **self.options))

    def digests(self):
        return digests(self.model)

    def addresses(self):
        # vLLM makes its host copies of attention scales anew, and no graph holds those.
        return {
            name: tensor.data_ptr()
            for name, tensor in tensors(self.model)
            if not name.endswith("_scale_cpu")
        }

    def needs(self, folder):
        with safe_open(f"{folder}/model.safetensors", "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        specs = {name: TensorSpec("bfloat16", tuple(shape)) for name, shape in shapes.items()}
        return list(self.engine.capture(Catalog(specs)).needs)

    def break_next_load(self, before):
        """The next install is a whole reload, which fails at that name."""

        def until_broken(weights):
            for name, tensor in weights:
                if name.endswith(before):
                    self.engine.loader = loader
                    del self.engine.intact
                    raise MemoryError("The test broke this load.")
                yield name, tensor

        loader, self.engine.intact = self.engine.loader, lambda: False
        self.engine.loader = lambda model: lambda weights: loader(model)(until_broken(weights))

    def call(self, function, *arguments):
        return function(*arguments)

    def version(self):
        return self.engine.version()

    def in_place(self):
        return self.engine.in_place

    def stop(self):
        if self.engine is not None:
            self.engine.close()
        self.engine = None
