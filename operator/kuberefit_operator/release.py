"""The release of kuberefit that a job runs on. Its rendezvous's Deployment keeps the record."""

from dataclasses import dataclass

from kuberefit.net.kube import Json
from kuberefit_operator.job import RefitJob
from kuberefit_operator.settings import Settings

# It kept no record, knows no locations, and reads its credentials only as it starts.
FIRST = "0.1.0"
EARLIER = (FIRST, "0.2.0")
_VERSION, _AGENT_IMAGE = "kuberefit.dev/release", "kuberefit.dev/agent-image"


@dataclass(frozen=True)
class Release:
    version: str
    rendezvous_image: str
    agent_image: str

    @property
    def annotations(self) -> dict[str, str]:
        return {_VERSION: self.version, _AGENT_IMAGE: self.agent_image}


def recorded_in(deployment: Json) -> Release:
    annotations = deployment["metadata"].get("annotations", {})
    image: str = deployment["spec"]["template"]["spec"]["containers"][0]["image"]
    sibling = "/kuberefit-agent:".join(image.rsplit("/kuberefit-operator:", 1))
    return Release(annotations.get(_VERSION, FIRST), image, annotations.get(_AGENT_IMAGE, sibling))


def release_of(job: RefitJob, running: Release | None, settings: Settings) -> Release:
    """A job stays on what it runs until its spec names another release that the operator knows."""
    asked = job.release if job.release in (*EARLIER, settings.release) else None
    version = asked or (running.version if running else job.status.release)
    if version is None or version == settings.release:
        return Release(settings.release, settings.rendezvous_image, settings.agent_image)
    if running and running.version == version:
        return running
    images = (f"{settings.registry}/kuberefit-{name}:{version}" for name in ("operator", "agent"))
    return Release(version, *images)
