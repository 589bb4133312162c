"""Which of the operator's replicas reconciles. The others serve the webhook and stand by."""

import math
import time
from datetime import UTC, datetime

from kuberefit.net.kube import Api, ApiError, Json, path
from kuberefit_operator.settings import Settings

POLL_SECONDS = 1.0
RENEW_SECONDS = 2.0
# A leader that cannot renew stops acting a little before a standby may take over.
HELD_SECONDS, LEASE_SECONDS = 8.0, 10


class Lease:
    """One thread calls step() and release(). No replica goes by another's clock."""

    def __init__(self, api: Api, settings: Settings, pod: str) -> None:
        self._api, self._settings, self._pod = api, settings, pod
        self._leases = path("coordination.k8s.io/v1", "leases", settings.namespace)
        self._where = f"{self._leases}/{settings.name}"
        self._renewed = -math.inf
        # The resource version that was last seen, and since when.
        self._seen = "", 0.0

    @property
    def held(self) -> bool:
        return time.monotonic() < self._renewed + HELD_SECONDS

    def step(self) -> None:
        began = time.monotonic()
        if began < self._renewed + RENEW_SECONDS:
            return
        live = self._api.find(self._where)
        if live and not self._is_free(live):
            self._renewed = -math.inf
            return
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {
            "holderIdentity": self._pod,
            "leaseDurationSeconds": LEASE_SECONDS,
            "renewTime": now,
        }
        try:
            if live:
                self._api.send("PUT", self._where, live | {"spec": spec})
            else:
                metadata = self._settings.owned(self._api, self._settings.name)
                self._api.send("POST", self._leases, {"metadata": metadata, "spec": spec})
            self._renewed = began
        except ApiError as error:
            if error.code != 409:  # Else another replica was quicker.
                raise

    def release(self) -> None:
        """So that a standby need not wait for it to expire."""
        self._renewed = -math.inf
        live = self._api.find(self._where)
        if live and live["spec"].get("holderIdentity") == self._pod:
            self._api.send("PUT", self._where, live | {"spec": {}})

    def _is_free(self, live: Json) -> bool:
        if (version := live["metadata"]["resourceVersion"]) != self._seen[0]:
            self._seen = version, time.monotonic()
        expired = time.monotonic() > self._seen[1] + LEASE_SECONDS
        return expired or live["spec"].get("holderIdentity") in (None, self._pod)
