"""Refits inside the vLLM workers that verl starts. They join the job at verl's first sync.

vLLM imports this module in every process, in use or not, so it imports little.
"""

import os
from collections.abc import Mapping
from typing import Any

from kuberefit.net import VARIABLE

# What verl's driver calls on each worker.
METHOD = "kuberefit_verl"


def register() -> None:
    if "VERL_REPLICA_RANK" in os.environ:
        from vllm.v1.worker.worker_base import WorkerBase

        setattr(WorkerBase, METHOD, _on_sync)


def _on_sync(worker: Any, rendezvous: str | None, order: Mapping[str, Any] | None = None) -> None:
    """Connect if need be, so that versions are staged, and with an `order` install one."""
    from kuberefit.engines.base import Order

    engine, connected_to = vars(worker).get("_kuberefit", (None, None))
    if engine is None or connected_to != rendezvous:
        if engine is not None:
            engine.close()
        engine = _connect(worker, rendezvous)
        worker._kuberefit = engine, rendezvous
    if order is not None:
        engine.update(Order.parse(order))


def _connect(worker: Any, rendezvous: str | None) -> Any:
    from vllm.distributed import get_world_group

    from kuberefit.engines.vllm.plugin import VllmEngine

    config, world = worker.vllm_config, get_world_group()
    engine = VllmEngine(worker.get_model(), config, worker.device, worker.model_runner)
    replica = os.environ["VERL_REPLICA_RANK"], config.parallel_config.data_parallel_index
    if rendezvous:
        os.environ[VARIABLE] = rendezvous
    engine.connect(
        # With experts, the ranks of all data-parallel engines are one world.
        group=world.broadcast_object("verl-{}-{}".format(*replica)),
        rank=world.rank_in_group,
        world_size=world.world_size,
        control="",
    )
    return engine
