"""Refits inside the SGLang servers that verl starts. They join the job at verl's first sync.

These functions run in verl's driver, and call a server over HTTP as verl's own workers do.
"""

from collections.abc import Mapping
from typing import Any

from kuberefit.agent.drivers import Control, Deadline
from kuberefit.net import JOINS_ON_CALL, NAME
from kuberefit.net.protocol import DEFAULT_TIMEOUT


def prepare(replica: Any) -> None:
    """Switch the plugin on in a server that verl is about to start."""
    settings = replica.config.engine_kwargs
    own = dict(settings.get("sglang") or {})
    own["custom_weight_loader"] = [*{*(own.get("custom_weight_loader") or ()), JOINS_ON_CALL}]
    settings["sglang"] = own


def join(replica: Any, rendezvous: str | None) -> None:
    """Have the server's ranks join that job. SGLang first lets its running requests finish."""
    if getattr(replica, "_kuberefit_joined", None) != [rendezvous]:
        job = {"rendezvous": rendezvous, "name": f"verl-{replica.replica_rank}"}
        _update(replica, Deadline(DEFAULT_TIMEOUT), manifest={"join": job}, flush_cache=False)
        replica._kuberefit_joined = [rendezvous]


def install(replica: Any, order: Mapping[str, Any]) -> None:
    """Install a version in a server whose requests verl has aborted."""
    deadline = Deadline((order["timeout"] or DEFAULT_TIMEOUT) * 2)
    # An abort does not pause the scheduler, which may still hold the batch that has just ended.
    _server(replica).post("/pause_generation", deadline, mode="retract")
    _update(replica, deadline, manifest=order, weight_version=str(order["version"]))


def _update(replica: Any, deadline: Deadline, **fields: object) -> None:
    route = "/update_weights_from_disk"
    _server(replica).post(route, deadline, model_path="", load_format=NAME, **fields)


def _server(replica: Any) -> Control:
    return Control("SGLang", f"http://{replica.server_address}", {})
