"""Where an engine's HTTP server listens, as its ranks can tell it."""

import argparse
import logging
import os
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

log = logging.getLogger(__name__)


def configured_url() -> str:
    return os.environ.get("KUBEREFIT_ENGINE_URL", "")


def server_name(url: str) -> str:
    """Outlives a restart, so that the engine can take its weights back from the sidecar."""
    return f"{socket.gethostname()}-{urlsplit(url).port}"


def vllm_url(arguments: Sequence[str]) -> str:
    """From the command line, which workers inherit. Empty if that does not tell of a server."""
    if "serve" not in arguments[1:2] and not arguments[0].endswith("api_server.py"):
        return ""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--host", "--port", "--config", "--uds", "--ssl-certfile"):
        parser.add_argument(flag)
    flags, _ = parser.parse_known_args(arguments[1:])
    if flags.uds or flags.ssl_certfile or (flags.config and not flags.port):
        log.warning("Set KUBEREFIT_ENGINE_URL, or the sidecar cannot reach this server.")
        return ""
    host = {None: "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(flags.host, flags.host)
    return f"http://{f'[{host}]' if ':' in host else host}:{flags.port or 8000}"
