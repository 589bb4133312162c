"""vLLM's weight-transfer backend "kuberefit", which runs in each worker."""

import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group, get_world_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.v1.worker.worker_base import WorkerBase

from kuberefit.engines.address import configured_url, server_name, vllm_url
from kuberefit.engines.base import Order
from kuberefit.engines.vllm_model import VllmEngine, route_to_initial_slots
from kuberefit.errors import InstallFailed, RefitError
from kuberefit.wire.engine_words import ASLEEP, UNTOUCHED

log = logging.getLogger(__name__)


class RankResult(NamedTuple):
    error: str = ""
    # The model is not as it was after the last update that succeeded.
    touched: bool = False


class Plugin(WeightTransferEngine):  # type: ignore[misc]
    """All the work is in `update_weights`, so that no forward pass can run in the middle of it."""

    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        self.engine = VllmEngine(model, vllm_config, device)
        self._worker = _calling_worker()
        self._sleeping: set[str] = set()
        self._whole_at = 0
        self._outcome = RankResult()
        # A capture or a pinning would break the recording of CUDA graphs, so it waits for that.
        self._around("compile_or_warm_up_model", self._warm_up)
        self._around("start_weight_update", self._start)
        self._around("sleep", self._sleep)
        self._around("wake_up", self._wake_up)
        setattr(self._worker, ASLEEP, lambda: {ASLEEP: bool(self._sleeping)})

    def parse_init_info(self, init_dict: dict[str, Any]) -> None:
        pass

    def init_transfer_engine(self, init_info: None) -> None:
        self._connect()  # Only needed after a shutdown.

    def start_weight_update(self) -> None:
        self._outcome = RankResult()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        error = ""
        try:
            self.receive_weights(Order.parse(update_info))
        except Exception as cause:
            log.exception("The refit failed on this rank")
            error = f"Rank {get_world_group().rank}: {type(cause).__name__}: {cause}"
        self._outcome = RankResult(error, self.engine.installs != self._whole_at)

    def receive_weights(self, update_info: Order) -> None:
        balancer = getattr(self._worker.model_runner, "eplb_state", None)
        if balancer is not None:
            balancer.drain_async()  # Experts on their way to another slot are of the old version.
        installs = self.engine.installs
        self.engine.update(update_info)
        if balancer is not None and self.engine.installs != installs:
            route_to_initial_slots(balancer, self.model_config)

    def finish_weight_update(self) -> None:
        groups = [get_tp_group(), get_pcp_group(), get_pp_group()]
        outcomes = [self._outcome]
        for group in groups:
            outcomes = _gather(outcomes, group)
        errors = [outcome.error for outcome in outcomes if outcome.error]
        if not errors:
            self._whole_at = self.engine.installs
        # vLLM stops reading the ranks' answers at the first error, and would take the unread
        # ones for answers to its next calls. So only the last rank raises.
        elif all(group.is_last_rank for group in groups):
            if any(outcome.touched for outcome in outcomes):
                raise InstallFailed(f"{errors[0]} The engine must not serve until it is refitted.")
            raise RefitError(f"{UNTOUCHED} {errors[0]}")

    def shutdown(self) -> None:
        self.engine.close()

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
        url = configured_url() or vllm_url(sys.argv)
        name = server_name(url) if url else self.vllm_config.instance_id
        index = self.parallel_config.data_parallel_index
        self.engine.connect(
            group=world.broadcast_object(f"vllm-{name}-{index}"),
            rank=world.rank_in_group,
            world_size=world.world_size,
            control=url if index == 0 else "",
        )

    def _start(self, original: Callable[[], None]) -> None:
        # A caller that timed out or died leaves its session open, and vLLM would refuse another.
        if not self._worker._weight_update_active:
            original()

    def _sleep(self, original: Callable[[int], None], level: int = 1) -> None:
        self._sleeping = {"weights", "kv_cache"}
        self.engine.sleep()
        original(level)

    def _wake_up(self, original: Callable[..., None], tags: list[str] | None = None) -> None:
        original(tags)
        self._sleeping -= self._sleeping if tags is None else set(tags)
        if "weights" not in self._sleeping:
            self.engine.wake()


def _calling_worker() -> Any:
    """vLLM tells a backend neither of its worker, nor of warm-up and sleep."""
    for frame in inspect.stack(context=0):
        if isinstance(caller := frame.frame.f_locals.get("self"), WorkerBase):
            return caller
    raise RefitError("The kuberefit backend can only be created by a vLLM worker.")


def _gather(outcomes: list[RankResult], group: Any) -> list[RankResult]:
    parts = [outcomes] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(parts, outcomes, group=group.cpu_group)
    return [outcome for part in parts for outcome in part]
