import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from kuberefit.cli import logs

log = logging.getLogger(__name__)


class Role(StrEnum):
    auto = "auto"
    trainer = "trainer"
    inference = "inference"


def command(
    rendezvous: Annotated[
        str,
        typer.Option(
            envvar="KUBEREFIT_RENDEZVOUS",
            help="Its address. The variable keeps the secret out of process listings.",
        ),
    ],
    socket: Annotated[
        Path, typer.Option(help="Where ranks connect. Buffers are made in its folder.")
    ] = Path("/run/kuberefit/agent.sock"),
    pod: Annotated[str, typer.Option(help="The name of this pod or host, for status.")] = "",
    replica: Annotated[
        str, typer.Option(help="What group names are scoped to. Default: the pod.")
    ] = "",
    job: Annotated[
        str, typer.Option(metavar="NAMESPACE/NAME", help="Follow this RefitJob's targetRevision.")
    ] = "",
    kubeconfig: Annotated[
        Path | None, typer.Option(exists=True, help="Default: the job's mounted credentials.")
    ] = None,
    role: Annotated[Role, typer.Option(help="What /readyz waits for.")] = Role.auto,
    interface: Annotated[
        str, typer.Option(help="The network interface for weights. Default: the rendezvous's way.")
    ] = "",
    http_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /healthz, /readyz and /metrics.")
    ] = None,
    http_host: Annotated[str, typer.Option(help="The address for those.")] = "127.0.0.1",
    log_format: logs.FormatOption = logs.Format.text,
) -> None:
    """Run the sidecar that holds, pulls and stages weights for a pod's ranks.

    Example: KUBEREFIT_RENDEZVOUS=$(cat job.address) kuberefit agent --socket /dev/shm/j/agent.sock
    """
    from kuberefit.agent.drivers.engines import make
    from kuberefit.agent.loop import Agent
    from kuberefit.agent.machines.pod import AgentSettings
    from kuberefit.agent.sidecar import Sidecar
    from kuberefit.cli.daemon import StopSignal, serve_http
    from kuberefit.wire.address import Address
    from kuberefit.wire.protocol import DEFAULT_SET

    namespace, _, name = job.partition("/")
    if job and not (namespace and name):
        raise typer.BadParameter("it has the form NAMESPACE/NAME", param_hint="--job")
    logs.configure(log_format, job=job, pod=pod)
    stop = StopSignal()
    agent = Agent(
        AgentSettings(Address.parse(rendezvous), pod, replica, interface),
        triggers={DEFAULT_SET: 0} if job else None,
        folder=socket.parent,
        make_driver=make,
    )
    try:
        sidecar = Sidecar(agent, socket)
        if job:
            from kuberefit.agent.trigger import Trigger

            Trigger(
                (namespace, name),
                str(kubeconfig) if kubeconfig else None,
                agent.set_triggers,
                lambda: agent.expected_triggers,
            )
        if http_port:
            probes = {
                "/healthz": lambda: (
                    agent.why_unhealthy() if sidecar.listening else "the socket is closed"
                ),
                "/readyz": lambda: agent.why_not_ready(role),
            }
            serve_http(http_host, http_port, agent.metrics.registry, probes)
        log.info("Listening on %s", socket)
        stop.wait()
        sidecar.close()
    finally:
        agent.close()
