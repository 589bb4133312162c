"""Makes a job's children exist as they should, and never touches an object that is the user's."""

from datetime import UTC, datetime

from kuberefit.errors import RefitError
from kuberefit.net.kube import Api, Json, path
from kuberefit.rendezvous.identity import Identity
from kuberefit_operator import names
from kuberefit_operator.children import children, identity_in, store
from kuberefit_operator.job import RefitJob
from kuberefit_operator.release import Release, recorded_in, release_of
from kuberefit_operator.settings import Settings


class Provisioner:
    def __init__(self, api: Api, settings: Settings) -> None:
        # Both are kept, so that a deleted child comes back as running pods know it.
        self.identity: Identity | None = None
        self.release: Release | None = None
        # When a Secret was last made, or got other credentials.
        self.renewed_at: datetime | None = None
        # The job's rotation mark when the identity was made.
        self._rotation = ""
        self._api = api
        self._settings = settings
        self._applied: dict[str, object] = {}

    def provision(self, job: RefitJob) -> None:
        """Writes only what is missing, or differs from what it wrote in the last call."""
        name = names.child(job.name)
        secret = self._own(job, path("v1", "secrets", job.namespace, name))
        deployment = self._own(job, path("apps/v1", "deployments", job.namespace, name))
        running = recorded_in(deployment) if deployment else self.release
        self.release = release_of(job, running, self._settings)
        identity, rotation = self._choose_identity(job, secret or {})
        first, *rest = children(job, identity, self.release, self._settings)
        first["metadata"]["annotations"] = {names.ROTATE: rotation}
        self._write(first, secret)
        self.identity, self._rotation = identity, rotation
        for child in rest:
            self._write(child, self._own(job, _path_of(child)))
        self._provide_store(job, self.release)
        if job.release not in (None, self.release.version):
            raise RefitError(
                f"this operator does not know spec.release {job.release}. Its own is "
                f"{self._settings.release}, and the job stays on {self.release.version}."
            )

    def _provide_store(self, job: RefitJob, release: Release) -> None:
        """The operator may delete nothing, so a store that is not wanted is scaled to zero."""
        where = path("apps/v1", "deployments", job.namespace, names.store(job.name))
        if job.store:
            self._write(store(job, release, self._settings), self._own(job, where))
        elif (live := self._api.find(where)) and live["spec"]["replicas"]:
            owners = live["metadata"].get("ownerReferences", ())
            if any(owner["uid"] == job.uid for owner in owners):
                self._api.send("PATCH", where, {"spec": {"replicas": 0}}, "merge-patch+json")

    def _choose_identity(self, job: RefitJob, secret: Json) -> tuple[Identity, str]:
        identity, rotation = self.identity, self._rotation
        if stored := identity_in(secret):
            identity = stored
            rotation = secret["metadata"].get("annotations", {}).get(names.ROTATE, "")
        if identity is None or job.rotation not in ("", rotation):
            return Identity.generate(), job.rotation
        return identity, rotation

    def _write(self, child: Json, live: Json | None) -> None:
        where, is_secret = _path_of(child), child["kind"] == "Secret"
        if live and self._applied.get(where) == (_stamp(live), child):
            return
        # Of two operators, the later gets a conflict, and takes the other's Secret at its next try.
        if is_secret and live is None:
            written = self._api.send("POST", where.rpartition("/")[0], child)
        else:
            seen = live["metadata"]["resourceVersion"] if live and is_secret else None
            body = child | {"metadata": child["metadata"] | {"resourceVersion": seen}}
            query = {"fieldManager": "kuberefit", "force": "true"}
            written = self._api.send("PATCH", where, body, "apply-patch+yaml", **query)
        self._applied[where] = _stamp(written), child
        if is_secret and (live is None or live.get("data") != written.get("data")):
            self.renewed_at = datetime.now(UTC)

    def _own(self, job: RefitJob, where: str) -> Json | None:
        live = self._api.find(where)
        if live is None:
            return None
        metadata = live["metadata"]
        what = f"{live['kind']} {metadata['name']}"
        if not names.MANAGED_BY.items() <= metadata.get("labels", {}).items():
            raise RefitError(f"{what} exists and is not kuberefit's. Rename it or the job.")
        if any(owner["uid"] != job.uid for owner in metadata.get("ownerReferences", ())):
            raise RefitError(f"{what} of an earlier job of this name is still being deleted.")
        return live


def _path_of(child: Json) -> str:
    plural = child["kind"].lower().replace("policy", "policie") + "s"
    metadata = child["metadata"]
    return path(child["apiVersion"], plural, metadata["namespace"], metadata["name"])


def _stamp(live: Json) -> object:
    """Changes when someone edits the object. A Deployment's own status does not count."""
    metadata = live["metadata"]
    return metadata["uid"], metadata.get("generation", metadata["resourceVersion"])
