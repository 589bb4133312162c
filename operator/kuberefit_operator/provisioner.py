"""Makes a job's children exist as they should, and never touches an object that is the user's."""

from kuberefit.errors import RefitError
from kuberefit.kube import Api, Json, path
from kuberefit.rendezvous.identity import Identity
from kuberefit_operator import names
from kuberefit_operator.children import children, identity_in
from kuberefit_operator.job import RefitJob
from kuberefit_operator.settings import Settings


class Provisioner:
    def __init__(self, api: Api, settings: Settings) -> None:
        # Kept, so that a deleted Secret comes back with the credential that running pods have.
        self.identity: Identity | None = None
        self._api = api
        self._settings = settings
        self._applied: dict[str, object] = {}

    def provision(self, job: RefitJob) -> None:
        """Writes only what is missing, or has changed since the last call."""
        if self.identity is None:
            secret = self._own(job, path("v1", "secrets", job.namespace, names.child(job.name)))
            self.identity = identity_in(secret or {}) or Identity.generate()
        for child in children(job, self.identity, self._settings):
            plural = child["kind"].lower().replace("policy", "policie") + "s"
            where = path(child["apiVersion"], plural, job.namespace, child["metadata"]["name"])
            live = self._own(job, where)
            if live is None or self._applied.get(where) != _stamp(live):
                live = self._api.send(
                    "PATCH",
                    where,
                    child,
                    "apply-patch+yaml",
                    fieldManager="kuberefit",
                    force="true",
                )
                self._applied[where] = _stamp(live)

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


def _stamp(live: Json) -> object:
    """Changes when someone edits the object. A Deployment's own status does not count."""
    metadata = live["metadata"]
    return metadata["uid"], metadata.get("generation", metadata["resourceVersion"])
