"""Refits one rank of each set-up, compares it with a cold load, and times its pause.

KUBEREFIT_BENCH_CELLS narrows a row to the cells that match a glob, such as "kimi_int4/*/B200".
"""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from functools import partial
from itertools import chain, product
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
# An engine, and the GPU whose back ends it chooses.
Place = tuple[str, str]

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
        # Drawing each weight would take longer than the refits, so they are cut from these.
        drawn = (0.02 * torch.randn(1 << 22)).bfloat16()
        self._changes = []
        for tensor in self.model.state_dict().values():
            values = tensor.view(-1)
            for part in values.split(len(drawn) // 2):
                start = int(torch.randint(len(drawn) // 2, ()))
                part.copy_(drawn[start : start + len(part)])
            bits = values.view(torch.int16)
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
    """A rendezvous, and a process for each engine and GPU, which takes one set-up after another."""

    def __init__(self, stack: ExitStack, places: Iterable[Place]) -> None:
        self.address = stack.enter_context(Rendezvous()).address
        self._client = stack.enter_context(Client(self.address))
        self._connection = stack.enter_context(RendezvousClient(Address.parse(self.address)))
        self._pool = stack.enter_context(ThreadPoolExecutor(2))
        self._ranks = {}
        for engine, gpu in places:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            variables = {"KUBEREFIT_RENDEZVOUS": self.address, "KUBEREFIT_BENCH_ENGINE": engine}
            variables["KUBEREFIT_SERVER"] = f'["{gpu}"]'  # So each is a replica of its own.
            ranks = Ranks(python(engine), f"{__package__}.ranks", 1, folder, **variables)
            self._ranks[engine, gpu] = stack.enter_context(ranks)
        self._version = 0

    def measure(
        self, training: Training, publisher: Publisher, places: list[Place], rounds: int
    ) -> dict[Place, Cell]:
        """Give the engines the same steps. Each installs while the machine is otherwise idle."""
        ranks = {place: self._ranks[place] for place in places}
        pauses, digests, refits = defaultdict(list), defaultdict(list), {}
        list(self._pool.map(lambda p: ranks[p].start(training.folder, gpu=p[1]), places))
        addresses = {place: rank.addresses() for place, rank in ranks.items()}
        for _ in range(1 + ((WARM_UPS + rounds) | 1)):
            training.step()
            self._version += 1
            publisher.publish(self._version)
            self._client.wait(self._version, PATIENCE, state="staged", min_replicas=len(ranks))
            installed: set[str] = set()
            for place, rank in ranks.items():
                pauses[place] += rank.timed_update(self._version)
                replica = eventually(partial(self._next_to_install, installed))
                installed.add(replica.name)
                refits[place] = replica.last_refit
                digests[place] += rank.digest_pass(replica.last_refit.needed_bytes)
        cells, live = {}, {}
        for place, rank in ranks.items():
            refit, live[place] = refits[place], rank.digests()
            cells[place] = Cell(
                nibbles=training.setup.quantization in (INT4, MXFP4, NVFP4),
                rank_bytes=refit.needed_bytes,
                exact=rank.addresses() == addresses[place],
                patched_share=refit.patched_bytes / (refit.patched_bytes + refit.rewritten_bytes),
                reason=refit.rewrite_reason,
                first_install=pauses[place][0],
                pause=median(pauses[place][1 + WARM_UPS :]),
                digest_pass=median(digests[place]),
                plain_copy=rank.plain_copy()[0],
                map_bytes=rank.map_bytes()[0],
                own_reload=rank.own_reload(training.folder)[0],
            )
            rank.forget()
        colds = self._pool.map(lambda place: ranks[place].cold(training.folder), places)
        for place, cold in zip(places, colds, strict=True):
            cells[place].exact &= live[place] == cold
            ranks[place].forget()
        return cells

    def _next_to_install(self, others: set[str]):
        replicas = (each for each in self._connection.fleet().replicas if each.name not in others)
        return next((r for r in replicas if r.last_refit.commit.version == self._version), None)


def _cells(
    setups: dict[str, Setup], gpus: tuple[str, ...], rounds: int, progress: Callable[[str], None]
) -> dict[str, Cell]:
    glob = os.environ.get("KUBEREFIT_BENCH_CELLS", "*")
    chosen: dict[str, list[Place]] = defaultdict(list)
    for name, engine, gpu in product(setups, NEWEST, gpus):
        if fnmatch(f"{name}/{engine}/{gpu}", glob):
            chosen[name].append((engine, gpu))
    cells = {}
    with ExitStack() as stack:
        fleet = Fleet(stack, set(chain(*chosen.values())))
        for name, places in chosen.items():
            with tempfile.TemporaryDirectory() as folder:
                training = Training(setups[name], folder)
                with training.publisher(fleet.address) as publisher:
                    measured = fleet.measure(training, publisher, places, rounds)
            for (engine, gpu), cell in measured.items():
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
