"""Lets Megatron build its real models on a CPU. Import it before Megatron.

The packages that need CUDA are stand-ins. Transformer Engine's layers have the real ones'
parameters, under their names, shapes and marks, and compute nothing.
"""

import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

ABSENT = {
    *("causal_conv1d", "comet_ml", "diffusers", "fast_hadamard_transform", "fla", "mamba_ssm"),
    *("mlflow", "modelopt", "open_clip", "qwen_vl_utils", "transformer_engine", "wandb"),
    "transformer_engine_torch",
}


class Anything(type):
    def __getattr__(cls, name):
        if name.islower():
            raise AttributeError(name)
        return name


class Inert(nn.Module, metaclass=Anything):
    def __init__(self, *_, **__):
        super().__init__()


class Package(ModuleType):
    """It has a class by any capitalised name, and a module by any other."""

    __version__ = "2.16.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name.lstrip("_")[0].isupper():
            setattr(self, name, LAYERS.get(name) or Anything(name, (Inert,), {}))
        else:
            import_module(f"{self.__name__}.{name}")
        return vars(self)[name]

    def __call__(self, *arguments, **_):
        """As a decorator it changes nothing."""
        return arguments[0] if arguments and callable(arguments[0]) else self


class Finder:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def create_module(self, spec):
        return Package(spec.name)

    def exec_module(self, module):
        pass


def parameter(*shape, params_dtype=None, split=None, **_):
    made = nn.Parameter(torch.zeros(shape, dtype=params_dtype))
    made.tensor_model_parallel, made.partition_stride = split is not None, 1
    made.partition_dim = -1 if split is None else split
    return made


class Linear(Inert):
    def __init__(self, in_features, out_features, num_gemms=None, **options):
        super().__init__()
        self.parallel_mode, self.tp_size = options["parallel_mode"], options["tp_size"]
        self.use_bias, self.num_gemms = options["bias"], num_gemms
        self.sequence_parallel = options["sequence_parallel"]
        shape, split = [out_features, in_features], {"column": 0, "row": 1}.get(self.parallel_mode)
        if split is not None:
            shape[split] //= self.tp_size
        self.out_features, self.in_features = shape
        for number in range(num_gemms) if num_gemms else [""]:
            setattr(self, f"weight{number}", parameter(*shape, split=split, **options))
            bias = parameter(shape[0], split=0 if split == 0 else None, **options)
            setattr(self, f"bias{number}", bias if self.use_bias else torch.Tensor())


class LayerNormLinear(Linear):
    def __init__(self, in_features, out_features, normalization, **options):
        Linear.__init__(self, in_features, out_features, **options)
        self.layer_norm_weight = parameter(in_features, **options)
        self.layer_norm_bias = (
            parameter(in_features, **options) if "Layer" in normalization else None
        )


class GroupedLinear(Linear):
    pass


class RMSNorm(Inert):
    def __init__(self, normalized_shape, eps=1e-5, **options):
        super().__init__()
        self.weight, self.eps = parameter(normalized_shape, **options), eps


class LayerNorm(RMSNorm):
    def __init__(self, normalized_shape, eps=1e-5, **options):
        super().__init__(normalized_shape, eps, **options)
        self.bias = parameter(normalized_shape, **options)


class DotProductAttention(Inert):
    def __init__(self, num_attention_heads, tp_size, softmax_type="vanilla", **_):
        super().__init__()
        if softmax_type == "learnable":
            self.softmax_offset = nn.Parameter(torch.zeros(num_attention_heads // tp_size))

    def set_context_parallel_group(self):
        pass


class RMSNormGated(Inert):
    """Mamba's."""

    def __init__(self, size, dtype=None, **_):
        super().__init__()
        self.weight = parameter(size, params_dtype=dtype, split=0)


class OnTheHost(TorchFunctionMode):
    """Makes on the CPU what is asked for on a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None and "meta" not in str(kwargs["device"]):
            kwargs["device"] = "cpu"
        if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], int | torch.device):
            args = args[0], "cpu", *args[2:]
        return func(*args, **kwargs)


LAYERS = {
    each.__name__: each
    for each in (Linear, LayerNormLinear, GroupedLinear, RMSNorm, LayerNorm, DotProductAttention)
}

sys.meta_path.append(Finder())
import_module("mamba_ssm.ops.triton.layernorm_gated").RMSNorm = RMSNormGated
import_module("transformer_engine.pytorch.fp8").FP8GlobalStateManager = SimpleNamespace(
    quantization_state=SimpleNamespace(autocast_depth=0), reset=lambda: None
)
import_module("transformer_engine.pytorch.cpu_offload").get_cpu_offload_context = lambda *_, **__: (
    nullcontext(),
    None,
)
torch.cuda.current_device = lambda: 0
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.Stream = torch.cuda.Event = Inert
torch.Tensor.cuda = nn.Module.cuda = lambda self, *_, **__: self
