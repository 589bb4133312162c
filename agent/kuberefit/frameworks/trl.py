"""TRL's trainers that generate on a vLLM server, patched since TRL has no registry."""

import inspect
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import requests
import torch
import transformers
import trl

from kuberefit import arguments
from kuberefit.agent.drivers import Control, Deadline
from kuberefit.client import Client
from kuberefit.engines.releases import check_release
from kuberefit.errors import InstallFailed, RefitError, Unauthorized
from kuberefit.frameworks import trl_async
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


def enable(*, max_lag: int | None = None, **options: Any) -> None:
    """Have trainers built from now on refit their vLLM server. Call it on every rank.

    Args:
        max_lag: How many versions the engines may be behind when a sync returns. The default is
            1 for `AsyncGRPOTrainer`, unless its `max_staleness` is 0, and 0 for the others.
        options: Arguments of `Publisher`, except `rank`, `world_size`, `run` and `snapshot=False`.
            `timeout` bounds what the engines take over a sync, in seconds.
    """
    check_options(options)
    if max_lag is not None:
        arguments.integer("max_lag", max_lag)
    new_client = partial(_Client, options.get("timeout") or DEFAULT_TIMEOUT)

    def link(owner: Any, trainer: Any, client: Callable[[], Any], lag: int) -> _ServerSync:
        name = options.get("name", DEFAULT_NAME)
        if earlier := _newest.pop(name, None):
            earlier.close()
        _newest[name] = _ServerSync(owner, trainer, client, options, lag)
        return _newest[name]

    def link_async(trainer: Any, lag: int) -> _ServerSync:
        url, timeout = trainer.args.vllm_server_base_url, trainer.args.vllm_server_timeout
        return link(trainer, trainer, lambda: new_client(url, connection_timeout=timeout), lag)

    def init_vllm(generation: Any) -> None:
        if generation.mode != "server":
            raise RefitError(
                f"kuberefit refits a vLLM server, and vllm_mode is {generation.mode!r}. Set "
                'vllm_mode="server", or leave out enable() to keep vLLM in the trainer\'s process.'
            )
        _init_vllm(generation)
        generation._kuberefit = link(
            generation, _trainer_being_built(), lambda: generation.vllm_client, max_lag or 0
        )

    def sync_weights(generation: Any) -> None:
        if own := getattr(generation, "_kuberefit", None):
            own.send()
        else:
            _sync_weights(generation)

    vllm_generation.VLLMClient = new_client
    # From 1.21, TRL would else send an adapter through the disk.
    vllm_generation.select_adapter_sync = lambda *_, **__: False
    vllm_generation.VLLMGeneration._init_vllm = init_vllm
    vllm_generation.VLLMGeneration.sync_weights = sync_weights
    trl_async.patch(link_async, max_lag)


def _trainer_being_built() -> Any:
    """Find it among the callers, since TRL tells a `VLLMGeneration` nothing of its trainer."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), transformers.Trainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


class _Client(vllm_generation.VLLMClient):  # type: ignore[misc]
    """Calls vLLM with no NCCL and no dev mode, and waits `restart_seconds` for a restart."""

    def __init__(self, restart_seconds: float, *args: Any, **kwargs: Any) -> None:
        self._restart_seconds = restart_seconds
        super().__init__(*args, **kwargs)

    def init_communicator(self, device: object = 0) -> None:
        pass

    def _check_weight_transfer(self, device: object) -> object:
        return device

    def get_server_info(self) -> dict[str, Any]:
        """Return those of the server's settings that TRL and `_ServerSync` read."""
        deadline = Deadline(self._restart_seconds)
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
            log.warning(
                "vLLM at %s is away. Waiting %g s for it.", self.base_url, self._restart_seconds
            )
        self.check_server(self._restart_seconds)
        return super()._post(url, **kwargs)


class _ServerSync(transformers.TrainerCallback):  # type: ignore[misc]
    """Syncs one trainer with its server. Only rank 0 talks to the server.

    `owner` has the model and the accelerator. Until a `trainer` begins, the syncs are counted.
    """

    def __init__(
        self,
        owner: Any,
        trainer: Any,
        client: Callable[[], Any],
        options: Mapping[str, Any],
        max_lag: int,
    ) -> None:
        self._model, self._accelerator, self._trainer = owner.model, owner.accelerator, trainer
        self._options, self._server, self._lags = options, "", bool(max_lag)
        alone = options.get("adapter") is not None
        # The model that requests must ask for, if it is not the server's own.
        self.served_name: str | None = options.get("name", DEFAULT_NAME) if alone else None
        self._engine_dtype = together(lambda: self._ask_server(client))[0]
        self._sync, self._started = Sync(options, self._install, max_lag), False
        if trainer and max_lag:
            trainer.add_callback(self)

    def send(self, served: Callable[[], None] = lambda: None) -> None:
        trainer = self._trainer
        # The model is wrapped and sharded, and has its optimizer, only once training begins.
        if not self._started:
            defaults: dict[str, Any] = {"dtype": self._wire_dtype()}
            if self._lags and trainer and trainer.optimizer and not trainer.is_deepspeed_enabled:
                defaults["optimizer"] = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
            self._sync.start(self._prepared_model(), self._server, **defaults)
            self._started = True
        has_begun = trainer and (trainer.is_in_train or trainer.state.global_step)
        metrics = self._sync.send(trainer.state.global_step if has_begun else None, served)
        if logged := getattr(trainer, "_metrics", None):
            for name, value in metrics.items():
                logged["train"][name].append(value)

    def on_train_end(self, *_: object, **__: object) -> None:
        self._sync.settle()

    def close(self) -> None:
        self._sync.close()

    def _ask_server(self, connect: Callable[[], Any]) -> torch.dtype | None:
        """Check the server's settings, and return the engine's dtype."""
        if not self._accelerator.is_main_process:
            return None
        client = connect()
        self._server = client.base_url
        # Not through TRL's client, which would post a failed install again.
        self._routes = DevRoutes(client.base_url, self._options.get("rendezvous"))
        if self.served_name:
            client.model = self.served_name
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
        self._routes.install([commit], Policy(), timeout).check()
