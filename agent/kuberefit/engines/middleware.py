"""Keeps vLLM's dev-mode routes private to the pod. Give it to `vllm serve --middleware`."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class PrivateDevRoutes:
    """Answers 403 on those routes to every client but 127.0.0.1 and ::1."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._private = _dev_paths()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._refuses(scope):
            await send({"type": "http.response.start", "status": 403, "headers": []})
            await send({"type": "http.response.body", "body": b"This route is private to the pod."})
        else:
            await self._app(scope, receive, send)

    def _refuses(self, scope: Message) -> bool:
        host = (scope.get("client") or [None])[0]
        # Any root path may come before a route's own.
        private = scope["path"].rstrip("/\n").endswith(self._private)
        return private and host not in ("127.0.0.1", "::1", "::ffff:127.0.0.1")


def _dev_paths() -> tuple[str, ...]:
    """Ask vLLM for its dev routes, so that one which a later release adds is covered too."""
    from fastapi import FastAPI

    from kuberefit.engines.vllm.releases import dev_routers

    app = FastAPI()
    for register in dev_routers():
        register(app)
    return tuple(app.openapi()["paths"])
