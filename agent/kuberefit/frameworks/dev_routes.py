"""A manual install through vLLM's dev routes, for a job that leaves installs to its trainer."""

from typing import Any
from urllib.parse import quote

from kuberefit.agent.connection import current_address
from kuberefit.agent.drivers import Control, Deadline, order
from kuberefit.engines.caches import Treatment
from kuberefit.engines.control import ServerDriver, States
from kuberefit.errors import Unauthorized
from kuberefit.net import STATE
from kuberefit.net.credentials import Access
from kuberefit.net.protocol import is_the_model
from kuberefit.v1.fleet_pb2 import Commit

_ADVICE = {404: "A manual install needs VLLM_SERVER_DEV_MODE=1. Or leave out install: Manual."}


class DevRoutes(ServerDriver):
    """Posts to one server. It shows the job's credential only once that server has asked for it."""

    def __init__(self, url: str, rendezvous: str | None) -> None:
        super().__init__()
        self._url, self._rendezvous = url, rendezvous

    def post(self, route: str, deadline: Deadline, **body: object) -> Any:
        try:
            return Control("vLLM", self._url, _ADVICE).post(route, deadline, **body)
        except Unauthorized:
            token = current_address(self._rendezvous).limited_to(Access.PUBLISH).token
        url = self._url.replace("://", f"://{quote(token, safe='')}@", 1)
        return Control("vLLM", url, _ADVICE).post(route, deadline, **body)

    def _states(self, deadline: Deadline) -> States:
        states: States = self.post("/collective_rpc", deadline, method=STATE)["results"]
        return states

    def _pause(self, plan: Treatment, deadline: Deadline) -> None:
        self.post("/pause?mode=keep&clear_cache=true", deadline)

    def _update(self, commit: Commit, plan: Treatment, deadline: Deadline) -> None:
        self.post("/start_weight_update", deadline)
        self.post("/update_weights", deadline, update_info=order(commit, deadline.left))
        label = {"weight_version": str(commit.version)} if is_the_model(commit) else {}
        self.post("/finish_weight_update", deadline, **label)

    def _resume(self, deadline: Deadline) -> None:
        self.post("/resume", deadline)
