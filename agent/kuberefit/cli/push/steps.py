"""A push from its start to the moment when the fleet serves it."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from kuberefit import arguments
from kuberefit.agent.attachment import Attachment
from kuberefit.agent.sidecar import is_being_stored
from kuberefit.cli.push.rank import PushRank, catalog_of, offer_files
from kuberefit.errors import RefitError, RefitTimeout, Unreachable
from kuberefit.net.protocol import DEFAULT_NAME, MAX_VERSION, store_problem, to_error
from kuberefit.net.sources import Attempt, Holders, Sources
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.rendezvous.steering import by_set
from kuberefit.store.checkpoints import Checkpoint
from kuberefit.v1.fleet_pb2 import Commit, Fleet
from kuberefit.v1.rendezvous_pb2 import WaitRequest, WaitResponse

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
# Is told what is going on, with the bytes that are done and their total.
Progress = Callable[[str, int, int], None]


class Push:
    """Publishes a checkpoint. `timeout` is for each wait, or None for the RefitJob's."""

    def __init__(
        self, attachment: Attachment, weight_set: str, timeout: float | None, show: Progress
    ) -> None:
        self._attachment, self._weight_set = attachment, weight_set
        self._timeout, self._show = timeout, show

    def run(self, checkpoint: Checkpoint, version: int | None) -> WaitResponse:
        rank = PushRank(self._attachment, self._weight_set, bool(checkpoint.adapter))
        self._seconds = arguments.seconds(self._timeout, rank.view.timeout_seconds)
        latest = self._settled_fleet().latest
        if latest.revision and latest.adapter != bool(checkpoint.adapter):
            kinds = ("a whole model", "an adapter")
            raise RefitError(
                f"The weight set {self._weight_set or DEFAULT_NAME} is {kinds[latest.adapter]}, "
                f"and the checkpoint is {kinds[not latest.adapter]}. Give it another --name."
            )
        if any(each.HasField("trainer_rank") for each in self._client.find_holders(latest)):
            log.warning("This replaces the run %s, whose trainer can publish no more.", latest.run)
        version = latest.version + 1 if version is None else version
        if version > MAX_VERSION:
            raise RefitError(f"No number follows version {latest.version}. Give a --version.")
        catalog = catalog_of(checkpoint, self._names_in(latest))
        total = int(catalog.sizes.sum())

        def show_reading(done: int) -> None:
            self._show("Reading the checkpoint", done, total)

        offer, tiles = offer_files(checkpoint, catalog, rank.edges(), version, show_reading)
        rank.publish(offer, tiles)
        request = WaitRequest(version=version, state="serving", min_replicas=1)
        request.publisher, request.weight_set = rank.instance, self._weight_set
        try:
            served = self._await_replicas(request)
        except RefitError:
            with suppress(Unreachable):
                self._warn_of_what_stays(latest)
            raise
        self._await_stores(version)
        return served

    @property
    def _client(self) -> RendezvousClient:
        return self._attachment.client()

    def _fleet(self) -> Fleet:
        whole = self._client.fleet()
        return by_set(whole).get(self._weight_set) or Fleet(settling=whole.settling)

    def _settled_fleet(self) -> Fleet:
        """Wait for agents to rejoin a restarted rendezvous, and so tell it the last number."""
        deadline, cause = time.monotonic() + self._seconds, "The rendezvous is still starting."
        while True:
            try:
                if not (fleet := self._fleet()).settling:
                    return fleet
            except Unreachable as error:
                cause = str(error)
            if time.monotonic() > deadline:
                raise RefitTimeout(f"Nothing was pushed in {self._seconds:g} s. {cause}")
            time.sleep(POLL_SECONDS)

    def _names_in(self, commit: Commit) -> list[str]:
        """Return its tensors' order. Replicas keep what they have staged only if that stays."""
        with suppress(RefitError):
            if commit.revision:
                holders = Holders(self._attachment.mover(), self._client)
                return Sources(holders, Attempt(commit)).manifest().assembly.catalog.names
        return []

    def _await_replicas(self, request: WaitRequest) -> WaitResponse:
        deadline, request.timeout_seconds = time.monotonic() + self._seconds, POLL_SECONDS
        while True:
            try:
                response, replicas = self._client.wait(request), self._fleet().replicas
            except Unreachable as error:
                cause = f"the rendezvous. {error}"
                time.sleep(POLL_SECONDS)
            else:
                if response.failure.reason:
                    raise to_error(response.failure)
                if response.reached:
                    return response
                pulled = sum(r.pulled_bytes for r in replicas if r.target == response.commit)
                cause = response.waiting_for
                self._show(f"Waiting for {cause}", pulled, sum(r.total_bytes for r in replicas))
            if time.monotonic() > deadline:
                late = f"Version {request.version} is not served after {self._seconds:g} s."
                raise RefitTimeout(f"{late} Still waiting for {cause}.")

    def _warn_of_what_stays(self, before: Commit) -> None:
        """Say that a failed push cannot be taken back, and that new replicas start from it."""
        fleet = self._fleet()
        if (revision := fleet.latest.revision) > before.revision:
            stored = any(revision in store.revisions for store in fleet.stores)
            fate = "is in the store" if stored else "is in no store"
            way_back = f" Or set pinRevision: {before.revision}." if before.revision else ""
            advice = f"To replace it, publish again.{'' if self._weight_set else way_back}"
            log.warning(
                "The push stays the newest revision, %d, and %s. %s", revision, fate, advice
            )

    def _await_stores(self, version: int) -> None:
        """Wait for the stores. The fleet serves the version either way, so this only warns."""
        deadline = time.monotonic() + self._seconds
        with suppress(Unreachable):
            while is_being_stored(fleet := self._fleet()) and time.monotonic() < deadline:
                self._show("Waiting for the store", 0, 0)
                time.sleep(POLL_SECONDS)
            if any(store.behind for store in fleet.stores):
                cause = store_problem(fleet) or "It has not taken it in time."
                log.warning("The store lacks version %d. %s", version, cause)
