"""Ranks with a real model, whose weights change by real optimizer steps."""

from collections.abc import Callable
from operator import methodcaller

import torch

from kuberefit.cli.bench.pool import Objects
from kuberefit.cli.bench.ranks import OwnPart, Rank
from kuberefit.tiles.boxes import Box

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
# AdamW's first steps move every element by the full rate, which later ones do not.
WARM_UP_STEPS = 100


def download() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors", "*.txt"])


def warm_up(trainer: Objects, progress: Callable[[str], None]) -> None:
    for step in range(WARM_UP_STEPS):
        if step % 20 == 0:
            progress(f"Step {step + 1} of {WARM_UP_STEPS}")
        trainer.call(methodcaller("train"))


class Whole(Rank):
    """A rank that holds the whole model."""

    replica, rank, size = 0, 0, 1

    def __init__(self, _worker: int, _workers: int, folder: str, dtype: torch.dtype) -> None:
        import transformers

        self._folder = folder
        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.held = {
            name: OwnPart(Box.whole(parameter.shape), parameter.data)
            for name, parameter in self.model.named_parameters()
        }

    def with_new_model(self) -> "Whole":
        return Whole(0, 1, self._folder, self.model.dtype)


class AdamW(Whole):
    """A trainer that takes AdamW steps on fp32 master weights, over Python's documentation."""

    sparse = True

    def __init__(self, worker: int, workers: int, folder: str, rate: float) -> None:
        import pydoc_data.topics

        import transformers

        super().__init__(worker, workers, folder, torch.float32)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=rate, fused=True)
        # Some topics repeat the paragraphs of others. What is left makes over 1,000 batches.
        paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
        text = "\n\n".join(dict.fromkeys(paragraphs))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
        self._batches = iter(tokens.split(TOKENS, 1))
        self.changed: list[float] = []

    def weights(self) -> torch.nn.Module:
        return self.model

    def train(self) -> None:
        batch = next(self._batches)
        self.model(batch, labels=batch).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def step(self) -> None:
        """Train, and note what share of the elements has changed in bfloat16."""
        tensors = [tensor for _, tensor in self.held.values()]
        before = [tensor.bfloat16() for tensor in tensors]
        self.train()
        pairs = zip(before, tensors, strict=True)
        differing = sum(int((old != new.bfloat16()).count_nonzero()) for old, new in pairs)
        self.changed.append(differing / sum(tensor.numel() for tensor in tensors))
