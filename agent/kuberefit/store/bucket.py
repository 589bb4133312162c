"""A store in a bucket of S3, Google Cloud Storage or Azure, through obstore.

obstore finds the credentials, the region and the endpoint in the environment, or asks the machine
for its identity. Only the head is written conditionally, since such a write cannot go in parts.
"""

from __future__ import annotations

import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

import obstore
from obstore import exceptions
from obstore.store import from_url

from kuberefit.store.objects import (
    PIECE_BYTES,
    Away,
    BadStore,
    Conflict,
    Damaged,
    Missing,
    Objects,
    Piece,
    Stamp,
    Tagged,
)

# For each scheme, how the names of its client's variables begin.
SCHEMES = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}
# obstore forgets these variables once it is given any option of its client, so they are passed on.
_CLIENT_OPTIONS = "allow_http", "proxy_url", "proxy_excludes", "proxy_ca_certificate"
# How long an answer may take to begin: for a small file, and for a piece that is being uploaded.
BRIEF_SECONDS, PIECE_SECONDS = 5.0, 60.0
RETRIES = 3
# S3 takes at most 10,000 parts.
_MAX_PARTS = 9000
_PARTS_AT_ONCE = 4


class Bucket(Objects):
    """Keeps a store's files under a URL such as s3://bucket/prefix. `config` is obstore's."""

    is_local = False

    def __init__(self, url: str, **config: Any) -> None:
        parts = urlsplit(url)
        if parts.scheme not in SCHEMES or not parts.netloc or re.search("[@?#]", url):
            # It is not repeated, since it may have a key in it.
            raise BadStore(
                "A store is a folder, or a URL such as s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or "
                "az://CONTAINER/PREFIX, with no key in it."
            )
        self.url = url.rstrip("/")
        try:
            self._brief = _connect(self.url, BRIEF_SECONDS, config)
            self._bulk = _connect(self.url, PIECE_SECONDS, config)
        except (exceptions.BaseError, ValueError) as error:
            raise BadStore(f"Cannot use {self.url}: {_cause(error)}") from None

    def probe(self) -> str:
        name = f"probes/{secrets.token_hex(8)}"
        try:
            with self._calling("write"):
                obstore.put(self._brief, name, b"first")
            stale = self.read_tagged(name, 16)
            with self._calling("write"):
                obstore.put(self._brief, name, b"second")
            for tag in (None, stale.tag if stale else None):
                with suppress(Conflict):
                    self.swap(name, b"third", tag)
                    return (
                        f"{self.url} ignores the conditions of a write, so two stores could "
                        "overwrite each other's revisions there. Write to a server that supports "
                        "If-Match and If-None-Match. This one can only be followed or exported."
                    )
            return ""
        finally:
            with suppress(Away):
                self.delete([name])

    def files_in(self, folder: str) -> dict[str, Stamp]:
        with self._calling("list"):
            found = obstore.list(self._brief, folder).collect()
        return {each["path"]: _stamp(each["size"], each) for each in found}

    def folders_in(self, folder: str) -> list[str]:
        with self._calling("list"):
            found = obstore.list_with_delimiter(self._brief, folder)["common_prefixes"]
        return sorted(each.rpartition("/")[2] for each in found)

    def read(self, name: str, limit: int) -> bytes:
        with self._calling("read", name):
            return self._body(name, obstore.get(self._bulk, name), limit)

    def read_into(self, name: str, offset: int, memory: memoryview) -> None:
        for start in range(0, len(memory), PIECE_BYTES):
            part = memory[start : start + PIECE_BYTES]
            try:
                with self._calling("read", name):
                    data = obstore.get_range(
                        self._bulk, name, start=offset + start, length=len(part)
                    )
            except Away:
                # A range past the end is refused, in words that differ from server to server.
                with self._calling("read", name):
                    if obstore.head(self._brief, name)["size"] >= offset + len(memory):
                        raise
                raise Damaged(self, name, "it is cut short") from None
            if len(data) < len(part):
                raise Damaged(self, name, "it is cut short")
            part[:] = memoryview(data)

    def read_tagged(self, name: str, limit: int, known: Tagged | None = None) -> Tagged | None:
        options: Any = {}
        if known and (e_tag := json.loads(known.tag).get("e_tag")):
            options["if_none_match"] = e_tag
        with suppress(Missing), self._calling("read", name):
            try:
                result = obstore.get(self._brief, name, options=options)
            except exceptions.NotModifiedError:
                return known
            tag = _tag_of(result.meta)
            return Tagged(self._body(name, result, limit), tag)
        return None

    def write(self, name: str, pieces: Iterable[Piece], at_most: int = 0) -> Stamp:
        first: list[Piece] = []
        rest, nbytes, failures = iter(pieces), 0, []
        while nbytes <= PIECE_BYTES and (piece := next(rest, None)) is not None:
            first.append(piece)
            nbytes += len(piece)
        if nbytes <= PIECE_BYTES:
            with self._calling("write"):
                made = obstore.put(self._bulk, name, b"".join(first), use_multipart=False)
            return _stamp(nbytes, made)
        nbytes = 0

        def parts() -> Iterator[Piece]:
            """Yield pieces small enough that obstore holds back while its parts are under way."""
            nonlocal nbytes
            try:
                for piece in (memoryview(each) for each in chain(first, rest)):
                    nbytes += len(piece)
                    for start in range(0, len(piece), PIECE_BYTES):
                        yield piece[start : start + PIECE_BYTES]
            except Exception as error:
                failures.append(error)  # obstore would raise it as one of its own.
                raise

        size = max(PIECE_BYTES, at_most // _MAX_PARTS)
        try:
            with self._calling("write"):
                made = obstore.put(
                    self._bulk, name, parts(), chunk_size=size, max_concurrency=_PARTS_AT_ONCE
                )
        finally:
            if failures:
                raise failures[0]
        return _stamp(nbytes, made)

    def swap(self, name: str, data: bytes, tag: str | None) -> str:
        with self._calling("write"):
            try:
                mode: Any = "create" if tag is None else json.loads(tag)
                return _tag_of(obstore.put(self._brief, name, data, mode=mode))
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                raise Conflict(f"{self.where(name)} has changed.") from None

    def delete(self, names: list[str]) -> None:
        with self._calling("delete"), suppress(FileNotFoundError, exceptions.NotFoundError):
            obstore.delete(self._bulk, names)

    def _body(self, name: str, result: Any, limit: int) -> bytes:
        if result.meta["size"] > limit:
            raise Damaged(self, name, f"it has over {limit} bytes")
        return bytes(result.bytes())

    @contextmanager
    def _calling(self, action: str, read: str = "") -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, NotImplementedError) as error:
            absent = isinstance(error, FileNotFoundError | exceptions.NotFoundError)
            if absent and read and "NoSuchBucket" not in str(error):
                raise Missing(self, read) from None
            raise Away(f"Cannot {action} in {self.url}: {_cause(error)}") from None


