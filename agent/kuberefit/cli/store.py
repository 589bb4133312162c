"""`kuberefit store` keeps a job's versions, or follows those of another job."""

import logging
import os
from typing import Annotated

import typer

from kuberefit.cli import daemon, options
from kuberefit.errors import RefitError, Unauthorized
from kuberefit.net.protocol import MAX_STORED_REVISIONS

log = logging.getLogger(__name__)


def command(
    url: Annotated[
        str,
        typer.Argument(
            metavar="STORE",
            help="A folder, which is made if it is missing, or s3://, gs:// or az://BUCKET/PREFIX.",
        ),
    ],
    revisions: Annotated[
        int,
        typer.Option(min=1, max=MAX_STORED_REVISIONS, help="How many to keep of each weight set."),
    ] = 10,
    follow: Annotated[
        bool, typer.Option("--follow", help="Take this job's versions from another job's store.")
    ] = False,
    rendezvous: options.Rendezvous = "",
    rendezvous_file: options.RendezvousFile = None,
    pod: options.Pod = "",
    interface: options.Interface = "",
    topology: options.Topology = "",
    log_format: daemon.FormatOption = daemon.Format.text,
) -> None:
    """Keep a job's versions in a folder or a bucket, or follow those of another job.

    Example: kuberefit store versions/grpo --rendezvous-file job.address
    """
    from kuberefit.agent.machines.pod import AgentSettings
    from kuberefit.net.credentials import Access
    from kuberefit.store.files import Folder
    from kuberefit.store.follower import FollowingStore
    from kuberefit.store.service import WritingStore
    from kuberefit.store.storage import Storage, objects_at

    where = options.location(topology)
    daemon.configure(log_format, pod=pod)
    source = options.address_source(rendezvous, rendezvous_file, Access.PUBLISH, or_sidecar=True)
    address = daemon.Followed(source)
    if address.value.access < Access.PUBLISH:
        raise Unauthorized("A store needs the job's address to publish. This one may only read.")
    stop = daemon.StopSignal()
    objects = objects_at(url)
    if isinstance(objects, Folder) and not follow:
        objects.lock()
        Storage(objects).read_marker()
    settings = AgentSettings(address.value, pod, interface=interface, location=where)
    store = (
        FollowingStore(objects, settings) if follow else WritingStore(objects, revisions, settings)
    )
    store.start()
    log.info("%s %s", "Following" if follow else f"Keeping {revisions} revisions in", objects.url)
    while not stop.wait(options.FILE_SECONDS):
        if not store.running:
            raise RefitError(f"The store has stopped. {store.missed or 'It has crashed.'}")
        if address.changed():
            store.address = address.value
    log.info("Stopping" if follow else "Storing the newest versions before stopping")
    store.close(interrupted=lambda: stop.wait(options.FILE_SECONDS / 100))
    if not store.stopped:
        log.error("The store has stopped. %s", store.missed)
        os._exit(1)  # Python would wait for the requests that are under way.
    if store.missed:
        raise RefitError(f"The store has stopped. {store.missed}")
