"""Closes vLLM's dev-mode routes to other hosts. The plugin adds it to `vllm serve` by itself."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from kuberefit.errors import RefitError
from kuberefit.net.credentials import TOKEN_LENGTH, Access, access_of, weakened

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_LOOPBACK = "127.0.0.1", "::1", "::ffff:127.0.0.1"
_REFUSAL = (
    b"This route is closed to other hosts. Send the job's address to publish, or its token, as "
    b"'Authorization: Bearer ...'."
)


class PrivateDevRoutes:
    """Answers 403 on those routes, unless the client is on this host or may publish in the job."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._private = _dev_paths()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and await self._refuses(scope):
            await send({"type": "http.response.start", "status": 403, "headers": []})
            await send({"type": "http.response.body", "body": _REFUSAL})
        else:
            await self._app(scope, receive, send)

    async def _refuses(self, scope: Message) -> bool:
        # Any root path may come before a route's own.
        if not scope["path"].rstrip("/\n").endswith(self._private) or _is_local(scope):
            return False
        scheme, _, shown = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            return True
        return not await asyncio.to_thread(_may_publish, shown.decode(errors="replace").strip())


def _is_local(scope: Message) -> bool:
    own, port = scope.get("server") or (None, 0)
    if not scope.get("client"):
        return port is None  # It serves on a Unix socket.
    return scope["client"][0] in (*_LOOPBACK, own)


def _may_publish(shown: str) -> bool:
    """Check a token or an address. The token to read, which every engine has, follows from it."""
    from kuberefit.agent.connection import current_address
    from kuberefit.net.address import Address

    try:
        token = Address.parse(shown).token if "://" in shown else shown
        # Deriving from a short token takes 128 MiB, which no stranger may ask of the server.
        if len(token) < TOKEN_LENGTH or access_of(token) < Access.PUBLISH:
            return False
        own = current_address().token
    except RefitError:
        return False
    return hmac.compare_digest(weakened(token, Access.READ), weakened(own, Access.READ))


def _dev_paths() -> tuple[str, ...]:
    """Ask vLLM for its dev routes, so that one which a later release adds is covered too."""
    from fastapi import FastAPI

    from kuberefit.engines.vllm.releases import dev_routers

    app = FastAPI()
    for register in dev_routers():
        register(app)
    return tuple(app.openapi()["paths"])
