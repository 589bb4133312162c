"""Makes each of vLLM's workers a receiver, through its update sessions, warm-up and sleep.

vLLM stops reading its ranks' answers at the first error. So `update_weights` keeps an install's
error and shares it among the ranks, and only the last rank raises it, as the session finishes. A
rank connects only after the warm-up, since a capture would break the recording of CUDA graphs.
"""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.config import vllm as vllm_config
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group, get_world_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.v1.worker.worker_base import WorkerBase

from kuberefit.engines.adapters import MERGE
from kuberefit.engines.base import Engine, Order, Outcome
from kuberefit.engines.server import Server
from kuberefit.engines.twin import substituted
from kuberefit.engines.vllm import releases
from kuberefit.engines.vllm.adapters import ADAPTERS, VllmAdapters
from kuberefit.engines.vllm.loader import OnAnotherStage, VllmDraft, VllmModel
from kuberefit.engines.vllm_caches import ADAPTER_KEYS, INSTALLS, LOCAL_KEY, RECOMPUTING, SHARED_KEY
from kuberefit.engines.vllm_labels import ADAPTER_VERSIONS
from kuberefit.engines.vllm_requests import REFUSAL, REMAINING, REMOVE, VERSIONS, WITHDRAWN
from kuberefit.errors import InstallFailed, RefitError, UnsupportedReshard
from kuberefit.net import ASLEEP, STATE, UNTOUCHED, WHOLE
from kuberefit.net.protocol import DEFAULT_SET, DRAFT_SET

log = logging.getLogger(__name__)


class VllmEngine(VllmModel, Engine):
    """One worker's rank. `runner` is its model runner, with the draft, adapters and balancer."""

    def __init__(
        self, model: nn.Module, config: Any, device: torch.device, runner: Any = None
    ) -> None:
        load_config = config.load_config
        loaded = load_config.load_format != "dummy"
        super().__init__(
            model, config, config.model_config, load_config, device, initial_weights=loaded
        )
        self.balancer = lambda: getattr(runner, "eplb_state", None)
        loras = getattr(runner, "lora_manager", None)
        self._adapters = None if loras is None else VllmAdapters(loras, config)
        self._draft = None
        if config.speculative_config is not None:
            last = get_pp_group().is_last_rank
            if (draft := releases.draft_model(runner) if last else OnAnotherStage()) is not None:
                self._draft = VllmDraft(draft, model, config, device)
                self._draft.balancer = self.balancer

    @property
    def adapter_names(self) -> list[str]:
        return [] if self._adapters is None else self._adapters.names

    @property
    def has_unloaded(self) -> bool:
        return self._adapters is not None and self._adapters.has_unloaded

    def forget_adapter_slots(self) -> None:
        if self._adapters is not None:
            self._adapters.forget_slots()

    def adapters(self) -> VllmAdapters:
        if self._adapters is None:
            raise UnsupportedReshard(
                f"vLLM serves adapters only with --enable-lora. Start it so, or else: {MERGE}"
            )
        return self._adapters

    def draft(self) -> VllmDraft:
        if self._draft is None:
            raise UnsupportedReshard(
                f"vLLM has no draft model for the weight set {DRAFT_SET}. Start it with a "
                "--speculative-config that has one, or give the Publisher another name=."
            )
        if setting := releases.setting_against_draft_refits(self._config.speculative_config):
            raise UnsupportedReshard(
                f"With {setting}, vLLM's draft is not as its loader has left it, and cannot be "
                "refitted. Take that out of --speculative-config."
            )
        return self._draft

    def substitute(self, module: nn.Module) -> nn.Module:
        """Unwrap a layer that vLLM has wrapped for LoRA after loading, which changed its names."""
        inner: nn.Module = module.base_layer if isinstance(module, BaseLayerWithLoRA) else module
        return inner

    def connect(self, *, group: str, rank: int, world_size: int, control: str) -> None:
        # Loaders may read this global, and the worker saves and restores it around its own steps.
        # A capture that did the same from its thread would unset it in the middle of one.
        vllm_config._current_vllm_config = self._config
        super().connect(group=group, rank=rank, world_size=world_size, control=control)

    @contextmanager
    def loadable(self) -> Iterator[None]:
        lora = self._config.lora_config is not None
        unwrapped = substituted(self.model, self.substitute) if lora else nullcontext()
        with unwrapped, super().loadable():
            yield

    @contextmanager
    def reloading(self) -> Iterator[None]:
        with substituted(self.model, self.substitute), super().reloading():
            yield
        releases.restore_logit_order(self.model)


