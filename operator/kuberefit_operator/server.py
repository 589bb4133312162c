"""Runs one replica of the operator: its Lease, its webhook, its probes and its metrics."""

import asyncio
import logging
import math
import signal
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kuberefit.errors import RefitError
from kuberefit.net.kube import Api, ApiError, Json, path
from kuberefit_operator import certificate, metrics, reconciler, webhook
from kuberefit_operator.settings import Settings
from kuberefit_operator.watches import Jobs, Watches

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RENEW_SECONDS = 2.0
# A leader that cannot renew stops acting a little before a standby may take over.
HELD_SECONDS, LEASE_SECONDS = 8.0, 10


class Lease:
    """Elects the replica that reconciles, by no other replica's clock. One thread calls it."""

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
        """Give the Lease up, so that a standby need not wait for it to expire."""
        self._renewed = -math.inf
        live = self._api.find(self._where)
        if live and live["spec"].get("holderIdentity") == self._pod:
            self._api.send("PUT", self._where, live | {"spec": {}})

    def _is_free(self, live: Json) -> bool:
        if (version := live["metadata"]["resourceVersion"]) != self._seen[0]:
            self._seen = version, time.monotonic()
        expired = time.monotonic() > self._seen[1] + LEASE_SECONDS
        return expired or live["spec"].get("holderIdentity") in (None, self._pod)


TICK_SECONDS = 0.1
# The webhook is served for this long after SIGTERM, while the Service drops the pod.
DRAIN_SECONDS = 3.0
# The API server's own limit on an object is 3 MiB.
MAX_REVIEW_BYTES = 4 << 20


class Operator:
    """Serves the webhook, and reconciles while it leads. `tls` has a certificate of the user's."""

    def __init__(self, api: Api, settings: Settings, pod: str, tls: Path | None) -> None:
        self._api, self._settings = api, settings
        self._jobs, self._lease = Jobs(api, settings), Lease(api, settings, pod)
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._certificate = None
        if tls or settings.webhook_configuration:
            own = certificate.OwnCertificate(api, settings)
            read = partial(certificate.mounted, tls) if tls else own.read
            self._certificate = certificate.ServedCertificate(read)

    async def run(self, host: str, http_port: int, webhook_port: int) -> None:
        """Serve until SIGTERM."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopped.set)
        watches = Watches(self._api, self._settings, self._jobs)
        watches.check()
        metrics.REGISTRY.register(metrics.JobCollector(self._jobs.reconciled))
        runners = []
        if served := self._certificate:
            self._repeat("certificate", served.step, certificate.POLL_SECONDS)
            routes = [web.post("/inject", self._review)]
            runners.append(await _serve(routes, host, webhook_port, served.context))
        routes = [web.get("/healthz", self._healthz), web.get("/readyz", self._readyz)]
        runners.append(await _serve([*routes, web.get("/metrics", _metrics)], host, http_port))
        self._repeat("watch", watches.step, 1)
        renewing = self._repeat("lease", self._lease.step, POLL_SECONDS)
        while not self._stopped.is_set():
            self._jobs.lead(self._lease.held)
            await asyncio.sleep(TICK_SECONDS)

        self._jobs.lead(False)
        await asyncio.to_thread(renewing.join)
        with suppress(ApiError):  # It then expires.
            await asyncio.to_thread(self._lease.release)
        await asyncio.sleep(DRAIN_SECONDS)
        for runner in runners:
            await runner.cleanup()

    def _repeat(self, name: str, step: Callable[[], None], seconds: float) -> threading.Thread:
        pause = partial(self._stopped.wait, seconds)
        self._threads.append(reconciler.repeat(name, step, pause, self._stopped, log, seconds))
        return self._threads[-1]

    async def _review(self, request: web.Request) -> web.Response:
        try:
            body = await request.json()
            answer = await asyncio.to_thread(webhook.review, body, self._api, self._settings)
        except (ValueError, KeyError, TypeError):
            raise web.HTTPBadRequest(text="Not an AdmissionReview of a labelled pod.") from None
        return web.json_response(answer)

    async def _healthz(self, _: web.Request) -> web.Response:
        if dead := [thread.name for thread in self._threads if not thread.is_alive()]:
            raise web.HTTPServiceUnavailable(text=f"Its {dead[0]} thread has ended.")
        return web.Response(text="ok")

    async def _readyz(self, request: web.Request) -> web.Response:
        if self._certificate and not self._certificate.ready:
            raise web.HTTPServiceUnavailable(text="The webhook has no certificate yet.")
        return await self._healthz(request)


async def _metrics(_: web.Request) -> web.Response:
    headers = {"Content-Type": CONTENT_TYPE_LATEST}
    return web.Response(body=generate_latest(metrics.REGISTRY), headers=headers)


async def _serve(
    routes: list[web.RouteDef], host: str, port: int, tls: ssl.SSLContext | None = None
) -> web.AppRunner:
    app = web.Application(client_max_size=MAX_REVIEW_BYTES)
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls).start()
    except OSError as error:
        raise RefitError(f"Cannot serve on {host}:{port}: {error}") from None
    return runner
