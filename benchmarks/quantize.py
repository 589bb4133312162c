"""What `Publisher(quantize=)` costs a trainer's rank in each format: its wait, and its memory."""

import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch

from benchmarks.figures import Figure, Findings
from kuberefit import Publisher, Rendezvous, Shard
from kuberefit.cli.bench.workload import Workload

CHANGED_SHARE = 0.005
WARM_UP, SNAPSHOTS = 3, 2
# A rank's rows of a matrix of 5,120, over 64 ranks. Such shards cut every block of 128 x 128.
FEW_ROWS = 80


def _in_groups(kind: str, bits: int, size: int) -> dict:
    weights = {"type": kind, "num_bits": bits, "group_size": size}
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}}


BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
# Each format's config, and the bytes that it sends for an element.
OTHERS = {
    "MXFP8": (_in_groups("float", 8, 32), 1 + 1 / 32),
    "MXFP4": (_in_groups("float", 4, 32), 1 / 2 + 1 / 32),
    "NVFP4": (_in_groups("float", 4, 16), 1 / 2 + 1 / 16),
    "INT4": (_in_groups("int", 4, 32), 1 / 2 + 2 / 32),
}


def _mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _seconds(call: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


class _Trainer:
    """One rank with the workload's linear layers, so that every element is quantised."""

    def __init__(self, workload: Workload) -> None:
        self.weights = {
            f"{name}_proj.weight": torch.empty(shape, dtype=torch.bfloat16).normal_(std=0.02)
            for name, (shape, *_) in workload.weights.items()
            if len(shape) == 2 and name != "embed"
        }
        self._spares = [torch.zeros_like(tensor) for tensor in self.weights.values()]
        self._elements = sum(tensor.numel() for tensor in self._spares)

    def copy(self) -> None:
        for spare, tensor in zip(self._spares, self.weights.values(), strict=True):
            spare.copy_(tensor)

    def measure(self, published: dict, config: dict, width: float, rounds: int) -> dict[str, float]:
        """Return a publish's ratio to a plain copy, and its peak MiB beside the snapshots."""
        with Rendezvous() as rendezvous:
            options = {"quantize": config, "dtype": torch.bfloat16, "retain": SNAPSHOTS}
            with Publisher(published, rendezvous=rendezvous.address, **options) as publisher:
                ratios, peaks = zip(*self._steps(publisher, published, width, rounds), strict=True)
        return {"ratio": median(ratios[WARM_UP:]), "scratch": max(peaks)}

    def _steps(
        self, publisher: Publisher, published: dict, width: float, rounds: int
    ) -> Iterator[tuple[float, float]]:
        before = _mebibytes("VmRSS")
        for version in range(WARM_UP + rounds):
            for value in published.values():
                for tensor in [each.tensor for each in value] if type(value) is list else [value]:
                    # A change of sign reaches the codes, as most changes of a real step do not.
                    count = round(tensor.numel() * CHANGED_SHARE)
                    tensor.view(-1)[torch.randint(tensor.numel(), (count,))] *= -1
            copy = _seconds(self.copy)
            Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
            publish = _seconds(publisher.publish, version)
            snapshots = min(version + 1, SNAPSHOTS) * self._elements * width / 2**20
            yield publish / copy, _mebibytes("VmHWM") - before - snapshots


def publish(workload: Workload, rounds: int, progress: Callable[[str], None]) -> Findings:
    trainer = _Trainer(workload)
    whole = trainer.weights
    masters = {name: tensor.float() for name, tensor in whole.items()}
    cut = {
        name: [Shard(rows, (n * FEW_ROWS, 0), t.shape) for n, rows in enumerate(t.split(FEW_ROWS))]
        for name, t in whole.items()
    }
    cases = {
        "block FP8": (whole, BLOCK_FP8, 1),
        "block FP8 from shards that cut every block": (cut, BLOCK_FP8, 1),
        "block FP8 from fp32 masters": (masters, BLOCK_FP8, 1),
        **{name: (whole, *each) for name, each in OTHERS.items()},
    }
    figures, measured = [], {}
    for name, case in cases.items():
        progress(name)
        has_target = name == "block FP8"
        found = measured[name] = trainer.measure(*case, rounds if has_target else min(rounds, 3))
        ratio, scratch = (2.5, 256) if has_target else (None, None)
        figures.append(Figure(f"publish with {name}", found["ratio"], "x a plain copy", ratio))
        figures.append(Figure(f"publish with {name}, scratch", found["scratch"], "MiB", scratch))
    return Findings(figures, measured)
