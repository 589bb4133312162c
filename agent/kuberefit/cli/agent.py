"""`kuberefit agent` runs a pod's sidecar."""

import logging
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from kuberefit.cli import daemon, options

log = logging.getLogger(__name__)


class Role(StrEnum):
    auto = "auto"
    trainer = "trainer"
    inference = "inference"


def command(
    rendezvous: options.Rendezvous = "",
    rendezvous_file: options.RendezvousFile = None,
    socket: Annotated[
        Path, typer.Option(help="Where ranks connect. Buffers are made in its folder.")
    ] = Path("/run/kuberefit/agent.sock"),
    pod: options.Pod = "",
    replica: Annotated[
        str, typer.Option(help="What group names are scoped to. Default: the pod.")
    ] = "",
    job: Annotated[
        str, typer.Option(metavar="NAMESPACE/NAME", help="Follow this RefitJob's targetRevision.")
    ] = "",
    kubeconfig: Annotated[
        Path | None, typer.Option(exists=True, help="Default: the job's mounted credentials.")
    ] = None,
    role: Annotated[
        Role, typer.Option(help="What /readyz waits for. With inference, no rank may publish.")
    ] = Role.auto,
    share_socket: Annotated[
        bool | None,
        typer.Option(
            help="Admit every user who can enter the socket's folder. "
            "Default: only in a RefitJob's pod."
        ),
    ] = None,
    interface: options.Interface = "",
    topology: options.Topology = "",
    linger: Annotated[
        bool | None,
        typer.Option(
            help="After SIGTERM, serve a trainer's last version until somebody has it, even if no "
            "replica is there yet. Default: with --job. Without, only the live replicas and the "
            "store are waited for."
        ),
    ] = None,
    ready_when_idle: Annotated[
        bool, typer.Option("--ready-when-idle", help="Be ready until an engine has registered.")
    ] = False,
    ready_before_weights: Annotated[
        bool,
        typer.Option("--ready-before-weights", help="Be ready while nobody has a version to pull."),
    ] = False,
    supervise: Annotated[
        bool,
        typer.Option("--supervise", help="Run it as a child, and start that again if it ends."),
    ] = False,
    http_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /healthz, /readyz and /metrics.")
    ] = None,
    http_host: Annotated[str, typer.Option(help="The address for those.")] = "127.0.0.1",
    log_format: daemon.FormatOption = daemon.Format.text,
) -> None:
    """Run the sidecar that holds, pulls and stages weights for a pod's ranks.

    Example: kuberefit agent --rendezvous-file job.address --socket /dev/shm/j/agent.sock
    """
    if supervise:
        from kuberefit.cli.supervisor import Supervisor

        daemon.configure(log_format, job=job, pod=pod)
        again = [each for each in sys.orig_argv[1:] if each != "--supervise"]
        health = (http_host, http_port) if http_port else None
        raise typer.Exit(Supervisor([sys.executable, *again], health).run())

    from kuberefit.agent.drivers import make
    from kuberefit.agent.linger import serve_last_version
    from kuberefit.agent.loop import Agent
    from kuberefit.agent.machines.pod import AgentSettings
    from kuberefit.agent.sidecar import Sidecar
    from kuberefit.net.credentials import Access
    from kuberefit.net.protocol import DEFAULT_SET

    namespace, _, name = job.partition("/")
    if job and not (namespace and name):
        raise typer.BadParameter("it has the form NAMESPACE/NAME", param_hint="--job")
    where = options.location(topology)
    daemon.configure(log_format, job=job, pod=pod)
    access = Access.READ if role is Role.inference else Access.PUBLISH
    address = daemon.Followed(options.address_source(rendezvous, rendezvous_file, access))
    stop = daemon.StopSignal()
    agent = Agent(
        AgentSettings(
            address.value, pod, replica, interface, where, ready_when_idle, ready_before_weights
        ),
        triggers={DEFAULT_SET: 0} if job else None,
        folder=socket.parent,
        make_driver=make,
    )
    try:
        # Only its own containers reach a pod's volume, and they may run as different users.
        in_a_pod = bool(job) and kubeconfig is None
        sidecar = Sidecar(agent, socket, shared=in_a_pod if share_socket is None else share_socket)
        if job:
            from kuberefit.agent.trigger import Trigger

            # Process 1 is not the agent under a supervisor, or in a shared process namespace.
            socket.with_suffix(".pid").write_text(f"{os.getpid()}\n")
            Trigger(
                (namespace, name),
                str(kubeconfig) if kubeconfig else None,
                agent.set_triggers,
                lambda: agent.expected_triggers,
                agent.set_trigger_problem,
                agent.set_rendezvous_down,
            )
        if http_port:
            probes = {
                "/healthz": lambda: (
                    agent.why_unhealthy() if sidecar.listening else "the socket is closed"
                ),
                "/readyz": lambda: agent.why_not_ready(role),
            }
            daemon.serve_http(http_host, http_port, agent.metrics.registry, probes)
        log.info("Listening on %s", socket)

        def stopped(seconds: float) -> bool:
            if address.changed():
                log.info("Following the new address in %s", rendezvous_file)
                agent.set_address(address.value)
            return stop.wait(seconds)

        while not stopped(options.FILE_SECONDS):
            pass
        try:
            if linger is not False:
                serve_last_version(agent, stopped, until_held=bool(linger or job))
        finally:
            sidecar.close()
    finally:
        agent.close()
