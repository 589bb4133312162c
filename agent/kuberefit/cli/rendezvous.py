"""`kuberefit rendezvous` runs a job's rendezvous, and writes its addresses to files."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kuberefit.cli import daemon
from kuberefit.errors import RefitError
from kuberefit.net import VARIABLE

log = logging.getLogger(__name__)

# How often the files are read. The spec's has a shorter time.
FILE_SECONDS, SPEC_SECONDS = 2.0, 0.25


def command(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes the address file's, or any free one.")
    ] = 0,
    address_file: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False,
            help="Write the address here, and weaker ones to FILE.publish and FILE.read. "
            "They stay valid on a restart. Default: the file that KUBEREFIT_RENDEZVOUS names.",
        ),
    ] = None,
    identity: Annotated[
        Path | None,
        typer.Option(
            file_okay=False,
            help="A folder with token, tls.crt and tls.key, which are followed as they change. "
            "Default: made beside the address file.",
        ),
    ] = None,
    managed: Annotated[bool, typer.Option(help="Wait for an operator's policy.")] = False,
    spec: Annotated[
        Path | None,
        typer.Option(
            help="A RefitJob's YAML file, which steers the job and is followed as it changes."
        ),
    ] = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /metrics and /healthz on this port.")
    ] = None,
    metrics_host: Annotated[str, typer.Option(help="The address for those. Default: --host.")] = "",
    log_format: daemon.FormatOption = daemon.Format.text,
) -> None:
    """Run the directory that a job's agents meet in, with TLS.

    Example: kuberefit rendezvous --host 0.0.0.0 --address-file job.address
    """
    from prometheus_client import CollectorRegistry

    from kuberefit.agent.connection import names_a_file
    from kuberefit.net.address import Address
    from kuberefit.net.credentials import Access
    from kuberefit.rendezvous.follower import SpecFollower
    from kuberefit.rendezvous.identity import Identity, write_privately
    from kuberefit.rendezvous.metrics import FleetCollector
    from kuberefit.rendezvous.server import RendezvousServer

    if spec and managed:
        raise typer.BadParameter("give --spec or --managed, since only one can steer a job")
    daemon.configure(log_format)
    follower = SpecFollower(spec) if spec else None
    stop = daemon.StopSignal()
    if address_file is None and names_a_file(named := os.environ.get(VARIABLE, "")):
        address_file = Path(named)
    if identity is None:
        if address_file is None:
            raise typer.BadParameter(
                f"give --address-file, or name a file in {VARIABLE}, or nobody can learn the "
                "address"
            )
        identity = Path(f"{address_file}.identity")
        with _naming_the_file():
            identity.mkdir(mode=0o700, parents=True, exist_ok=True)
            identity.chmod(0o700)  # It may have existed.
            if not (identity / "token").exists():
                Identity.generate().save(identity)
    secrets = daemon.Followed(partial(Identity.load, identity))
    if not port and address_file and address_file.exists() and address_file.stat().st_size:
        port = Address.read(address_file).port

    def start(port: int, earlier: RendezvousServer | None = None) -> RendezvousServer:
        server = RendezvousServer(host, port, secrets.value, managed or bool(spec), earlier)
        if follower:
            server.change(follower.steer)
        # Scripts wait for the plain file, so it is written last.
        suffixes = {Access.READ: ".read", Access.PUBLISH: ".publish", Access.STEER: ""}
        for access, suffix in suffixes.items() if address_file else ():
            text = server.address.limited_to(access).reveal()
            with _naming_the_file():
                write_privately(Path(f"{address_file}{suffix}"), f"{text}\n".encode())
        log.info("Listening at %s", server.address)
        return server

    server = start(port)
    if metrics_port:
        registry = CollectorRegistry()
        registry.register(FleetCollector(lambda: server.fleet()))
        probes = {"/healthz": lambda: "" if server.healthy else "the timers have stopped"}
        daemon.serve_http(metrics_host or host, metrics_port, registry, probes)
    while not stop.wait(SPEC_SECONDS if follower else FILE_SECONDS):
        if secrets.changed():
            # That ends every session under the old token. Agents bring the state back.
            server.close()
            server = start(server.address.port, server)
        if follower:
            follower.look()
            server.change(follower.steer)
    server.close()


@contextmanager
def _naming_the_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefitError(f"Cannot use {error.filename}: {error.strerror}") from None
