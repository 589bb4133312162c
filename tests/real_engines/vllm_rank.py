"""One rank of vLLM's real models and loaders, with no scheduler."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch
from vllm.config import get_current_vllm_config_or_none, set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.distributed.eplb.eplb_state import EplbModelState, EplbState
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import base_loader, get_model
from vllm.model_executor.models import registry

from kuberefit.engines import configs
from kuberefit.engines.base import Order
from kuberefit.engines.vllm.balancer import ExpertSlots
from kuberefit.engines.vllm.plugin import VllmEngine
from tests.real_engines import vllm_backends, vllm_kernels  # noqa: F401
from tests.real_engines.engine_rank import EngineRank
from tests.real_engines.ranks import serve

# These only save time: an interpreter for each architecture, and two collections for each load.
registry._run_in_subprocess = lambda function: function()
base_loader.gc = type("gc", (), {"collect": staticmethod(lambda: None)})


class VllmRank(EngineRank):
    def __init__(self, rank, size, store):
        self.rank, self.size, self.store = rank, size, store
        self.layout = None
        self.forced = ExitStack()

    def build(self, folder, load_format, expert_parallel=False, pipeline=1, gpu=None, **options):
        """With a `gpu`, its back ends stay forced until the next build."""
        self.forced.close()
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
            if gpu:
                self.forced.enter_context(vllm_backends.forced(gpu))
            return get_model(vllm_config=config)

    def connect(self):
        engine = VllmEngine(self.model, self.config, torch.device("cpu"))
        engine.connect(group="vllm", rank=self.rank, world_size=self.size, control="")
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

    def route_after_a_refit(self, slots):
        """The balancer itself needs a GPU, so only its maps are real here."""
        state = object.__new__(EplbModelState)
        state.model = self.model
        state.physical_to_logical_map = torch.tensor(slots)
        state.logical_to_physical_map = state.physical_to_logical_map.argsort()[..., None]
        state.logical_replica_count = torch.ones_like(state.physical_to_logical_map)
        balancer = object.__new__(EplbState)
        balancer.model_states = {"": state}
        ExpertSlots(self.model, lambda: balancer).reset()
        return state.logical_to_physical_map[..., 0].tolist()


if __name__ == "__main__":
    serve(VllmRank)
