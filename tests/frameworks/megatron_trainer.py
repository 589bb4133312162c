"""One rank of a tiny model that Megatron-Bridge builds, and the checks of what it publishes."""

import asyncio
import ctypes
import logging
import os
import re
import time
import warnings
import zlib
from collections import deque
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kuberefit
from kuberefit.frameworks.workers import TensorStream
from kuberefit.trainer.sources.bridge import can_trace
from tests.frameworks import megatron_cpu
from tests.real_engines.ranks import serve

with warnings.catch_warnings(action="ignore"):
    from megatron.bridge import AutoBridge
    from megatron.bridge.models.conversion.model_bridge import _megatron_local_name_to_global
    from megatron.bridge.models.conversion.param_mapping import RowParallelMapping
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

CudaRNGStatesTracker.fork = lambda *_: nullcontext()

WAIT = 60
SIZES = {
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["hidden_size", "vision_output_dim", "out_hidden_size", "d_model"], 64),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "mlp_intermediate_size"], 32),
    **dict.fromkeys(["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "mamba_d_ssm", "dense_intermediate_size"], 32),
    **dict.fromkeys(["head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_head_dim"], 16),
    **dict.fromkeys(["ssm_state_size", "mamba_d_state", "index_head_dim", "global_head_dim"], 16),
    **dict.fromkeys(["linear_num_key_heads", "n_groups", "mamba_n_groups", "depth"], 2),
    **dict.fromkeys(["linear_num_value_heads", "mamba_n_heads", "index_n_heads", "num_heads"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "encoder_layers"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1),
    "encoder_attention_heads": 4,
    "mamba_num_heads": 8,
    "vocab_size": 250,
}


def tiny(kind, changes):
    """Make a config of that class, and of each one within it, with small sizes."""
    own = {field.name: field.default for field in fields(kind)}
    settings = {name: size for name, size in SIZES.items() if name in own}
    for name, inner in kind.sub_configs.items():
        inner = type(getattr(kind(), name)) if inner is transformers.AutoConfig else inner
        settings[name] = tiny(inner, {}).to_dict()
    return kind(**settings | changes)


class Collectives(TorchDispatchMode):
    """Notes the bytes of floats that go through torch.distributed on this thread."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
            self.nbytes += sum(each.nbytes for each in tensors if each.is_floating_point())
        return func(*args, **kwargs or {})


@contextmanager
def warnings_of(name):
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger(name).addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger(name).removeHandler(handler)


class Trainer:
    def __init__(self, rank, size, store):
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
        torch.set_num_threads(1)
        self.rank, self.publisher, self.receiver = rank, None, None
        self.patches, self.exports = ExitStack(), None
        logging.getLogger().setLevel(logging.WARNING)
        logging.getLogger("megatron").setLevel(logging.ERROR)

    def families(self):
        """For each architecture that Bridge knows, whether transformers has its config."""
        return {name: hasattr(transformers, name) for name in AutoBridge.list_supported_models()}

    def build(self, architecture, tp=2, pp=2, ep=1, chunks=None, folder=None, **changes):
        """With a folder, the model comes from the checkpoint there."""
        self.close()
        parallel_state.destroy_model_parallel()
        for name in [name for name in os.environ if name.startswith("NVTE_")]:
            del os.environ[name]
        if folder:
            self.bridge = AutoBridge.from_hf_pretrained(folder)
        else:
            config = tiny(getattr(transformers, architecture).config_class, changes)
            config.architectures, config.dtype = [architecture], torch.bfloat16
            self.bridge = AutoBridge.from_hf_config(config)
        provider = self.bridge.to_megatron_provider(load_weights=bool(folder))
        experts = {
            "expert_model_parallel_size": ep if provider.num_moe_experts else 1,
            # Megatron does not split experts that have a bias.
            "expert_tensor_parallel_size": 1 if provider.add_bias_linear or pp * ep > 2 else tp,
        }
        parallel_state.initialize_model_parallel(tp, pp, chunks, **experts)
        vars(provider).update(
            experts,
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            virtual_pipeline_model_parallel_size=chunks,
            sequence_parallel=tp > 1,
            pipeline_dtype=torch.bfloat16,
            use_cpu_initialization=True,
            perform_initialization=False,
            gradient_accumulation_fusion=False,
        )
        provider.finalize()
        with megatron_cpu.OnTheHost():
            self.models = provider.provide_distributed_model(wrap_with_ddp=False)
        self.version = 0

    def step(self):
        """Give each shard new values, which are equal wherever ranks hold copies."""
        self.version += 1
        for chunk, model in enumerate(self.models):
            buffers = [(n, b) for n, b in model.named_buffers() if n.endswith("expert_bias")]
            for name, tensor in [*model.named_parameters(), *buffers]:
                name = name.removeprefix("module.")
                name = _megatron_local_name_to_global(self.models, model.config, name, chunk)
                part = parallel_state.get_tensor_model_parallel_rank()
                if re.search(r"\.(local_)?experts\.", name):
                    part = parallel_state.get_expert_tensor_parallel_rank()
                elif not getattr(tensor, "tensor_model_parallel", False):
                    part = 0
                seed = f"{name} {part} {self.version}"
                random = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
                tensor.data.copy_(torch.randn(tensor.shape, generator=random))

    def exported(self):
        pairs = self.bridge.export_hf_weights(self.models, show_progress=False)
        return {name: tensor.clone() for name, tensor in pairs}

    def publish(self, rendezvous, with_bridge=True, **options):
        """Return the bytes that it has sent through collectives, and what it has warned of."""
        options |= {"convert": self.bridge} if with_bridge else {}
        with warnings_of("kuberefit.trainer.sources") as said, Collectives() as sent:
            self.publisher = self.publisher or kuberefit.Publisher(
                self.models, rendezvous=rendezvous, replace=True, **options
            )
            self.publisher.publish(self.version)
        return sent.nbytes, said

    def can_trace(self, release=None, **settings):
        """With that release of Bridge, and those attributes on the bridge."""
        with (
            mock.patch("megatron.bridge.__version__", release or version("megatron-bridge")),
            mock.patch.dict(vars(self.bridge), settings),
        ):
            return can_trace(self.bridge, self.models)

    def sent_by_export(self):
        with Collectives() as sent:
            self.exported()
        return sent.nbytes

    def count_exports(self):
        """Return how often any bridge has exported since the last call."""
        if not self.exports:
            own = AutoBridge.export_hf_weights
            spy = mock.patch.object(AutoBridge, "export_hf_weights", autospec=True, side_effect=own)
            self.exports = self.patches.enter_context(spy)
        count = self.exports.call_count
        self.exports.reset_mock()
        return count

    def normalise(self, part):
        """Have the mappings of those row-parallel weights divide by a maximum over all shards."""
        own = RowParallelMapping.megatron_to_hf

        def normalised(mapping, *arguments):
            found = own(mapping, *arguments)
            if part not in mapping.megatron_param:
                return found
            return {name: whole / whole.amax(1, keepdim=True) for name, whole in found.items()}

        patch = mock.patch.object(RowParallelMapping, "megatron_to_hf", normalised)
        self.patches.enter_context(patch)

    def differences(self, rendezvous, quantize=None):
        """On rank 0, name what has arrived otherwise than Bridge's own export gives it."""
        right = self.exported()
        if self.rank:
            return [], list(right)
        if quantize:
            right = asyncio.run(quantised(right, quantize))
        if not self.receiver:
            self.held = torch.nn.ParameterList(
                torch.nn.Parameter(torch.empty_like(each), False) for each in right.values()
            )
            places, self.names = dict(zip(right, self.held, strict=True)), set()

            def load(pairs):
                for name, tensor in pairs:
                    self.names.add((name, tuple(tensor.shape), tensor.dtype))
                    places[name].data.copy_(tensor)

            self.receiver = kuberefit.Receiver(self.held, load=load, rendezvous=rendezvous)
        self.receiver.update(self.version, WAIT)
        assert self.names == {(name, tuple(t.shape), t.dtype) for name, t in right.items()}
        pairs = zip(right.items(), self.held, strict=True)
        return [name for (name, own), held in pairs if not same_bits(own, held)], list(right)

    def race(self, share):
        """Change that share of the elements, then time a publish and Bridge's export.

        Return the seconds of each, and the bytes by which each has raised the peak of memory.
        """

        def measured(work):
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            before = resident("VmRSS")
            dist.barrier()
            began = time.perf_counter()
            work()
            dist.barrier()
            return time.perf_counter() - began, resident("VmHWM") - before

        self.version += 1
        for model in self.models:
            for tensor in model.parameters():
                tensor.data.view(-1)[self.version :: round(1 / share)] *= -1
        export = self.bridge.export_hf_weights
        return {
            "publish": measured(lambda: self.publisher.publish(self.version)),
            "export": measured(lambda: deque(export(self.models, show_progress=False), 0)),
        }

    def sizes(self):
        return [each.nbytes for _, each in self.bridge.export_hf_weights(self.models, False, False)]

    def close(self):
        if self.publisher:
            self.publisher._rank.close(wait=False)
        if self.receiver:
            self.receiver.close()
        self.patches.close()
        self.publisher = self.receiver = self.exports = None


async def quantised(whole, config):
    """What a trainer of one rank sends for those tensors."""
    with (
        kuberefit.Rendezvous() as job,
        kuberefit.Publisher(
            whole, quantize=config, rendezvous=job.address, rank=0, world_size=1, run="whole"
        ) as publisher,
        closing(TensorStream(2**30, job.address)) as stream,
    ):
        publisher.publish(1)
        return dict([pair async for batch in stream.batches(1, "whole", WAIT) for pair in batch])


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def same_bits(one, other):
    return torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (one, other)))


if __name__ == "__main__":
    serve(Trainer)
