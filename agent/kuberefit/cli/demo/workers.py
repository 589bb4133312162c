"""The demo's trainer rank and engine. Each uses kuberefit as any program would."""

import os
from typing import Any

import torch
import torch.distributed as dist
import transformers
import xxhash
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import kuberefit
from kuberefit.cli.demo import fp8
from kuberefit.cli.demo.steps import ANSWER, FP8, QUESTION
from kuberefit.trainer.formats import quantized

DTYPE = torch.bfloat16
NEW_TOKENS = 16
# On a CPU the grouped kernels for experts take only some sizes.
OPTIONS = {"experts_implementation": "eager", "trust_remote_code": False}


class DemoTrainer:
    def load(self, name: str, store: str) -> tuple[int, bool]:
        """Load and shard the model. Return a version's bytes, and whether it has layers for FP8."""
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
        elements = sum(tensor.numel() for tensor in self._model.parameters())
        return elements * DTYPE.itemsize, bool(fp8.layers_of(self._model))

    def connect(self, sidecar: str, formats: list[str]) -> None:
        """Publish each format as a weight set of that name."""
        self._publishers = {
            name: kuberefit.Publisher(
                self._model,
                name=name,
                rendezvous=sidecar,
                dtype=DTYPE,
                quantize=fp8.config_of(self._model) if name == FP8 else None,
                transport="nixl",
            )
            for name in formats
        }

    def train(self, steps: int, learning_rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = learning_rate
        for _ in range(steps):
            self._text.loss(self._model).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()

    def publish(self, name: str, version: int) -> None:
        self._publishers[name].publish(version)

    def wait(self, name: str, version: int) -> kuberefit.Outcome:
        return self._publishers[name].wait(version)

    def digests(self, dtypes: dict[str, torch.dtype]) -> dict[str, str]:
        """Digest this rank's share of the tensors, as an engine with these dtypes would load them.

        Each is gathered, and then quantised by torch, so the check shares no step with a refit.
        """
        digests: dict[str, str] = {}
        for number, (name, tensor) in enumerate(self._model.state_dict().items()):
            in_fp8 = dtypes[name] == torch.float8_e4m3fn
            sent = tensor.to(DTYPE if in_fp8 else dtypes[name])
            whole = {name: sent.full_tensor() if isinstance(sent, DTensor) else sent}
            if number % dist.get_world_size() == dist.get_rank():
                made = quantized(whole, fp8.CONFIG) if in_fp8 else whole
                digests |= {each: _digest(value) for each, value in made.items()}
        return digests


class DemoEngine:
    def load(self, name: str, weight_set: str) -> None:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        torch.manual_seed(0)
        self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE, **OPTIONS)
        if weight_set == FP8:
            fp8.convert(self._model)
        self._model.eval()
        self._weight_set, self._text = weight_set, _Text(name, self._model)

    def connect(self, sidecar: str) -> None:
        self._receiver = kuberefit.Receiver(
            self._model, name=self._weight_set, rendezvous=sidecar, transport="nixl"
        )

    def update(self, version: int) -> kuberefit.Report | None:
        fp8.decoded.cache_clear()
        return self._receiver.update(version)

    def loss(self) -> float:
        with torch.inference_mode():
            return float(self._text.loss(self._model))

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

    def loss(self, model: Any) -> torch.Tensor:
        """Return the model's loss on the answer."""
        tokens = torch.cat([self.prompt, self.answer], dim=1)
        labels = torch.cat([torch.full_like(self.prompt, -100), self.answer], dim=1)
        loss: torch.Tensor = model(tokens, labels=labels, use_cache=False).loss
        return loss

    def _encode(self, text: str) -> torch.Tensor:
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return torch.tensor([tokens]).remainder(self._vocabulary)

    def decode(self, tokens: torch.Tensor) -> str:
        return str(self._tokenizer.decode(tokens % len(self._tokenizer), skip_special_tokens=True))


def _digest(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.reshape(-1).view(torch.uint8).numpy().data)
