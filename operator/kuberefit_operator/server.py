"""Wires kopf's watches, the webhook and the HTTP endpoints to the jobs' reconcilers.

Only kopf's `on.event` handlers are used. They see every change, and keep neither finalizers nor
annotations on what they watch.
"""

import asyncio
import logging
import socket
import ssl
from pathlib import Path
from typing import Any

import kopf
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kuberefit.errors import RefitError
from kuberefit.kube import API_VERSION, Api, ApiError, job_path
from kuberefit_operator import metrics, names, webhook
from kuberefit_operator.job import RefitJob
from kuberefit_operator.pod import Pod
from kuberefit_operator.reconciler import Reconciler
from kuberefit_operator.settings import Settings

log = logging.getLogger(__name__)

# A watch can die without a sound, so this bounds how late a change can be seen.
WATCH_SECONDS = 20
# The API server's own limit on an object is 3 MiB.
MAX_REVIEW_BYTES = 4 << 20


class Operator:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self._reconcilers: dict[tuple[str, str], Reconciler] = {}

    async def run(self, host: str, http_port: int, webhook_port: int, tls: Path | None) -> None:
        """Until SIGTERM, or until the API server has refused the watches for about a minute."""
        namespaces = self._settings.namespaces
        try:
            self._api.get(job_path(namespaces[0] if namespaces else None), limit="1")
        except ApiError as error:
            cause = "the CRD is not installed." if error.code == 404 else error
            raise RefitError(f"Cannot list RefitJobs: {cause}") from None
        metrics.REGISTRY.register(metrics.JobCollector(self._jobs))
        runners = []
        if tls:
            runners.append(
                await _serve([web.post("/inject", self._review)], host, webhook_port, tls)
            )
        routes = [web.get("/healthz", _healthz), web.get("/metrics", _metrics)]
        runners.append(await _serve(routes, host, http_port, None))
        try:
            await kopf.operator(
                registry=self._registry(),
                settings=_kopf_settings(),
                standalone=True,
                # By default kopf asks for the user's name, which a container's user may not have.
                identity=socket.gethostname(),  # type: ignore[arg-type]
                clusterwide=not namespaces,
                namespaces=namespaces,
            )
        finally:
            for reconciler in self._reconcilers.values():
                reconciler.stopped.set()
            for runner in runners:
                await runner.cleanup()

    def _registry(self) -> kopf.OperatorRegistry:
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(kopf.login_via_client)
        kopf.on.event(API_VERSION, "refitjobs", registry=registry)(self._job_changed)
        kopf.on.event("v1", "pods", registry=registry)(self._pod_changed)
        return registry

    async def _job_changed(self, event: Any, **_: Any) -> None:
        job = RefitJob.parse(event["object"])
        key = job.namespace, job.name
        gone = event["type"] == "DELETED" or job.deleting
        known = self._reconcilers.get(key)
        if known and known.job.uid == job.uid and not gone:
            known.see_job(job)
        elif gone:
            if known and known.job.uid == job.uid:
                self._reconcilers.pop(key).stopped.set()
        elif not known or job.resource_version > known.job.resource_version:
            if known:
                known.stopped.set()
            self._reconcilers[key] = Reconciler(job, self._api, self._settings)

    async def _pod_changed(self, event: Any, namespace: str | None, **_: Any) -> None:
        pod = Pod.parse(event["object"])
        if reconciler := self._reconcilers.get((namespace or "", pod.labels[names.JOB_LABEL])):
            reconciler.see_pod(pod, gone=event["type"] == "DELETED")

    async def _review(self, request: web.Request) -> web.Response:
        try:
            body = await request.json()
            answer = await asyncio.to_thread(webhook.review, body, self._api, self._settings)
        except (ValueError, KeyError, TypeError):
            raise web.HTTPBadRequest(text="Not an AdmissionReview of a labelled pod.") from None
        return web.json_response(answer)

    def _jobs(self) -> list[RefitJob]:
        return [each.job for each in self._reconcilers.values() if not each.stopped.is_set()]


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning needs cluster-wide rights, which an operator for listed namespaces does not have.
    settings.scanning.disabled = True
    settings.networking.request_timeout = 30
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = WATCH_SECONDS * 1.25
    settings.watching.label_selectors["v1", "pods"] = names.JOB_LABEL
    return settings


async def _healthz(_: web.Request) -> web.Response:
    return web.Response(text="ok")


async def _metrics(_: web.Request) -> web.Response:
    headers = {"Content-Type": CONTENT_TYPE_LATEST}
    return web.Response(body=generate_latest(metrics.REGISTRY), headers=headers)


async def _serve(
    routes: list[web.RouteDef], host: str, port: int, tls: Path | None
) -> web.AppRunner:
    app = web.Application(client_max_size=MAX_REVIEW_BYTES)
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    context = None
    try:
        if tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(tls / "tls.crt", tls / "tls.key")
        await web.TCPSite(runner, host, port, ssl_context=context).start()
    except OSError as error:
        using = f" with the certificate in {tls}" if tls else ""
        raise RefitError(f"Cannot serve on {host}:{port}{using}: {error}") from None
    return runner
