"""Calls to an engine's HTTP server, each within what is left of one deadline."""

import json
import time
from collections.abc import Callable, Mapping
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from kuberefit.errors import InstallFailed, RefitTimeout, Unreachable

_LONGEST_ANSWER = 1 << 24
_LONGEST_ERROR = 2000


class Deadline:
    """The moment by which a series of calls must be over."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(self._end - time.monotonic(), 0.001)


def _bearer(key: str, body: bytes) -> tuple[str, str]:
    return "Authorization", f"Bearer {key}"


class Control:
    """`url` may carry a key for posts as its user name, and one for gets as its password.

    `advice` gives the way out for an HTTP status. `credential` makes a request's header, as a name
    and a value, from the key and the body.
    """

    def __init__(
        self,
        engine: str,
        url: str,
        advice: Mapping[int, str],
        credential: Callable[[str, bytes], tuple[str, str]] = _bearer,
    ) -> None:
        parts = urlsplit(url)
        self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        self._who = f"{engine} at {self._url}"
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise Unreachable(f"{engine}'s address must be like http://HOST:PORT, not {self._url}.")
        self._advice, self._credential = advice, credential
        self._post_key, self._get_key = parts.username, parts.password
        # The engine is in this pod, whatever HTTP_PROXY says.
        self._opener = build_opener(ProxyHandler({}))

    def get(self, route: str, deadline: Deadline) -> Any:
        return self._call(route, None, deadline)

    def post(self, route: str, deadline: Deadline, **body: object) -> Any:
        return self._call(route, json.dumps(body).encode(), deadline)

    def _call(self, route: str, body: bytes | None, deadline: Deadline) -> Any:
        request = Request(self._url + route, body, {"Content-Type": "application/json"})
        if key := self._post_key if body else self._get_key:
            request.add_unredirected_header(*self._credential(unquote(key), body or b""))
        try:
            with self._opener.open(request, timeout=deadline.left) as response:
                return json.loads(response.read(_LONGEST_ANSWER) or "null")
        except HTTPError as error:
            with error:
                said = error.read(_LONGEST_ERROR).decode(errors="replace")
            cause = self._advice.get(error.code, said)
            raise InstallFailed(
                f"{self._who} answered {route} with {error.code}. {cause}"
            ) from None
        except (OSError, HTTPException, ValueError) as error:
            if isinstance(getattr(error, "reason", error), TimeoutError):
                raise RefitTimeout(f"{self._who} did not answer {route} in time.") from None
            raise Unreachable(f"{self._who} gave no answer to {route}: {error}") from None
