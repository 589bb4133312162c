"""The webhook's certificate: one that the operator makes and renews, or one that is mounted."""

import base64
import re
import ssl
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509

from kuberefit.errors import RefitError
from kuberefit.net.certificates import self_signed
from kuberefit.net.kube import Api, ApiError, Json, path
from kuberefit.tiles.host import memory_file
from kuberefit_operator import metrics
from kuberefit_operator.settings import Settings

POLL_SECONDS = 5.0
LIFE, RENEW_BEFORE = timedelta(days=90), timedelta(days=30)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----\n?", re.DOTALL)

# A certificate and its key, in PEM.
Pair = tuple[bytes, bytes]


class ServedCertificate:
    """Gives each TLS connection through `context` what `read` returned at the last step()."""

    def __init__(self, read: Callable[[], Pair]) -> None:
        self._read = read
        self._current: tuple[Pair, ssl.SSLContext] | None = None
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.context.sni_callback = self._choose

    @property
    def ready(self) -> bool:
        return self._current is not None

    def step(self) -> None:
        pair = self._read()
        if self._current is None or pair != self._current[0]:
            self._current = pair, _context_for(pair)
            metrics.CERTIFICATE_EXPIRY.set(_expiry(pair).timestamp())

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        if self._current:
            connection.context = self._current[1]


def mounted(folder: Path) -> Pair:
    try:
        return (folder / "tls.crt").read_bytes(), (folder / "tls.key").read_bytes()
    except OSError as error:
        raise RefitError(f"Cannot use {error.filename}: {error.strerror}.") from None


class OwnCertificate:
    """Makes and renews the certificate. Replicas agree through a Secret: the first writer wins."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api, self._settings = api, settings
        self._name = f"{settings.name}-webhook"
        # What is served, and what the webhook's configuration has trusted since the last call.
        self._served: Pair | None = None
        self._trusted: Pair | None = None

    def read(self) -> Pair:
        """Return the pair to serve. A new one waits a call, until every API server trusts it."""
        pair = self._stored()
        self._trust(pair[0])
        if self._served is None or pair == self._trusted:
            self._served = pair
        self._trusted = pair
        return self._served

    def _stored(self) -> Pair:
        secrets = path("v1", "secrets", self._settings.namespace)
        live = self._api.find(f"{secrets}/{self._name}")
        if live and (pair := _good_pair_in(live)):
            return pair
        pair = self_signed(f"{self._settings.name}.{self._settings.namespace}.svc", LIFE)
        data = {"tls.crt": _encoded(pair[0]), "tls.key": _encoded(pair[1])}
        try:
            if live:
                self._api.send("PUT", f"{secrets}/{self._name}", live | {"data": data})
            else:
                metadata = self._settings.owned(self._api, self._name)
                self._api.send("POST", secrets, {"metadata": metadata, "data": data})
        except ApiError as error:
            if error.code != 409:
                raise
            return self._stored()
        return pair

    def _trust(self, certificate: bytes) -> None:
        name = self._settings.webhook_configuration
        where = path("admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations", None, name)
        (webhook,) = self._api.get(where)["webhooks"]
        trusted = _CERTIFICATE.findall(
            base64.b64decode(webhook["clientConfig"].get("caBundle", ""))
        )
        if certificate not in trusted:
            # Replicas serve the one before it for a little longer.
            bundle = _encoded(b"".join([certificate, *trusted[:1]]))
            patch = [{"op": "add", "path": "/webhooks/0/clientConfig/caBundle", "value": bundle}]
            self._api.send("PATCH", where, patch, "json-patch+json")


def _good_pair_in(secret: Json) -> Pair | None:
    data = secret.get("data", {})
    pair = base64.b64decode(data.get("tls.crt", "")), base64.b64decode(data.get("tls.key", ""))
    try:
        _context_for(pair)
    except RefitError:
        return None
    return pair if datetime.now(UTC) < _expiry(pair) - RENEW_BEFORE else None


def _context_for(pair: Pair) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # It loads only from a file, and the container has no folder to write to.
    with open(memory_file("certificate"), "wb", buffering=0) as file:
        file.write(b"\n".join(pair))
        try:
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        except ssl.SSLError as error:
            raise RefitError(f"Cannot use the webhook's certificate and key: {error}") from None
    return context


def _expiry(pair: Pair) -> datetime:
    return x509.load_pem_x509_certificate(pair[0]).not_valid_after_utc


def _encoded(pem: bytes) -> str:
    return base64.b64encode(pem).decode()
