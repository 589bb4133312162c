"""The trainer's half of vLLM's weight-transfer backend "kuberefit". Importing it registers it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
import vllm

from kuberefit.agent.drivers import GATEWAY_ERRORS, Deadline, order
from kuberefit.engines.plugins import register_vllm
from kuberefit.errors import InstallFailed, RefitError, Unreachable
from kuberefit.frameworks.dev_routes import DevRoutes
from kuberefit.frameworks.sync import Sync, together, until_reached
from kuberefit.net.protocol import is_the_model
from kuberefit.trainer.sources.shard import Shard, part_of
from kuberefit.trainer.sources.source import Weights
from kuberefit.v1.fleet_pb2 import Commit

try:
    from vllm.distributed.weight_transfer.base import (
        ModuleSource,
        TrainerInitInfo,
        TrainerWeightTransferEngine,
    )

except ImportError as error:
    raise RefitError(
        f"vLLM {vllm.__version__} has no trainer's half of weight transfer. Use 0.30 to 0.35, or a "
        "Publisher and vLLM's own update calls."
    ) from error

__all__ = ["InitInfo", "TrainerEngine"]


@dataclass
class InitInfo(TrainerInitInfo):  # type: ignore[misc]
    """Chooses the backend "kuberefit" for a trainer.

    Attributes:
        rank: This process's rank in the default process group.
        options: Arguments of `Publisher`, except `rank`, `world_size`, `run` and `snapshot=False`.
            `timeout` bounds what the engines take over a sync, in seconds.
    """

    backend: ClassVar[str] = "kuberefit"

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)


class TrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """Publishes this rank's shards. As with any backend, pauses and caches are up to the caller."""

    init_info_cls = InitInfo

    def __init__(self, init_info: InitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=init_info.is_sender)
        together(lambda: _check(init_info.rank, source))
        self._server = client
        # vLLM's own HTTP client cannot show the job's credential.
        if type(client).__name__ == "HTTPVLLMWeightSyncClient":
            self._server = copy(client)
            routes = DevRoutes(client.base_url, init_info.options.get("rendezvous"))
            self._server._post = lambda route, json=None: routes.post(
                f"/{route}", Deadline(client.timeout), **json or {}
            )
        self._sync = Sync(init_info.options, self._install)
        try:
            weights, defaults = self._weights(init_info.rank)
            self._sync.start(weights, getattr(client, "base_url", ""), **defaults)
            together(self._init_engines)
        except BaseException:
            self._sync.close()
            raise

    @classmethod
    def trainer_init(cls, init_info: InitInfo, *, client: Any, source: Any = None) -> Self:
        return cls(init_info, client, source)

    def send_weights(self) -> None:
        """Send the weights as they are now, and wait for the engines. All ranks raise alike."""
        self._sync.send()

    def shutdown(self) -> None:
        self._sync.close()

    def _weights(self, rank: int) -> tuple[Weights, dict[str, Any]]:
        """Return what to publish, and with which of Publisher's arguments."""
        return _weights_of(self.source, rank), {}

    def _init_engines(self) -> None:
        """Tell the engines to connect, unless they install by themselves and need no route."""
        if self.is_sender and not self._sync.automatic:
            connect = partial(_call, self._server.init_weight_transfer_engine, {})
            until_reached(connect, Deadline(self._sync.timeout))

    def _install(self, commit: Commit, timeout: float) -> None:
        _call(self._server.start_weight_update)
        _call(self._server.update_weights, order(commit, timeout) | {"run": commit.run})
        label = (str(commit.version),) if is_the_model(commit) else ()
        _call(self._server.finish_weight_update, *label)


def _check(rank: int, source: Any) -> None:
    if source is None:
        raise TypeError("The kuberefit backend needs a source=, such as ModuleSource(model).")
    if rank != (own := dist.get_rank() if dist.is_initialized() else 0):
        raise ValueError(
            f"InitInfo has rank={rank}, but this is rank {own} of torch.distributed. The kuberefit "
            "backend needs the trainer's ranks to be those of the default process group."
        )


def _call(method: Callable[..., object], *arguments: object) -> None:
    try:
        method(*arguments)
    except RefitError:
        raise
    except Exception as error:
        # vLLM's HTTP client leaves the server's own words out of its error.
        response = getattr(error, "response", None)
        said = f"vLLM's {method.__name__} failed: {error} {getattr(response, 'text', '')}".strip()
        # The errors of `requests` are OSErrors.
        unanswered = isinstance(error, OSError) and response is None
        away = unanswered or getattr(response, "status_code", None) in GATEWAY_ERRORS
        raise (Unreachable if away else InstallFailed)(said) from error


def _weights_of(source: Any, rank: int) -> Weights:
    """Read one of vLLM's WeightSources, keeping only this rank's share. All ranks call it."""
    # A subclass may rename or cast what the module holds.
    if type(source) is ModuleSource:
        module: torch.nn.Module = source._module
        return module
    if hasattr(source, "implements_iter_local") and source.implements_iter_local():
        return partial(_local, source, rank)
    if hasattr(source, "iter_full"):
        owners = {meta.name: meta.owners for meta in _metadata(source)}
        everyone = range(len(together(lambda: None)))
        return lambda: _split(source.iter_full(), rank, lambda name: owners[name] or everyone)
    held = together(lambda: _held_names(source))

    def holders(name: str) -> list[int]:
        return [other for other, names in enumerate(held) if names is None or name in names]

    return lambda: _split(source, rank, holders)


def _metadata(source: Any) -> Sequence[Any]:
    """Return the source's metadata, which is a method before vLLM 0.35."""
    metadata: Sequence[Any] = source.metadata() if callable(source.metadata) else source.metadata
    return metadata


def _held_names(source: Any) -> set[str] | None:
    names = source.held_names() if hasattr(source, "held_names") else None
    return None if names is None else set(names)


def _local(source: Any, rank: int) -> Iterator[tuple[str, Any]]:
    declared = {meta.name: meta for meta in _metadata(source)}
    for name, tensor in source.iter_local():
        meta = declared[name]
        offset, size = [0] * len(meta.shape), list(meta.shape)
        if meta.placements:
            place = torch.unravel_index(torch.tensor(meta.owners.index(rank)), meta.mesh_shape)
            for placement, index, count in zip(
                meta.placements, place, meta.mesh_shape, strict=True
            ):
                if (dim := getattr(placement, "dim", None)) is not None:
                    start, size[dim] = _chunk(size[dim], int(index), count)
                    offset[dim] += start
        yield name, Shard(tensor, offset, meta.shape)


def _split(
    pairs: Iterable[tuple[str, Any]], rank: int, holders: Callable[[str], Sequence[int]]
) -> Iterator[tuple[str, Any]]:
    """Yield this rank's part of each gathered tensor, which its holders share equally."""
    for name, tensor in pairs:
        if tensor is not None:
            ranks = holders(name)
            yield name, part_of(tensor, ranks.index(rank), len(ranks))


def _chunk(length: int, index: int, count: int) -> tuple[int, int]:
    """Return the start and length of one piece, as `torch.chunk` cuts. It may be empty."""
    step = -(-length // count)
    start = min(index * step, length)
    return start, min(step, length - start)


# vLLM loads its plugins only in an engine's processes.
register_vllm()
