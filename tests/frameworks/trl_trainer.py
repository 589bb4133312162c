"""One rank of TRL's own trainers, on accelerate's FSDP2."""

import os
import tempfile
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.distributed as dist
import trl
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor import DTensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils.logging import disable_progress_bar

import kuberefit.frameworks.trl
from tests.frameworks.ranks import VOCABULARY, Failing
from tests.real_engines.ranks import serve

ON_A_CPU = {
    "use_cpu": True,
    "bf16": False,
    "fsdp": True,
    "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False},
    "activation_checkpointing": False,
    "per_device_train_batch_size": 8,
    "num_generations": 16,
    "max_completion_length": 2,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "seed": 0,
}


def adapter():
    return LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")


def share_of_high_tokens(completion_ids, **_):
    return [sum(token >= 13 for token in tokens) / len(tokens) for tokens in completion_ids]


def tokenizer():
    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="0",
        eos_token="2",
        split_special_tokens=True,
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    )


def attention_of_chains(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """Stands in for FlashAttention's kernel, whose causal mask ends at a chain's last key."""
    chains = []
    bounds = pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist())
    for (q0, q1), (k0, k1) in zip(*bounds, strict=True):
        own = (each.transpose(0, 1) for each in (query[q0:q1], key[k0:k1], value[k0:k1]))
        seen = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool).tril(k1 - k0 - (q1 - q0))
        found = scaled_dot_product_attention(*own, seen, scale=softmax_scale, enable_gqa=True)
        chains.append(found.transpose(0, 1))
    return torch.cat(chains)


def allow_fsdp_on_a_cpu():
    """accelerate takes up an FSDP plugin only on accelerators."""
    init = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        init(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


class Trainer(Failing):
    def __init__(self, rank, size, store):
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
        numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        os.environ.update({name: str(n) for name, n in numbers.items()}, MASTER_ADDR="127.0.0.1")
        self.folder = os.path.dirname(store.removeprefix("file://"))
        allow_fsdp_on_a_cpu()
        disable_progress_bar()

    def build(self, method, checkpoint, url, options, lora=False, **settings):
        kuberefit.frameworks.trl.enable(**options)
        settings = {
            "use_vllm": True,
            "vllm_mode": "server",
            "vllm_server_base_url": url,
            **ON_A_CPU,
            "generation_kwargs": {"seed": 0},
            "beta": 0.0,
        } | settings
        torch.manual_seed(0)
        self.trainer = getattr(trl, f"{method}Trainer")(
            model=AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32),
            reward_funcs=share_of_high_tokens,
            args=getattr(trl, f"{method}Config")(tempfile.mkdtemp(dir=self.folder), **settings),
            train_dataset=Dataset.from_dict({"prompt": ["3 4"] * 32}),
            processing_class=tokenizer(),
            peft_config=adapter() if lora else None,
        )

    def build_async(self, checkpoint, url, options, lora=False, **settings):
        from trl.trainer import async_grpo_trainer

        kernels = SimpleNamespace(flash_attn_varlen_func=attention_of_chains)
        async_grpo_trainer._flash_attn = lambda _=False: kernels
        async_grpo_trainer.get_peak_flops_per_device = lambda *_: None  # It asks CUDA for a name.
        kuberefit.frameworks.trl.enable(**options)
        settings = ON_A_CPU | {"vllm_server_base_url": url, "max_concurrent_rollouts": 8} | settings
        self.trainer = trl.AsyncGRPOTrainer(
            model=checkpoint,
            reward_funcs=share_of_high_tokens,
            args=trl.AsyncGRPOConfig(tempfile.mkdtemp(dir=self.folder), **settings),
            train_dataset=Dataset.from_dict(
                {"prompt": [[{"role": "user", "content": "3 4"}]] * 512}
            ),
            processing_class=tokenizer(),
            peft_config=adapter() if lora else None,
        )

    def last_checkpoint(self):
        return get_last_checkpoint(self.trainer.args.output_dir)

    def train(self, checkpoint=None):
        """What TRL has logged at each step."""
        self.trainer.train(resume_from_checkpoint=checkpoint)
        assert all(
            isinstance(tensor, DTensor) for tensor in self.trainer.model.state_dict().values()
        )
        return [line for line in self.trainer.state.log_history if "reward" in line]

    def sync(self):
        self.trainer.vllm_generation.sync_weights()


if __name__ == "__main__":
    serve(Trainer)
