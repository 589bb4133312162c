"""The demo's trainer rank and engine. Each uses kuberefit as any program would."""

import os
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
import xxhash
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import kuberefit
from kuberefit.cli.demo.steps import ANSWER, QUESTION

DTYPE = torch.bfloat16
NEW_TOKENS = 16
# On a CPU the grouped kernels for experts take only some sizes.
OPTIONS = {"experts_implementation": "eager", "trust_remote_code": False}


class DemoTrainer:
    def load(self, name: str, store: str) -> int:
        """Load and shard the model, and return the bytes of one version."""
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, **OPTIONS
        )
        self._text = _Text(name, self._model)
        mesh = init_device_mesh("cpu", (world_size,))
        for module in list(self._model.modules()):
            if type(module).__name__ in (self._model._no_split_modules or ()):
                fully_shard(module, mesh=mesh, reshard_after_forward=False)
        fully_shard(self._model, mesh=mesh)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), fused=True)
        return sum(tensor.numel() for tensor in self._model.parameters()) * DTYPE.itemsize

    def connect(self, sidecar: str) -> None:
        self._publisher = kuberefit.Publisher(
            self._model, rendezvous=sidecar, dtype=DTYPE, transport="nixl"
        )

    def train(self, steps: int, learning_rate: float) -> float:
        self._optimizer.param_groups[0]["lr"] = learning_rate
        prompt = self._text.prompt
        tokens = torch.cat([prompt, self._text.answer], dim=1)
        labels = torch.cat([torch.full_like(prompt, -100), self._text.answer], dim=1)
        for _ in range(steps):
            loss = self._model(tokens, labels=labels, use_cache=False).loss
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        return float(loss.detach())

    def publish(self, version: int) -> float:
        """Publish a version, and return how long training stood still."""
        start = time.perf_counter()
        self._publisher.publish(version)
        return time.perf_counter() - start

    def digests(self, dtypes: dict[str, torch.dtype]) -> dict[str, str]:
        """Digest each tensor as an engine with these dtypes would load it.

        It is gathered first, so that the check owes nothing to kuberefit.
        """
        digests = {}
        for name, tensor in self._model.state_dict().items():
            sent = tensor.to(dtypes[name])
            digests[name] = _digest(sent.full_tensor() if isinstance(sent, DTensor) else sent)
        return digests


class DemoEngine:
    def load(self, name: str) -> None:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        torch.manual_seed(0)
        self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE, **OPTIONS)
        self._model.eval()
        self._text = _Text(name, self._model)

    def connect(self, sidecar: str) -> None:
        self._receiver = kuberefit.Receiver(self._model, rendezvous=sidecar, transport="nixl")

    def update(self, version: int) -> kuberefit.Report | None:
        return self._receiver.update(version)

    def generate(self) -> str:
        prompt = self._text.prompt
        tokens = self._model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        return self._text.decode(tokens[0, prompt.shape[1] :])

    def dtypes(self) -> dict[str, torch.dtype]:
        return {name: tensor.dtype for name, tensor in self._model.state_dict().items()}

    def digests(self) -> dict[str, str]:
        return {name: _digest(tensor) for name, tensor in self._model.state_dict().items()}


class _Text:
    """The question and its answer in the model's tokens, or in bytes if it has no tokenizer."""

    def __init__(self, name: str, model: Any) -> None:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            usable = bool(tokenizer.encode(ANSWER, add_special_tokens=False))
        except (OSError, ValueError):
            usable = False
        self._tokenizer = tokenizer if usable else transformers.ByT5Tokenizer()
        self._vocabulary = model.get_input_embeddings().num_embeddings
        prompt = f"{QUESTION}\n"
        if self._tokenizer.chat_template:
            prompt = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": QUESTION}], tokenize=False, add_generation_prompt=True
            )
        self.prompt = self._encode(prompt)
        self.answer = self._encode(ANSWER + (self._tokenizer.eos_token or ""))[:, :NEW_TOKENS]

    def _encode(self, text: str) -> torch.Tensor:
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return torch.tensor([tokens]).remainder(self._vocabulary)

    def decode(self, tokens: torch.Tensor) -> str:
        return str(self._tokenizer.decode(tokens % len(self._tokenizer), skip_special_tokens=True))


def _digest(tensor: torch.Tensor) -> str:
    # NumPy has no bfloat16, and float32 holds any exactly.
    exact = tensor.float() if tensor.is_floating_point() else tensor
    return xxhash.xxh3_128_hexdigest(exact.contiguous().numpy().data)
