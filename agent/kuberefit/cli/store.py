import logging
from pathlib import Path
from typing import Annotated

import typer

from kuberefit.cli import daemon, options
from kuberefit.errors import RefitError, Unauthorized
from kuberefit.net.protocol import MAX_STORED_REVISIONS

log = logging.getLogger(__name__)


def command(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="It is made if it is missing.")],
    revisions: Annotated[
        int,
        typer.Option(min=1, max=MAX_STORED_REVISIONS, help="How many to keep of each weight set."),
    ] = 10,
    rendezvous: options.Rendezvous = "",
    rendezvous_file: options.RendezvousFile = None,
    pod: options.Pod = "",
    interface: options.Interface = "",
    topology: options.Topology = "",
    log_format: daemon.FormatOption = daemon.Format.text,
) -> None:
    """Keep a job's versions on disk, and serve them when no other holder has them.

    Example: kuberefit store versions/grpo --rendezvous-file job.address
    """
    from kuberefit.agent.machines.pod import AgentSettings
    from kuberefit.cli.daemon import Followed, StopSignal
    from kuberefit.net.credentials import Access
    from kuberefit.store.files import Folder
    from kuberefit.store.service import Store

    where = options.location(topology)
    daemon.configure(log_format, pod=pod)
    address = Followed(options.address_source(rendezvous, rendezvous_file, Access.PUBLISH))
    if address.value.access < Access.PUBLISH:
        raise Unauthorized("A store needs the job's address to publish. This one may only read.")
    stop = StopSignal()
    with Folder.owned(folder) as owned:
        settings = AgentSettings(address.value, pod, interface=interface, location=where)
        store = Store(owned, revisions, settings)
        log.info("Keeping %d revisions in %s", revisions, folder)
        while not stop.wait(options.FILE_SECONDS):
            if not store.running:
                raise RefitError("The store has crashed.")
            if address.changed():
                store.address = address.value
        log.info("Storing the newest versions before stopping")
        store.close(interrupted=lambda: stop.wait(options.FILE_SECONDS / 100))
    if store.missed:
        raise RefitError(f"The store has stopped. {store.missed}")
