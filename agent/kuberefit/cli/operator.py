"""`kuberefit operator` runs one replica of the operator."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    settings: Annotated[Path, typer.Option(help="The settings file that the Helm chart renders.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, typer.Option(help="Serves probes and /metrics.")] = 7631,
    webhook_port: Annotated[int, typer.Option(help="Serves sidecar injection.")] = 9443,
    webhook_tls: Annotated[
        Path | None,
        typer.Option(help="A folder with tls.crt and tls.key, in place of the operator's own."),
    ] = None,
    pod: Annotated[str, typer.Option(help="Its name in the Lease. Default: the host's.")] = "",
) -> None:
    """Run the operator for RefitJobs. The Helm chart starts it; outside a pod it uses $KUBECONFIG.

    Example: kuberefit operator --settings /etc/kuberefit/settings.json
    """
    import asyncio
    import logging
    import socket

    from kuberefit.cli import daemon
    from kuberefit.net.kube import Api
    from kuberefit_operator.server import Operator
    from kuberefit_operator.settings import Settings

    chosen = Settings.read(settings)
    daemon.configure(chosen.log_format)
    # kopf reports each event that a handler has seen.
    logging.getLogger("kopf").setLevel(logging.WARNING)
    operator = Operator(Api.from_kubeconfig(), chosen, pod or socket.gethostname(), webhook_tls)
    asyncio.run(operator.run(host, http_port, webhook_port))
