"""Ranks with a real model, whose weights change by real optimizer steps."""

from pathlib import Path

import torch

from kuberefit.geometry.box import Box
from kuberefit.tools.bench.ranks import OwnPart, Rank

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64


def download() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors", "*.txt"])


class Whole(Rank):
    """A rank that holds the whole model."""

    replica, rank, size = 0, 0, 1

    def __init__(self, _worker: int, _workers: int, folder: str, dtype: torch.dtype) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.held = {
            name: OwnPart(Box.whole(parameter.shape), parameter.data)
            for name, parameter in self.model.named_parameters()
        }


class AdamW(Whole):
    """Trains fp32 master weights at a rate of 1e-6, on Python's own documentation of itself."""

    def __init__(self, worker: int, workers: int, folder: str) -> None:
        import pydoc_data.topics

        import transformers

        super().__init__(worker, workers, folder, torch.float32)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)
        text = Path(pydoc_data.topics.__file__).read_text()[:20_000]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._batches = iter(tokenizer(text, return_tensors="pt").input_ids.split(TOKENS, 1))
        self.changed: list[float] = []

    def weights(self) -> torch.nn.Module:
        return self.model

    def step(self) -> None:
        tensors = [tensor for _, tensor in self.held.values()]
        before = [tensor.bfloat16() for tensor in tensors]
        batch = next(self._batches)
        self.model(batch, labels=batch).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        pairs = zip(before, tensors, strict=True)
        differing = sum(int((old != new.bfloat16()).count_nonzero()) for old, new in pairs)
        self.changed.append(differing / sum(tensor.numel() for tensor in tensors))
