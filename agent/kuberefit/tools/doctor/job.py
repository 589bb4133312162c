"""The engine that is installed here, and the way to the job's rendezvous."""

from contextlib import suppress
from importlib import metadata
from pathlib import Path

from kuberefit.client import Client
from kuberefit.engines.releases import SUPPORTED, is_within
from kuberefit.errors import RefitError, Unauthorized, Unreachable
from kuberefit.rank.connection import DEFAULT_SOCKET, locate
from kuberefit.rendezvous.client import OtherCredentials
from kuberefit.tools.doctor.diagnosis import Diagnosis, Level

# TensorRT-LLM needs a GPU, so none of its releases has been run.
ENGINES = (*SUPPORTED, "tensorrt_llm")


def engines() -> Diagnosis:
    installed = {}
    for name in ENGINES:
        with suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    if not installed:
        return Diagnosis(Level.OK, "No vLLM, SGLang or TensorRT-LLM here.")
    text = ", ".join(f"{name} {release}" for name, release in installed.items()) + "."
    doubts = [
        f"kuberefit is tested with {name} {' to '.join(SUPPORTED[name])}."
        if name in SUPPORTED
        else f"kuberefit has not been run with the real {name}."
        for name, release in installed.items()
        if not (name in SUPPORTED and is_within(release, *SUPPORTED[name]))
    ]
    if doubts:
        remedy = "Use a tested release, or compare a refit's outputs with a cold start's."
        return Diagnosis(Level.WARNING, " ".join([text, *doubts]), remedy)
    return Diagnosis(Level.OK, text)


def buffer_folder(rendezvous: str | None) -> Path:
    """The sidecar's folder, or else the usual place for one."""
    with suppress(RefitError):
        if isinstance(where := locate(rendezvous), Path):
            return where.parent
    # The sidecar's own container is told the rendezvous's address, and not the socket.
    return DEFAULT_SOCKET.parent if DEFAULT_SOCKET.parent.is_dir() else Path("/dev/shm")


def way_to(rendezvous: str | None) -> Diagnosis:
    try:
        where = locate(rendezvous)
    except Unreachable:
        remedy = "Pass --rendezvous or set KUBEREFIT_RENDEZVOUS. Label a pod kuberefit.dev/job."
        return Diagnosis(Level.WARNING, "None is named, and there is no sidecar.", remedy)
    except RefitError as error:
        return Diagnosis(Level.FAILED, str(error))
    try:
        with Client(rendezvous) as client:
            status = client.status()
    except (Unauthorized, OtherCredentials) as error:
        return Diagnosis(
            Level.FAILED, str(error), "Take the address from the job's rendezvous again."
        )
    except RefitError as error:
        remedy = "Check that it is running, and that no firewall or NetworkPolicy is in the way."
        return Diagnosis(Level.FAILED, str(error), remedy)
    way = f"through the sidecar at {where}" if isinstance(where, Path) else f"at {where.target}"
    counts = f"Trainer ranks: {len(status.trainers)}. Replicas: {len(status.replicas)}."
    return Diagnosis(Level.OK, f"It answers {way}. {counts}")
