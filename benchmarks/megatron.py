"""Megatron models through Megatron-Bridge: a publish beside its export, and all of its families."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median
from unittest import mock

from benchmarks.figures import Figure, Findings
from kuberefit import Rendezvous
from tests.frameworks.ranks import TrainerRanks
from tests.real_engines import ranks as processes

# Qwen3-30B-A3B's proportions, in about 600 MB.
MODEL = {
    "hidden_size": 1024,
    "head_dim": 64,
    "num_attention_heads": 32,
    "moe_intermediate_size": 384,
    "num_local_experts": 48,
    "vocab_size": 32_000,
}
WARM_UPS = 12
# A family is tried with less parallelism until Megatron builds it.
LAYOUTS = [{"tp": 2, "pp": 2, "ep": 2}, {"tp": 2, "pp": 1, "ep": 2}, {"tp": 1, "pp": 1, "ep": 2}]
# After so long, some ranks are waiting in a collective for others that have failed.
STUCK_SECONDS = 90


@contextmanager
def _ranks() -> Iterator[TrainerRanks]:
    python = processes.ROOT / ".tools/megatron/bin/python"
    with (
        tempfile.TemporaryDirectory() as folder,
        TrainerRanks(python, "megatron_trainer", folder, 4) as ranks,
    ):
        yield ranks


def beside_export(rounds: int, progress: Callable[[str], None]) -> Findings:
    with _ranks() as ranks, Rendezvous() as job:
        ranks.build("Qwen3MoeForCausalLM", **LAYOUTS[0], **MODEL)
        ranks.step()
        ranks.publish(job.address)
        sizes = ranks.sizes()[0]
        progress("Taking turns")
        races = [ranks.race(0.005) for _ in range(WARM_UPS + rounds)][WARM_UPS:]
    seconds, peaks = (
        {way: median(max(rank[way][n] for rank in each) for each in races) for way in races[0][0]}
        for n in (0, 1)
    )
    time_share = seconds["publish"] / seconds["export"]
    figures = [
        Figure("Megatron, a warm publish", time_share, "x Bridge's export", 0.25),
        Figure("Megatron, what a publish adds to a rank's memory", peaks["publish"] / 2**20, "MiB"),
        Figure("Megatron, what the export adds", peaks["export"] / 2**20, "MiB"),
    ]
    return Findings(figures, {"seconds": seconds, "bytes": sum(sizes), "largest": max(sizes)})


def families(_: int, progress: Callable[[str], None]) -> Findings:
    outcomes = {}
    with mock.patch.object(processes, "PATIENCE", STUCK_SECONDS), ExitStack() as stack:
        ranks = stack.enter_context(_ranks())
        for name, known in ranks.families()[0].items():
            outcomes[name] = "not built", "transformers has no such architecture"
            for layout in LAYOUTS if known else ():
                began = time.monotonic()
                outcomes[name] = _try(ranks, name, layout)
                if time.monotonic() - began > STUCK_SECONDS:
                    stack.close()
                    ranks = stack.enter_context(_ranks())
                if outcomes[name][0] != "not built":
                    break
            progress(f"{name}: {', '.join(outcomes[name])}")
    counts = Counter(outcome for outcome, _ in outcomes.values())
    figures = [
        Figure(f"Bridge's architectures, {kind}", counts[kind], f"of {len(outcomes)}", most)
        for kind, most in [("exact", None), ("gathers", None), ("not built", None), ("wrong", 0)]
    ]
    return Findings(figures, outcomes)


def _try(ranks: TrainerRanks, name: str, layout: dict[str, int]) -> tuple[str, str]:
    """A family counts as built once Bridge's own export of it has run."""
    try:
        ranks.build(name, **layout)
        ranks.step()
        ranks.sizes()
    except RuntimeError as error:
        return "not built", str(error).strip().splitlines()[-1][:200]
    with Rendezvous() as job:
        try:
            gathered = []
            for _ in range(2):
                ranks.step()
                gathered += [line for _, said in ranks.publish(job.address) for line in said]
                if differing := ranks.differences(job.address)[0][0]:
                    return "wrong", differing[0]
        except RuntimeError as error:
            return "wrong", str(error).strip().splitlines()[-1][:300]
        finally:
            ranks.close()
    return ("gathers", gathered[0]) if gathered else ("exact", str(layout))
