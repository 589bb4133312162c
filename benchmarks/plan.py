"""What one engine rank, alone in its pod, spends on capture and planning for very large models.

The models are transformers' own, on the meta device, under FSDP2's row shards. Each measurement
runs in a new process, so nothing is cached and the peak memory is the whole process's, torch
included. The trainer's tiles are cut beforehand, as they are once it knows the rank's boxes.
"""

import itertools
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import Figure, Findings
from kuberefit.cli.plan import Degrees, estimate
from kuberefit.tiles.layout import assemble

LLAMA_70B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
}
NARROW = {"vocab_size": 12800, "hidden_size": 1024, "intermediate_size": 2816}
# Each has the model's settings, and the trainer's ranks.
CASES = {
    "Llama-70B, 64 shards into TP 8": (LLAMA_70B, 64),
    "The same with ten times the layers": (LLAMA_70B | {"num_hidden_layers": 800}, 64),
    "The same with an eighth of the rows": (LLAMA_70B | NARROW, 64),
    "DeepSeek-V3, 256 shards into TP 8 with EP 8": (DEEPSEEK_V3, 256),
}
REPEATS = 3


class Cost(NamedTuple):
    capture: float
    proof: float
    plan: float
    wall: float
    peak_gib: float
    tensors: int
    reads: int
    wire_ratio: float


def measure(engine, catalog, layouts):
    start, marks = time.perf_counter(), [time.process_time()]
    needs = estimate.needs_of(engine, catalog)
    marks.append(time.process_time())
    assembly = assemble(layouts)
    marks.append(time.process_time())
    plan = estimate.plan_for(assembly, needs)
    marks.append(time.process_time())
    wall = time.perf_counter() - start
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    ratio = int(plan.sizes.sum()) / estimate.distinct_bytes(catalog, needs)
    spent = (after - before for before, after in itertools.pairwise(marks))
    return Cost(*spent, wall, peak_kib / 2**20, len(catalog.tensors), len(plan), ratio)


def _cost(settings: dict[str, object], trainers: int) -> Cost:
    from kuberefit.cli.plan import ranks  # It imports transformers, which no measurement needs.

    laid_out = ranks.lay_out(ranks.build(settings), Degrees(fsdp=trainers), Degrees(tp=8, ep=8))
    catalog = laid_out.catalog
    layouts = estimate.cut_all(laid_out, [estimate.needs_of(e, catalog) for e in laid_out.engines])
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        given = laid_out.engines[3], catalog, layouts
        costs = [pool.submit(measure, *given).result() for _ in range(REPEATS)]
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def large_models(_: int, progress: Callable[[str], None]) -> Findings:
    figures, measured = [], {}
    for name, case in CASES.items():
        progress(name)
        cost = _cost(*case)
        measured[name] = cost._asdict()
        figures += [
            Figure(f"{name}, capture, proof and plan", sum(cost[:3]), "s of CPU"),
            Figure(f"{name}, the peak of memory", cost.peak_gib, "GiB"),
            Figure(f"{name}, the plan reads", cost.wire_ratio, "x the bytes needed"),
        ]
    return Findings(figures, measured)
