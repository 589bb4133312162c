"""TRL's trainers that generate through `VLLMGeneration`, patched since TRL has no registry."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import requests
import torch
import trl

from kuberefit.agent.drivers import Control, Deadline
from kuberefit.client import Client
from kuberefit.engines.releases import check_release
from kuberefit.errors import InstallFailed, RefitError, Unauthorized
from kuberefit.frameworks.dev_routes import DevRoutes
from kuberefit.frameworks.sync import Sync, about, check_options, together
from kuberefit.net import NAME
from kuberefit.net.protocol import DEFAULT_NAME, DEFAULT_TIMEOUT
from kuberefit.trainer.sources.wrappers import innermost
from kuberefit.v1.fleet_pb2 import Commit, Policy

check_release("TRL", trl.__version__, "1.20", "1.21")

from trl.generation import vllm_generation  # noqa: E402

__all__ = ["enable"]

log = logging.getLogger(__name__)

_init_vllm = vllm_generation.VLLMGeneration._init_vllm
_sync_weights = vllm_generation.VLLMGeneration.sync_weights
# The last trainer of each weight set. A job follows one run, so an earlier one's snapshots can go.
_newest: dict[str, "_ServerSync"] = {}


def enable(**options: Any) -> None:
    """Have trainers built from now on refit their vLLM server. Call it on every rank.

    Args:
        options: Arguments of `Publisher`, except `rank`, `world_size`, `run` and `snapshot=False`.
            `timeout` bounds what the engines take over a sync, in seconds.
    """
    check_options(options)

    def init_vllm(generation: Any) -> None:
        if generation.mode != "server":
            raise RefitError(
                f"kuberefit refits a vLLM server, and vllm_mode is {generation.mode!r}. Set "
                'vllm_mode="server", or leave out enable() to keep vLLM in the trainer\'s process.'
            )
        _init_vllm(generation)
        name = options.get("name", DEFAULT_NAME)
        if earlier := _newest.pop(name, None):
            earlier.close()
        _newest[name] = generation._kuberefit = _ServerSync(generation, options)

    def sync_weights(generation: Any) -> None:
        link = getattr(generation, "_kuberefit", None)
        link.send() if link else _sync_weights(generation)

    vllm_generation.VLLMClient = partial(_Client, options.get("timeout") or DEFAULT_TIMEOUT)
    # From 1.21, TRL would else send an adapter through the disk.
    vllm_generation.select_adapter_sync = lambda *_, **__: False
    vllm_generation.VLLMGeneration._init_vllm = init_vllm
    vllm_generation.VLLMGeneration.sync_weights = sync_weights


class _Client(vllm_generation.VLLMClient):  # type: ignore[misc]
    """TRL's client, with no NCCL and no dev mode. It waits `patience` seconds for a restart."""

    def __init__(self, patience: float, *args: Any, **kwargs: Any) -> None:
        self._patience = patience
        super().__init__(*args, **kwargs)

    def init_communicator(self, device: object = 0) -> None:
        pass

    def _check_weight_transfer(self, device: object) -> object:
        return device

    def get_server_info(self) -> dict[str, Any]:
        """Return those of the server's settings that TRL and `_ServerSync` read."""
        deadline = Deadline(self._patience)
        if settings := about(self.base_url, deadline):
            return settings
        # A server that another program has built has only the dev route.
        with suppress(InstallFailed, Unauthorized):
            server = Control("vLLM", self.base_url, {})
            settings = server.get("/server_info?config_format=json", deadline)["vllm_config"]
        if (settings.get("weight_transfer_config") or {}).get("backend") != NAME:
            raise RefitError(
                f"vLLM at {self.base_url} does not take refits. Install kuberefit beside it, and "
                "start `vllm serve` with KUBEREFIT_RENDEZVOUS set or in a RefitJob's pod, and with "
                "no other --weight-transfer-config."
            )
        return settings

    def _post(self, url: str, **kwargs: Any) -> Any:
        try:
            return super()._post(url, **kwargs)
        except requests.ConnectionError:
            log.warning("vLLM at %s is away. Waiting %g s for it.", self.base_url, self._patience)
        self.check_server(self._patience)
        return super()._post(url, **kwargs)


class _ServerSync:
    """Syncs one trainer with its server. Only rank 0 talks to the server."""

    def __init__(self, generation: Any, options: Mapping[str, Any]) -> None:
        self._model, self._accelerator = generation.model, generation.accelerator
        self._options, self._server = options, ""
        self._engine_dtype = together(lambda: self._ask_server(generation))[0]
        self._sync, self._started = Sync(options, self._install), False

    def send(self) -> None:
        # The model is wrapped and sharded only once training begins.
        if not self._started:
            self._sync.start(self._prepared_model(), self._server, dtype=self._wire_dtype())
            self._started = True
        self._sync.send()

    def close(self) -> None:
        self._sync.close()

    def _ask_server(self, generation: Any) -> torch.dtype | None:
        """Check the server's settings, and return the engine's dtype."""
        if not self._accelerator.is_main_process:
            return None
        client = generation.vllm_client
        self._server = client.base_url
        # Not through TRL's client, which would post a failed install again.
        self._routes = DevRoutes(client.base_url, self._options.get("rendezvous"))
        if self._options.get("adapter") is not None:
            client.model = self._options.get("name", DEFAULT_NAME)
        config = client.get_server_info()
        self._check_base(client.base_url, config)
        dtype = getattr(torch, config["model_config"]["dtype"].removeprefix("torch."), None)
        return dtype if isinstance(dtype, torch.dtype) else None

    def _check_base(self, url: str, config: Mapping[str, Any]) -> None:
        if self._options.get("adapter") is None or config["load_config"]["load_format"] != "dummy":
            return
        with Client(self._options.get("rendezvous")) as job:
            if job.status().version is None:
                raise RefitError(
                    f"vLLM at {url} has dummy weights, and an adapter that is sent alone needs "
                    "its base. Start it without --load-format dummy."
                )

    def _prepared_model(self) -> torch.nn.Module:
        """Find the model with its FSDP1 wrapper, which has the shards and which TRL leaves out."""
        bare = innermost(self._model)
        prepared = getattr(self._accelerator, "_models", ())
        model: torch.nn.Module = next((m for m in prepared if innermost(m) is bare), self._model)
        return model

    def _wire_dtype(self) -> torch.dtype | None:
        """Return the engine's dtype if it is narrower. Else the few wider tensors stay uncast."""
        engine = self._engine_dtype
        trained = (p.dtype for p in self._model.parameters() if p.requires_grad)
        own = self._model.dtype if self._options.get("adapter") is None else next(trained, None)
        return engine if engine and own and engine.itemsize < own.itemsize else None

    def _install(self, commit: Commit, timeout: float) -> None:
        self._routes.install(commit, Policy(), timeout)