class Plugin(WeightTransferEngine):  # type: ignore[misc]
    """vLLM's backend. `update_weights` does all the work, so no forward pass can interrupt it."""

    def __init__(self, config: Any, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        self._worker = worker = _calling_worker()
        self._config = worker.vllm_config
        self.engine = VllmEngine(self.model, self._config, worker.device, worker.model_runner)
        self._sleeping: set[str] = set()
        # For each set that this session has named, any rank's error in its last update, or "".
        self._errors: dict[str | None, str] = {}
        # The version that was last written of each set. A failure before a write leaves it.
        self._versions: dict[str, int | None] = {}
        # The set of an update that names none.
        self._session_set = DEFAULT_SET
        releases.route_updates(worker, self)
        # A capture or a pinning would break the recording of CUDA graphs, so it waits for that.
        self._around("compile_or_warm_up_model", self._warm_up)
        # vLLM's own session for drafts would fail on the pipeline stages that hold none.
        worker.start_draft_weight_update = partial(
            self._start, DRAFT_SET, worker.start_weight_update
        )
        self._around("start_weight_update", partial(self._start, DEFAULT_SET))
        self._around("finish_weight_update", self._finish)
        self._around("sleep", self._sleep)
        self._around("wake_up", self._wake_up)
        self._around("reload_weights", self._reload_weights)
        setattr(worker, STATE, self._state)
        setattr(worker, REMOVE, self._remove)
        setattr(worker, ADAPTERS, lambda: self.engine.adapter_names)
        # For vLLM's /ready. Its own answer would count a session that has written nothing.
        worker.has_incomplete_weight_update = lambda: bool(self.engine.why_not_serving())

    def parse_init_info(self, init_dict: dict[str, Any]) -> None:
        pass

    def init_transfer_engine(self, init_info: None) -> None:
        self._connect()  # Only needed after a shutdown.

    def start_weight_update(self) -> None:
        self._errors = {}

    def update_weights(self, update_info: dict[str, Any]) -> None:
        weight_set, error, installs = None, "", self.engine.installs
        try:
            order = Order.parse({"name": self._session_set, **update_info})
            weight_set = order.weight_set
            self.receive_weights(order)
        except Exception as cause:
            log.exception("The refit failed on this rank")
            error = f"Rank {get_world_group().rank}: {type(cause).__name__}: {cause}"
        wrote = self.engine.installs > installs
        outcome = _among_ranks(self.engine.outcome(error, wrote))
        self._errors.pop(None, None)
        self._errors[weight_set] = outcome.error
        if weight_set is not None:
            self.engine.conclude(weight_set, outcome)
            if outcome.wrote:
                self._versions[weight_set] = self.engine.version(weight_set)

    def receive_weights(self, update_info: Order) -> None:
        if (balancer := self.engine.balancer()) is not None:
            balancer.drain_async()  # Experts on their way to another slot are of the old version.
        self.engine.update(update_info)

    def finish_weight_update(self) -> None:
        # vLLM stops reading the ranks' answers at the first error, and would take the unread
        # ones for answers to its next calls. So only the last rank of each engine raises.
        if not all(
            group.is_last_rank for group in (get_tp_group(), get_pcp_group(), get_pp_group())
        ):
            return
        error = next(filter(None, self._errors.values()), "")
        if half_written := self.engine.why_half_written():
            raise InstallFailed(
                half_written if error in half_written else f"{error} {half_written}"
            )
        if error:
            raise RefitError(f"{UNTOUCHED} {error}")

    def shutdown(self) -> None:
        self.engine.close()

    @staticmethod
    def trainer_send_weights(*_: Any, **__: Any) -> None:
        raise RefitError("A trainer sends its weights to this backend with kuberefit.Publisher.")

    def _remove(self, names: list[str]) -> None:
        for weight_set in Order.parse({"remove": names}).remove:
            self.engine.remove(weight_set)
            self._versions.pop(weight_set, None)

    def _state(self) -> dict[str, object]:
        return {
            ASLEEP: bool(self._sleeping),
            WHOLE: not self.engine.incomplete,
            REFUSAL: self.engine.why_not_serving(),
            WITHDRAWN: dict(self.engine.withdrawn),
            REMAINING: self.engine.adapter_names if self.engine.has_unloaded else None,
            INSTALLS: self.engine.installs,
            ADAPTER_KEYS: dict(self.engine.cache_keys.adapters),
            RECOMPUTING: self.engine.cache_keys.recomputing,
            LOCAL_KEY: self.engine.cache_keys.local,
            SHARED_KEY: self.engine.cache_keys.shared,
            VERSIONS: dict(self._versions),
            ADAPTER_VERSIONS: dict(self.engine.adapter_versions),
        }

    def _around(self, method: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(self._worker, method)
        setattr(self._worker, method, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    def _warm_up(self, original: Callable[[], Any]) -> Any:
        result = original()
        self._connect()
        return result

    def _connect(self) -> None:
        if self.engine.connected:
            return
        world = get_world_group()
        server = Server.inherited() or Server(self._config.instance_id)
        index = self._config.parallel_config.data_parallel_index
        self.engine.has_control_elsewhere = bool(server.control)
        self.engine.connect(
            group=world.broadcast_object(f"vllm-{server.name}-{index}"),
            rank=world.rank_in_group,
            world_size=world.world_size,
            control=server.control if index == 0 else "",
        )

    def _start(
        self, weight_set: str, original: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        self._session_set = weight_set
        self.start_weight_update()
        # A caller that timed out or died leaves its session open, and vLLM would refuse another.
        if not self._worker._weight_update_active:
            original(*args, **kwargs)

    def _finish(self, original: Callable[[], None]) -> None:
        self.engine.forget_adapter_slots()  # Some releases evict all adapters after an update.
        # A client may repeat a call that has failed, and some ranks have then closed their session.
        # All must still give the same answer as before.
        if self._worker._weight_update_active:
            original()
        else:
            self.finish_weight_update()

    def _reload_weights(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self.engine.note_other_load()

    def _sleep(self, original: Callable[[int], None], level: int = 1) -> None:
        self._sleeping = {"weights", "kv_cache"}
        self.engine.sleep(discards=level > 1)
        if level > 1 and self._config.lora_config:
            # Their slots are discarded too. An adapter that is evicted comes back when asked for.
            self._worker.model_runner.lora_manager.remove_all_adapters()
            self.engine.forget_adapter_slots()
        original(level)

    def _wake_up(self, original: Callable[..., None], tags: list[str] | None = None) -> None:
        original(tags)
        self._sleeping -= self._sleeping if tags is None else set(tags)
        if "weights" not in self._sleeping:
            self.engine.wake()


def _calling_worker() -> Any:
    """Find our worker on the stack, as vLLM tells a backend nothing of it, warm-up or sleep."""
    for frame in inspect.stack(context=0):
        if isinstance(caller := frame.frame.f_locals.get("self"), WorkerBase):
            return caller
    raise RefitError("The kuberefit backend can only be created by a vLLM worker.")


def _among_ranks(own: Outcome) -> Outcome:
    """Join the outcomes of the replica's ranks. With experts, it has all data-parallel engines."""
    world = get_world_group()
    outcomes = [own] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(outcomes, own, group=world.cpu_group)
    first_error = next((outcome.error for outcome in outcomes if outcome.error), "")
    return Outcome.of_all(outcomes)._replace(error=first_error)
