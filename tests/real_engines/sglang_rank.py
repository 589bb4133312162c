"""One rank of SGLang's real models, loaders, LoRA manager and updaters, with no scheduler."""

from contextlib import ExitStack
from inspect import signature
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist
from sglang.srt import server_args
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.eplb import expert_location
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.lora.layers import BaseLayerWithLoRA
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers import io_struct
from sglang.srt.model_loader import get_model
from sglang.srt.plugins import load_plugins
from torch import nn

from kuberefit.engines.sglang import hooks
from kuberefit.engines.sglang.releases import UPDATER, find, has_sessions, updates_class
from tests.real_engines import sglang_backends, sglang_cpu  # noqa: F401
from tests.real_engines.engine_rank import EngineRank, digests, tensors
from tests.real_engines.ranks import serve

RANK, SLOTS = 8, 2


def call(function, **offered):
    """With those of the arguments that this release's function has."""
    names = signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in names})


class SglangRank(EngineRank):
    def __init__(self, rank, size, store):
        self.rank, self.size, self.store = rank, size, store
        self.layout = None
        self.slots = None
        self.gpu, self.forced = None, ExitStack()
        load_plugins()

    def start(self, folder, lora=None, draft=None, **options):
        """`lora` has the modules that take adapters, and `draft` the folder of a draft model."""
        self.lora, self.draft = lora, draft
        super().start(folder, **options)

    def build(self, folder, load_format, expert_parallel=False, gpu=None, **options):
        """With a `gpu`, SGLang chooses its kernels as on that one, until a build with another."""
        if gpu != self.gpu:
            self.forced.close()
            self.gpu = gpu
            if gpu:
                self.forced.enter_context(sglang_backends.forced(gpu))
        self.arguments = arguments = server_args.ServerArgs(
            model_path=folder,
            load_format=load_format,
            device="cpu",
            host="127.0.0.1",
            tp_size=self.size,
            ep_size=self.size if expert_parallel else 1,
            skip_tokenizer_init=True,
            attention_backend="triton",
            custom_weight_loader=["kuberefit"],
            **{"moe_runner_backend": "auto" if gpu else "triton"} | options,
        )
        if self.layout not in (None, expert_parallel):
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
            self.store += "+"
        if context := find("sglang.srt.runtime_context"):
            ranks = context.SpawnRanks(world_rank=self.rank, gpu_id=self.rank, dp_rank=None)
            context.publish(arguments, role="scheduler", ranks=ranks)
        else:
            server_args.set_global_server_args_for_scheduler(arguments)
        if self.layout != expert_parallel:
            parallel_state.init_distributed_environment(
                self.size, self.rank, self.store, self.rank, "gloo"
            )
            sizes = () if context else (self.size, arguments.ep_size)
            parallel_state.initialize_model_parallel(*sizes)
            self.layout = expert_parallel
        if has_sessions():
            sglang_backends.choose_kernels()
        self.config = ModelConfig.from_server_args(arguments)
        call(initialize_dp_attention, server_args=arguments, model_config=self.config)
        self.place_experts(self.slots)
        return _load(self.config, load_format)

    def place_experts(self, slots):
        self.slots = slots
        if self.layout is None:
            return
        metadata = slots and call(
            expert_location.ExpertLocationMetadata.init_by_mapping,
            server_args=self.arguments,
            model_config=self.config,
            physical_to_logical_map=slots,
            moe_ep_rank=self.rank,
        )
        if (
            "allow_overwrite"
            in signature(place := expert_location.set_global_expert_location_metadata).parameters
        ):
            place(metadata, allow_overwrite=True)
        else:
            expert_location._global_expert_location_metadata = metadata

    def connect(self):
        target = self._runner(self.model, self.config)
        drafts = [self._runner(*self._drafter(self.draft, "dummy"))] if self.draft else []
        self.drafter = drafts[0].model if drafts else None
        if self.lora:
            target.lora_manager = self.manager = self._manager(self.model)
        worker = SimpleNamespace(
            model_runner=target, weight_update_runners=lambda: [("target", target)]
        )
        self.scheduler = SimpleNamespace(
            tp_worker=worker,
            tp_cpu_group=dist.group.WORLD,
            wait_for_launched_forward=lambda: None,
            record_weight_version_change=lambda new_version: None,
        )
        if has_sessions():
            self.sessions = find(updates_class())(
                tp_worker=worker,
                draft_worker=None,
                memory_saver_adapter=None,
                flush_cache=None,
                is_fully_idle=None,
                scheduler=self.scheduler,
            )
        engine = hooks.attach(self.scheduler, drafts)
        engine.reloading = self.reloading = Mock(wraps=engine.reloading)
        return engine

    def update(self, version):
        """The way in which the sidecar would have it done."""
        error = self.install(version)
        assert not error, error

    def update_in_a_session(self, version):
        self.sessions.begin_weight_update(io_struct.BeginWeightUpdateReqInput(selector="target"))
        request = io_struct.PluginWeightUpdateReqInput(
            handler="kuberefit",
            selector="target",
            payload={"version": version, "timeout": 60},
            flush_cache=False,
        )
        answers = [
            self.sessions.plugin_weight_update(request),
            self.sessions.end_weight_update(io_struct.EndWeightUpdateReqInput()),
        ]
        assert all(answer.success for answer in answers), [answer.message for answer in answers]

    def install(self, version, name="default", timeout=60):
        """In one call. Returns the error."""
        order = {"version": version, "timeout": timeout, "name": name}
        return self.engine.install(order, flush_cache=False, label=None)

    def why_not_serving(self):
        return self.engine.why_not_serving()

    def whole_reloads(self):
        return self.reloading.call_count

    def unmapped(self):
        return dict(self.engine.unmapped)

    def kernel_of_the_experts(self):
        return self.model.model.layers[-1].mlp.experts.runner_backend.value

    def discard_weights(self):
        """Sleeps and wakes as with --enable-memory-saver, which keeps the buffers alone."""
        self.engine.sleep()
        for parameter in self.model.parameters():
            parameter.untyped_storage().fill_(0x55)
        self.engine.wake()

    def record_graph(self):
        """Keeps what a CUDA graph does: each tensor's memory, whatever the model is given later."""
        self.graph = nn.Module()
        vars(self.graph).update({name: tensor.data for name, tensor in tensors(self.model)})

    def read_by_the_graph(self):
        return self._unwrapped({name[1:]: digest for name, digest in digests(self.graph).items()})

    def most_weights_away_at_once(self, version):
        """Installs, and counts the FP8 weights that are in new memory as each module is done."""
        weights = [p for p in self.model.parameters() if p.dtype == torch.float8_e4m3fn]
        homes, counts = [weight.data_ptr() for weight in weights], []
        requantise = fp8_utils.requant_weight_ue8m0_inplace

        def counted(*args):
            requantise(*args)
            counts.append(sum(w.data_ptr() != at for w, at in zip(weights, homes, strict=True)))

        with patch.object(fp8_utils, requantise.__name__, counted):
            assert not self.install(version)
        return max(counts)

    def end_a_session_with_no_refit(self):
        self.sessions.begin_weight_update(io_struct.BeginWeightUpdateReqInput(selector="target"))
        self.sessions.end_weight_update(io_struct.EndWeightUpdateReqInput())

    def digests(self):
        return self._unwrapped(super().digests())

    def addresses(self):
        return self._unwrapped(super().addresses())

    def adapter(self, name):
        """What the kernels read, once a request has asked for it."""
        return _slot(self.manager, name)

    def adapter_on_the_device(self, name):
        return _slot(self.manager, name, fetch=False)

    def adapter_from_disk(self, base, folder):
        manager = self._manager(self.build(base, "auto", **self.options))
        result = manager.load_lora_adapter(
            LoRARef(lora_name="cold", lora_path=folder, pinned=False)
        )
        assert result.success, result.error_message
        return _slot(manager, "cold")

    def break_next_adapter(self):
        def broken(*_):
            del self.manager.load_lora_weights_from_tensors
            raise MemoryError("The test broke this load.")

        if self.rank == 1:
            self.manager.load_lora_weights_from_tensors = broken

    def draft_digests(self):
        return digests(self.drafter)

    def draft_from_disk(self, folder):
        return digests(self._drafter(folder, "auto")[0])

    def _drafter(self, folder, load_format):
        config = ModelConfig.from_server_args(self.arguments, folder, is_draft_model=True)
        model = _load(config, load_format)
        model.set_embed_and_head(*self.model.get_embed_and_head())
        return model, config

    def _runner(self, model, config):
        runner = SimpleNamespace(
            model=model, model_config=config, device="cpu", load_config=LoadConfig("dummy")
        )
        if updater := find(UPDATER):
            runner.weight_updater = updater(
                tp_rank=self.rank,
                device="cpu",
                gpu_id=self.rank,
                model_config=config,
                custom_weight_loaders=[],
                get_model=lambda: model,
                update_model_fields=None,
                recapture_cuda_graph=None,
                get_model_runner=None,
            )
        return runner

    def _manager(self, model):
        return call(
            LoRAManager,
            base_model=model,
            base_hf_config=self.config.hf_config,
            max_loras_per_batch=SLOTS,
            max_device_loras=SLOTS,
            load_config=LoadConfig(),
            dtype=self.config.dtype,
            server_args=self.arguments,
            tp_size=self.size,
            tp_rank=self.rank,
            max_lora_rank=RANK,
            target_modules=set(self.lora),
        )

    def _unwrapped(self, by_name):
        """Under the names that a model has without LoRA."""
        modules = self.model.named_modules()
        wrappers = {path for path, module in modules if isinstance(module, BaseLayerWithLoRA)}
        return {
            name.replace(".base_layer", ""): value
            for name, value in by_name.items()
            if name.rpartition(".")[0] not in wrappers
        }


def _load(config, load_format):
    return get_model(
        model_config=config,
        load_config=LoadConfig(load_format=load_format),
        device_config=DeviceConfig("cpu"),
    )


def _slot(manager, name, fetch=True):
    (lora_id,) = (key for key, ref in manager.lora_refs.items() if ref.lora_name == name)
    if fetch:
        manager.fetch_new_loras({lora_id})
    pool, adapter = manager.memory_pool, manager.loras[lora_id]
    slot, r = pool.get_buffer_id(lora_id), adapter.config.r
    used = nn.Module()
    for target in pool.A_buffer:
        for layer, (a, b) in enumerate(
            zip(pool.A_buffer[target], pool.B_buffer[target], strict=True)
        ):
            # Beyond the adapter's rank the pool holds whatever was there.
            vars(used)[f"{target}.{layer}.A"] = a[slot, : r * a.shape[1] // RANK]
            vars(used)[f"{target}.{layer}.B"] = b[slot, :, :r]
    return digests(used) | {"scaling": adapter.scaling}


if __name__ == "__main__":
    serve(SglangRank)
