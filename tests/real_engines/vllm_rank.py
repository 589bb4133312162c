"""One rank of vLLM's real models and loaders, with no scheduler."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import torch
from vllm.config import get_current_vllm_config_or_none, set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.distributed.eplb.eplb_state import EplbModelState, EplbState
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.model_loader import base_loader, dummy_loader, get_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

from kuberefit.engines import configs
from kuberefit.engines.base import Order
from kuberefit.engines.server import Server
from kuberefit.engines.vllm.plugin import VllmEngine
from kuberefit.engines.vllm.releases import commit_expert_slots
from tests.real_engines import vllm_backends, vllm_kernels  # noqa: F401
from tests.real_engines.engine_rank import EngineRank, digests
from tests.real_engines.ranks import serve

# These only save time: an interpreter for each architecture, and two collections for each load.
registry._run_in_subprocess = lambda function: function()
base_loader.gc = type("gc", (), {"collect": staticmethod(lambda: None)})


class VllmRank(EngineRank):
    def __init__(self, rank, size, store):
        self.rank, self.size, self.store = rank, size, store
        self.layout = None
        self.forced = ExitStack()

    def build(self, folder, load_format, *, gpu=None, normalised=None, balanced=False, **options):
        """A `gpu`'s back ends stay forced until the next build, as does a `normalised` layer."""
        self.forced.close()
        self._configure(folder, load_format, **options)
        if gpu:
            self.forced.enter_context(vllm_backends.forced(gpu))
        if normalised:
            self.forced.enter_context(_normalising(normalised))
        with set_current_vllm_config(self.config):
            return get_model(vllm_config=self.config)

    def _configure(self, folder, load_format, expert_parallel=False, pipeline=1, **options):
        self.config = config = EngineArgs(
            model=folder,
            load_format=load_format,
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=128,
            tensor_parallel_size=self.size // pipeline,
            pipeline_parallel_size=pipeline,
            enable_expert_parallel=expert_parallel,
            weight_transfer_config={"backend": "kuberefit"},
            **options,
        ).create_engine_config()
        configs.remember(config.model_config.hf_config)  # As a worker does.
        layout = (pipeline, config.model_config.is_moe)
        with set_current_vllm_config(config):
            if layout != self.layout:
                destroy_model_parallel()
                init_distributed_environment(self.size, self.rank, self.store, self.rank, "gloo")
                initialize_model_parallel(self.size // pipeline, pipeline)
                self.layout = layout

    def connect(self):
        engine = VllmEngine(self.model, self.config, torch.device("cpu"))
        if self.options.get("balanced"):
            self.balancer = _Balancer(self.model)
            engine.balancer = lambda: self.balancer
        name = (Server.inherited() or Server("vllm")).name
        engine.connect(group=name, rank=self.rank, world_size=self.size, control="")
        return engine

    def update(self, version):
        self.engine.update(Order(version, 60))

    def has_its_config_in_an_overlap(self, folder, last):
        """A capture overlaps a step of the worker's. `last` begins second, and ends second."""
        capturing, go_on, seen = threading.Event(), threading.Event(), {}
        loader, config = self.engine.loader, self.engine._config

        def held(model):
            capturing.set()
            go_on.wait(60)
            seen["capture"] = get_current_vllm_config_or_none()
            return loader(model)

        def begin_capture():
            capture = pool.submit(self.needs, folder)
            assert capturing.wait(60)
            return capture

        self.engine.loader = held
        with ThreadPoolExecutor(1) as pool:
            if last == "capture":
                with set_current_vllm_config(config):
                    capture = begin_capture()
                go_on.set()
                capture.result()
            else:
                capture = begin_capture()
                with set_current_vllm_config(config):
                    go_on.set()
                    capture.result()
                    seen["worker"] = get_current_vllm_config_or_none()
        return seen[last] is config

    def kernel_of_the_experts(self):
        return type(_experts(self.model)[-1].quant_method.moe_kernel.fused_experts).__name__

    def rebalance(self):
        self.balancer.rearrange()

    def slots(self):
        return self.balancer.model_states[""].logical_to_physical_map[..., 0].tolist()

    def experts_after_steps(self, folder, gpu, most):
        """The bytes of one layer's experts after none, one and more post-load steps."""
        with patch.object(base_loader, "process_weights_after_loading"):
            model = self.build(folder, "auto", gpu=gpu)
        layer = _experts(model)[-1]
        name = next(name for name, _ in layer.named_parameters() if name.startswith("w13_weight"))
        seen = [digests(layer)[f".{name}"].split()[-1]]
        with set_current_vllm_config(self.config), set_default_torch_dtype(torch.bfloat16):
            for _ in range(most):
                try:
                    layer.quant_method.process_weights_after_loading(layer)
                    seen.append(digests(layer)[f".{name}"].split()[-1])
                except (AssertionError, LookupError, RuntimeError, ValueError):
                    assert len(seen) > 1
                    seen.append("The step refuses its own result.")
        return seen

    def start_with_graphs(self, folder, dummy_codes, **options):
        """Start as if vLLM had recorded CUDA graphs, with that word in all packed weights."""

        def initialise(tensor, **arguments):
            original(tensor, **arguments)
            if tensor.dtype == torch.int32:
                tensor.fill_(dummy_codes)

        original = dummy_loader.initialize_single_dummy_weight
        with patch.object(dummy_loader, "initialize_single_dummy_weight", initialise):
            self.start(folder, **options)
        self.config.model_config.enforce_eager = False


class _Balancer(EplbState):
    """vLLM's own needs a GPU. This has its maps, and moves the tensors that it would move."""

    def __init__(self, model):
        self.layers = _experts(model)
        state = object.__new__(EplbModelState)
        state.model = model
        slots = torch.arange(model.num_routed_experts).repeat(len(self.layers), 1)
        state.physical_to_logical_map = slots
        state.logical_to_physical_map = slots[..., None].clone()
        state.logical_replica_count = torch.ones_like(slots)
        self.model_states = {"": state}

    @torch.no_grad()
    def rearrange(self):
        for layer in self.layers:
            for weight in layer.get_expert_weights():
                weight.view(torch.uint8).copy_(weight.view(torch.uint8).roll(1, 0))
        state = self.model_states[""]
        commit_expert_slots(state, state.physical_to_logical_map.roll(1, 1))


def _experts(model):
    return [m for m in model.modules() if any(key.startswith("w13_") for key in m._parameters)]


def _normalising(prefix):
    """Give one linear layer a post-load step that depends on its values."""

    def step(method, layer):
        original(method, layer)
        if layer.prefix == prefix:
            layer.weight.data /= layer.weight.data.float().std()

    original = UnquantizedLinearMethod.process_weights_after_loading
    return patch.object(UnquantizedLinearMethod, "process_weights_after_loading", step)


if __name__ == "__main__":
    serve(VllmRank)
