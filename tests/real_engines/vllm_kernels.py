"""Plain torch in place of the compiled CPU kernels, which vLLM's wheel for CUDA lacks.

Loaders, post-load steps, scheduler and server stay vLLM's own. The two packing kernels really move
the elements, so that a post-load step which is skipped or run twice shows.
"""

import torch
import torch.nn.functional as F
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.cpu_worker import CPUWorker

try:
    from vllm import _cpu_ops
except ImportError:
    from vllm import _custom_ops as _cpu_ops


def _store(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    tokens = (slot_mapping >= 0).nonzero()[:, 0]
    slots, block_size = slot_mapping[tokens], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[tokens]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, **kwargs):
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        new = slice(starts[row], starts[row + 1])
        positions = torch.arange(length)
        blocks = kwargs["block_table"][row, positions // key_cache.shape[2]]
        keys, values = (
            cache[blocks, :, positions % cache.shape[2]] for cache in (key_cache, value_cache)
        )
        heads_first = (tensor.float().transpose(0, 1) for tensor in (query[new], keys, values))
        visible = positions <= positions[length - len(query[new]) :, None]
        attended = F.scaled_dot_product_attention(
            *heads_first, visible, scale=scale, enable_gqa=True
        )
        output[new] = attended.transpose(0, 1)


def _block_fp8_product(x, packed, scales, block, bias, dtype, is_packed):
    weight = packed.mT.float()
    scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return F.linear(x, (weight * scales[: len(weight), : weight.shape[1]]).to(dtype), bias)


_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = _store
_cpu_ops.cpu_attention_with_kv_cache = _attend
torch.ops._C.init_cpu_memory_env = lambda nodes: None
# Each data-parallel engine would need a NUMA node of its own.
cpu_worker.get_worker_memory_nodes = lambda assigned: [0]
# Older releases look these up even where they use plain torch.
torch.ops._C.gelu_tanh_and_mul = torch.ops._C.silu_and_mul = None
torch.ops._C.gelu_new = lambda out, x: out.copy_(F.gelu(x, approximate="tanh"))
# Which of these vLLM would use depends on the processor.
vars(_cpu_ops).pop("causal_conv1d_weight_pack", None)
torch.cpu._is_amx_tile_supported = lambda: False
utils.check_cpu_sgl_kernel = lambda *_: False

cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight.mT.contiguous()
torch.ops._C.convert_weight_packed = lambda weight: weight.mT.contiguous()
torch.ops._C.fp8_scaled_mm_cpu = _block_fp8_product
# It has the first name from 0.36.
_block_fp8 = getattr(linear, "CPUFp8BlockLinearKernel", None) or linear.CPUFp8BlockScaledMMKernel
_block_fp8.is_supported = classmethod(lambda cls, capability=None: (True, None))


class Worker(CPUWorker):
    """Naming it as the worker class makes each worker import this module."""

    def sleep(self, level=1):
        """A CPU's own sleep discards nothing."""
        if level > 1:
            for module in self.model_runner.get_model().modules():
                slots = vars(module).get("lora_a_stacked", ())
                order = vars(module).get("sharded_to_full_mapping_gpu")
                for tensor in [*module.parameters(recurse=False), *slots, order]:
                    if tensor is not None:
                        tensor.data.zero_()

    def installed_version(self):
        return self.weight_transfer_engine.engine.version()

    def refuse_next_install(self, data_parallel_index):
        """That engine fails before it writes. It takes the version up, as its peers wait for it."""
        installer = self.weight_transfer_engine.engine._ranks[""]._installer

        def fail(*_):
            del installer.check
            raise MemoryError("The test refused this install.")

        if self.parallel_config.data_parallel_index == int(data_parallel_index):
            installer.check = fail

    def break_next_install(self, rank):
        def fail():
            del model.process_weights_after_loading
            raise MemoryError("The test broke this install.")

        if self.rank == int(rank):
            model = self.model_runner.get_model()
            model.process_weights_after_loading = fail
