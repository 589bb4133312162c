"""Refits one rank of each set-up, compares it with a cold load, and times its pause.

KUBEREFIT_BENCH_CELLS narrows a row to the cells that match a glob, such as "kimi_int4/*/B200".
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from itertools import product
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.figures import Figure, Findings
from kuberefit import Client, Publisher, Rendezvous
from kuberefit.net.address import Address
from kuberefit.rendezvous.client import RendezvousClient
from tests.real_engines.checkpoints import Checkpoints
from tests.real_engines.job import eventually
from tests.real_engines.ranks import NEWEST, Ranks, python
from tests.real_engines.setups import GPUS, INT4, MXFP4, NVFP4, SETUPS, Setup

CHANGED_SHARE = 0.005
# The first step after an install is cut into new tiles, and the next one warms the caches.
WARM_UPS = 2
MOSTLY_PATCHED = 0.98
PATIENCE = 900

# DeepSeek-V3's layers and experts, and so its names, with each weight as small as one block.
MANY_NAMES = replace(
    SETUPS["deepseek_fp8"],
    large=SETUPS["deepseek_fp8"].small
    | {
        "hidden_size": 128,
        "num_hidden_layers": 61,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_group": 8,
    },
)


@dataclass
class Cell:
    """What one set-up gave on one engine and one kind of GPU. Times are medians, in seconds."""

    nibbles: bool
    rank_bytes: int
    # It equals a cold load, and no tensor has moved.
    exact: bool
    patched_share: float
    reason: str
    first_install: float
    pause: float
    digest_pass: float
    plain_copy: float
    own_reload: float
    map_bytes: int


class Training:
    """A bf16 model whose steps move the same elements to a neighbouring value, and back again."""

    def __init__(self, setup: Setup, folder: str) -> None:
        config = AutoConfig.for_model(setup.architecture, **setup.config("large"))
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.model, self.setup = model.to_empty(device="cpu"), setup
        torch.manual_seed(0)
        self._changes = []
        for tensor in self.model.state_dict().values():
            bits = tensor.normal_(std=0.02).view(-1).view(torch.int16)
            count = round(len(bits) * CHANGED_SHARE)
            self._changes.append((bits, torch.randint(len(bits), (count,)).unique()))
        self.checkpoints = Checkpoints(setup, self.model, f"{folder}/base")
        # Each refit begins one step away from this checkpoint, and takes an odd number of steps.
        self.folder = f"{folder}/last"
        self.checkpoints.save(self.model, self.folder)

    def step(self) -> None:
        for bits, positions in self._changes:
            bits[positions] ^= 1

    def publisher(self, address: str) -> Publisher:
        own = self.setup.own_scales
        weights = (lambda: self.checkpoints.tensors(self.model)) if own else self.model
        return Publisher(weights, rendezvous=address, quantize=self.checkpoints.quantize)


class Fleet:
    """A rendezvous, and a process of each engine, which takes one set-up after another."""

    def __init__(self, stack: ExitStack, engines: list[str]) -> None:
        self.address = stack.enter_context(Rendezvous()).address
        self._client = stack.enter_context(Client(self.address))
        self._connection = stack.enter_context(RendezvousClient(Address.parse(self.address)))
        self._ranks = {}
        for engine in engines:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            variables = {"KUBEREFIT_RENDEZVOUS": self.address, "KUBEREFIT_BENCH_ENGINE": engine}
            ranks = Ranks(python(engine), f"{__package__}.ranks", 1, folder, **variables)
            self._ranks[engine] = stack.enter_context(ranks)
        self._version = 0

    def measure(
        self, training: Training, publisher: Publisher, engines: list[str], gpu: str, rounds: int
    ) -> dict[str, Cell]:
        """Give the engines the same steps. Each installs while the machine is otherwise idle."""
        ranks = {engine: self._ranks[engine] for engine in engines}
        addresses, pauses, digests = {}, {e: [] for e in ranks}, {e: [] for e in ranks}
        for engine, rank in ranks.items():
            rank.start(training.folder, gpu=gpu)
            addresses[engine] = rank.addresses()
        steps = (WARM_UPS + rounds) | 1
        refits = {}
        for _ in range(1 + steps):
            training.step()
            self._version += 1
            publisher.publish(self._version)
            self._client.wait(self._version, PATIENCE, state="staged", min_replicas=len(ranks))
            for engine, rank in ranks.items():
                pauses[engine] += rank.timed_update(self._version)
                refits[engine] = eventually(lambda e=engine: self._last_refit(e))
                digests[engine] += rank.digest_pass(refits[engine].needed_bytes)
        cells = {}
        for engine, rank in ranks.items():
            refit, live = refits[engine], rank.digests()
            cells[engine] = Cell(
                nibbles=training.setup.quantization in (INT4, MXFP4, NVFP4),
                rank_bytes=refit.needed_bytes,
                exact=rank.addresses() == addresses[engine],
                patched_share=refit.patched_bytes / (refit.patched_bytes + refit.rewritten_bytes),
                reason=refit.rewrite_reason,
                first_install=pauses[engine][0],
                pause=median(pauses[engine][1 + WARM_UPS :]),
                digest_pass=median(digests[engine]),
                plain_copy=rank.plain_copy()[0],
                map_bytes=rank.map_bytes()[0],
                own_reload=rank.own_reload(training.folder)[0],
            )
            rank.forget()
            cells[engine].exact &= live == rank.cold(training.folder)
        return cells

    def _last_refit(self, engine: str):
        refits = (r.last_refit for r in self._connection.fleet().replicas if _is_of(r, engine))
        return next((each for each in refits if each.commit.version == self._version), None)


def _is_of(replica, engine: str) -> bool:
    return replica.name.startswith("vllm") == (engine == "vllm")


@contextmanager
def _fleet(engines: list[str]) -> Iterator[Fleet]:
    with ExitStack() as stack:
        yield Fleet(stack, engines)


def _cells(
    setups: dict[str, Setup], gpus: tuple[str, ...], rounds: int, progress: Callable[[str], None]
) -> dict[str, Cell]:
    glob = os.environ.get("KUBEREFIT_BENCH_CELLS", "*")
    chosen = [cell for cell in product(setups, NEWEST, gpus) if fnmatch("/".join(cell), glob)]
    cells = {}
    with _fleet(list(dict.fromkeys(engine for _, engine, _ in chosen))) as fleet:
        for name in dict.fromkeys(name for name, _, _ in chosen):
            with tempfile.TemporaryDirectory() as folder:
                training = Training(setups[name], folder)
                with training.publisher(fleet.address) as publisher:
                    for gpu in gpus:
                        if engines := [e for e in NEWEST if (name, e, gpu) in chosen]:
                            measured = fleet.measure(training, publisher, engines, gpu, rounds)
                            for engine, cell in measured.items():
                                cells[f"{name}/{engine}/{gpu}"] = cell
                                progress(f"{name}/{engine}/{gpu}: {cell}")
    return cells


def ten(rounds: int, progress: Callable[[str], None]) -> Findings:
    cells = _cells(SETUPS, GPUS, rounds, progress)
    patched = {name: c for name, c in cells.items() if c.patched_share >= MOSTLY_PATCHED}
    exact = sum(cell.exact for cell in cells.values())
    figures = [
        Figure("cells that equal a cold load, with no address moved", exact, "", at_least=40),
        Figure("cells with at least 98% of the bytes by patch", len(patched), "", at_least=32),
    ]
    for name, cell in cells.items():
        limit = (4 if cell.nibbles else 2) if name in patched else None
        figures += [
            Figure(f"{name}, the pause", cell.pause / cell.digest_pass, "digest passes", limit),
            Figure(f"{name}, the engine's own reload", cell.own_reload / cell.pause, "x the pause"),
        ]
    maps = max(cell.map_bytes / cell.rank_bytes for cell in cells.values())
    figures.append(Figure("the maps' memory, at most", 100 * maps, "% of the rank", 1))
    return Findings(figures, {name: asdict(cell) for name, cell in cells.items()})


def many_names(rounds: int, progress: Callable[[str], None]) -> Findings:
    cells = _cells({"many_names": MANY_NAMES}, GPUS[1:], rounds, progress)
    assert all(cell.exact for cell in cells.values())
    figures = [
        Figure(f"{name}, a warm install", cell.pause / cell.plain_copy, "x a plain copy", 3)
        for name, cell in cells.items()
    ]
    return Findings(figures, {name: asdict(cell) for name, cell in cells.items()})
