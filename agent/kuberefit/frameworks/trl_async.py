"""TRL's `AsyncGRPOTrainer`, whose engines stage a version while they generate.

TRL counts its syncs, stamps each sample with the count that its rollout worker was last told, and
drops samples that are too stale. So the worker is told a count only once every engine serves it.
"""

import threading
import time
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any

import trl
from packaging.version import Version

# What the first call of `patch` has replaced, by name.
_own: dict[str, Any] = {}
_stamping = threading.Lock()


def patch(link: Callable[[Any, int], Any], max_lag: int | None) -> None:
    """Have trainers that are built from now on sync through `link(trainer, lag)`."""
    if Version(trl.__version__).release < (1, 21):
        return
    try:
        module: Any = import_module("trl.trainer.async_grpo_trainer")
    except ImportError:  # It needs a newer transformers than TRL's other trainers do.
        return
    kind = module.AsyncGRPOTrainer
    init = _own.setdefault("init", kind.__init__)
    own_sync = _own.setdefault("sync", kind._sync_weight_merged)

    @wraps(init)
    def init_and_link(trainer: Any, *args: Any, **kwargs: Any) -> None:
        init(trainer, *args, **kwargs)
        trainer._kuberefit = link(trainer, _lag(max_lag, trainer.args.max_staleness))
        if trainer.rollout_worker and (name := trainer._kuberefit.served_name):
            trainer.rollout_worker._loop_kwargs["model_name"] = name

    def sync(trainer: Any, began: float) -> Any:
        """Return when the pause, the barrier and the transfer have ended, for TRL's log."""
        if not hasattr(trainer, "_kuberefit"):
            return own_sync(trainer, began)
        trainer.model_version += 1
        trainer._kuberefit.send(partial(_stamp, trainer.rollout_worker, trainer.model_version))
        return began, began, time.time()

    # With no client, TRL makes no NCCL group and pauses nothing.
    module.WeightTransferClient = lambda **_: None
    kind._init_lora_sync = lambda *_: False
    kind.__init__, kind._sync_weight_merged = init_and_link, sync


def _lag(max_lag: int | None, max_staleness: int) -> int:
    if max_lag is None:
        return min(1, max_staleness)
    if max_lag > max_staleness:
        raise ValueError(
            f"max_lag={max_lag} is over max_staleness={max_staleness}, so TRL would drop every "
            "sample of an engine that lags so far. Lower the one, or raise the other."
        )
    return max_lag


def _stamp(worker: Any, count: int) -> None:
    with _stamping:
        worker.update_model_version(max(worker.model_version, count))
