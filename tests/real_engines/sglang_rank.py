"""One rank of SGLang's real models, loaders and weight updater, with no scheduler."""

from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.eplb import expert_location
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader import get_model
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

from kuberefit.engines import sglang_hooks
from tests.real_engines import sglang_cpu  # noqa: F401
from tests.real_engines.engine_rank import EngineRank
from tests.real_engines.ranks import serve


class SglangRank(EngineRank):
    def __init__(self, rank, size, store):
        self.rank, self.size, self.store = rank, size, store
        self.layout = None
        self.slots = None
        load_plugins()

    def build(self, folder, load_format, expert_parallel=False, **options):
        arguments = ServerArgs(
            model_path=folder,
            load_format=load_format,
            device="cpu",
            host="127.0.0.1",
            tp_size=self.size,
            ep_size=self.size if expert_parallel else 1,
            skip_tokenizer_init=True,
            attention_backend="triton",
            moe_runner_backend="triton",
            custom_weight_loader=["kuberefit"],
            **options,
        )
        ranks = SpawnRanks(world_rank=self.rank, gpu_id=self.rank, dp_rank=None)
        if self.layout not in (None, expert_parallel):
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
            self.store += "+"
        publish(arguments, role="scheduler", ranks=ranks)
        if self.layout != expert_parallel:
            parallel_state.init_distributed_environment(
                self.size, self.rank, self.store, self.rank, "gloo"
            )
            parallel_state.initialize_model_parallel()
            self.layout = expert_parallel
        initialize_dp_attention(arguments)
        self.config = ModelConfig.from_server_args(arguments)
        self.place_experts(self.slots)
        return get_model(
            model_config=self.config,
            load_config=LoadConfig(load_format=load_format),
            device_config=DeviceConfig("cpu"),
        )

    def place_experts(self, slots):
        self.slots = slots
        if self.layout is None:
            return
        metadata = slots and expert_location.ExpertLocationMetadata.init_by_mapping(
            self.config, slots, moe_ep_rank=self.rank
        )
        expert_location.set_global_expert_location_metadata(metadata, allow_overwrite=True)

    def connect(self):
        self.updater = WeightUpdater(
            tp_rank=self.rank,
            device="cpu",
            gpu_id=self.rank,
            model_config=self.config,
            custom_weight_loaders=[],
            get_model=lambda: self.model,
            update_model_fields=None,
            recapture_cuda_graph=None,
            get_model_runner=None,
        )
        return sglang_hooks.attach(self.updater)

    def update(self, version):
        self.updater.begin_weight_update()
        try:
            self.engine.handle(context=None, payload={"version": version, "timeout": 60})
        finally:
            error = self.updater.end_weight_update(run_post_load=True)
        assert error is None, error


if __name__ == "__main__":
    serve(SglangRank)
