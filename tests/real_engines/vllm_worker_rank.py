"""One of vLLM's real workers, with its model runner and the plugin, and with no scheduler."""

import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest

from kuberefit.engines.adapters import Adapter, check_settings
from kuberefit.engines.vllm.releases import draft_model
from kuberefit.errors import RefitError
from kuberefit.net import STATE, WHOLE
from tests.real_engines import vllm_rank  # noqa: F401
from tests.real_engines.engine_rank import digests
from tests.real_engines.ranks import serve
from tests.real_engines.vllm_kernels import Worker


class WorkerRank:
    def __init__(self, rank, size, store):
        self.rank, self.size, self.store = rank, size, store
        self.worker = None

    def start(self, folder, **options):
        self.stop()
        destroy_model_parallel()
        self.worker = self._build(folder, **options)
        self.worker.init_weight_transfer_engine({})
        self.engine = self.worker.weight_transfer_engine.engine

    def cold(self, folder, **options):
        return _digests(self._build(folder, **options | {"load_format": "auto"}))

    def digests(self):
        return _digests(self.worker)

    def install(self, version, name=None, start="start_weight_update"):
        getattr(self.worker, start)()
        named = {"name": name} if name else {}
        self.worker.update_weights({"version": version, "timeout": 60, **named})
        self.finish()

    def finish(self):
        self.worker.finish_weight_update()

    def slot_for(self, name, number, path="/nowhere"):
        """What the one slot holds once a request has asked for that adapter."""
        self.worker.add_lora(LoRARequest(name, number, path))
        slot = nn.Module()
        for path, module in self.worker.get_model().named_modules():
            for key in ("lora_a_stacked", "lora_b_stacked"):
                for index, tensor in enumerate(vars(module).get(key, ())):
                    vars(slot)[f"{path}.{key}.{index}"] = tensor
        return digests(slot)

    def check(self, name, config, shapes):
        tensors = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        adapter, slots = Adapter(name, config, tensors), self.engine.adapters()
        check_settings(adapter, slots.settings, ())
        slots.check(adapter)

    def break_next_adapter(self, rank):
        def fail(request):
            del loras.add_adapter
            raise MemoryError("The test broke this adapter.")

        loras = self.worker.model_runner.lora_manager
        if rank == self.rank:
            loras.add_adapter = fail

    def refuse_next_install(self, data_parallel_index):
        self.worker.refuse_next_install(data_parallel_index)

    def error_of_install(self, version):
        try:
            self.install(version)
        except RefitError as error:
            return str(error)

    def whole(self):
        return getattr(self.worker, STATE)()[WHOLE]

    def sleep_and_wake(self):
        self.worker.sleep(level=2)
        self.worker.wake_up()

    def stop(self):
        if self.worker is not None:
            self.engine.close()
        self.worker = None

    def _build(self, folder, load_format="dummy", pipeline=1, data_parallel_port=None, **options):
        """With a port to meet at, each rank is a data-parallel engine."""
        size, rank = (1, 0) if data_parallel_port else (self.size, self.rank)
        if data_parallel_port:
            options |= {"data_parallel_size": self.size, "enable_expert_parallel": True}
        config = EngineArgs(
            model=folder,
            served_model_name="base",
            load_format=load_format,
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=128,
            max_num_seqs=4,
            kv_cache_memory_bytes=1 << 25,
            tensor_parallel_size=size // pipeline,
            pipeline_parallel_size=pipeline,
            weight_transfer_config={"backend": "kuberefit"},
            compilation_config={"custom_ops": ["none"]},
            **options,
        ).create_engine_config()
        if data_parallel_port:
            parallel = config.parallel_config
            parallel.data_parallel_rank = parallel.data_parallel_index = self.rank
            parallel._data_parallel_master_port_list = [data_parallel_port]
        with set_current_vllm_config(config):
            worker = Worker(config, rank, rank, self.store)
            worker.init_device()
            worker.load_model()
        return worker


def _digests(worker):
    draft = draft_model(worker.model_runner)
    return {"target": digests(worker.get_model()), "draft": draft and digests(draft)}


if __name__ == "__main__":
    serve(WorkerRank)