def _connect(url: str, seconds: float, config: dict[str, Any]) -> Any:
    variables = {
        name: f"{SCHEMES[urlsplit(url).scheme]}_{name.upper()}" for name in _CLIENT_OPTIONS
    }
    options: Any = {name: os.environ[each] for name, each in variables.items() if os.getenv(each)}
    options |= {
        "connect_timeout": timedelta(seconds=BRIEF_SECONDS),
        "read_timeout": timedelta(seconds=seconds),
        "timeout": timedelta(seconds=10 * seconds),
    } | config.get("client_options", {})
    retries: Any = {"max_retries": RETRIES, "retry_timeout": timedelta(seconds=seconds)}
    return from_url(url, **config | {"client_options": options, "retry_config": retries})


def _stamp(nbytes: int, version: Any) -> Stamp:
    """Make a file's stamp. Some servers quote an ETag in one kind of answer and not in another."""
    return Stamp(nbytes, (version["e_tag"] or "").strip('"'))


def _tag_of(version: Any) -> str:
    """Return what names a file's version: S3 and Azure go by its ETag, and GCS by a number."""
    return json.dumps({key: version[key] for key in ("e_tag", "version") if version[key]})


def _cause(error: Exception) -> str:
    """Shorten obstore's error to what stays the same for as long as its cause does."""
    message, _, details = str(error).partition("\n\nDebug source:")
    message = re.sub(r"(?s)^.*?Error performing \w+ \S+ in \S+s\b(, after .*?)? *- ", "", message)
    if code := re.search(r"<Code>(\w+)</Code>", message):
        message = f"{message.partition(': <')[0]} ({code[1]})"
    if reasons := re.findall(r'message: "([^"]+)"|(TimedOut)', details):
        message += f" ({''.join(reasons[-1])})"
    return f"{' '.join(message.split()).rstrip('.:'):.400}."
