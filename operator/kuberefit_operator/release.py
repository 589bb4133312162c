"""The release of kuberefit that a job runs on. Its rendezvous's Deployment keeps the record."""

from dataclasses import dataclass

from packaging.version import Version

from kuberefit.errors import RefitError
from kuberefit.net.kube import Json
from kuberefit_operator.job import RefitJob
from kuberefit_operator.settings import Settings

# Its rendezvous knows only the token to steer.
WITHOUT_ROLES = "0.2.0"
# Those beside its own that the operator can run a job on, oldest first.
EARLIER = (WITHOUT_ROLES,)
_VERSION, _AGENT_IMAGE = "kuberefit.dev/release", "kuberefit.dev/agent-image"


@dataclass(frozen=True)
class Release:
    version: str
    rendezvous_image: str
    agent_image: str

    @property
    def has_roles(self) -> bool:
        return self.version != WITHOUT_ROLES

    @property
    def finishes_its_pull(self) -> bool:
        """Whether its store takes the newest versions after SIGTERM."""
        return self.version != WITHOUT_ROLES

    @property
    def knows_buckets(self) -> bool:
        """Whether its store takes a URL, can follow, and keeps its working copy on disk."""
        return self.version != WITHOUT_ROLES

    @property
    def brings_its_library(self) -> bool:
        """Whether its agent's image can copy the library for an engine's container."""
        return self.version != WITHOUT_ROLES

    @property
    def fits_schedulers(self) -> bool:
        """Whether its agent takes the flags for those, and its ranks wait for a late sidecar."""
        return self.version != WITHOUT_ROLES

    @property
    def annotations(self) -> dict[str, str]:
        return {_VERSION: self.version, _AGENT_IMAGE: self.agent_image}


def recorded_in(deployment: Json) -> Release:
    """Read a rendezvous's record. One that has none counts as older than any release."""
    annotations = deployment["metadata"].get("annotations", {})
    image: str = deployment["spec"]["template"]["spec"]["containers"][0]["image"]
    return Release(annotations.get(_VERSION, "0"), image, annotations.get(_AGENT_IMAGE, ""))


def release_of(job: RefitJob, running: Release | None, settings: Settings) -> Release:
    """Keep a job on what it runs, until its spec names another release that the operator knows."""
    asked = job.release if job.release in (*EARLIER, settings.release) else None
    version = asked or (running.version if running else job.status.release)
    if version is None or version == settings.release:
        return Release(settings.release, settings.rendezvous_image, settings.agent_image)
    if Version(version) < Version(EARLIER[0]):
        raise RefitError(
            f"the job runs a release before {EARLIER[0]}, which this operator cannot run. "
            f"Set spec.release to {EARLIER[0]} or {settings.release}, and create its pods again."
        )
    if running and running.version == version:
        return running
    images = (f"{settings.registry}/kuberefit-{name}:{version}" for name in ("operator", "agent"))
    return Release(version, *images)
