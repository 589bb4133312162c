"""Describes the objects that the operator makes for a job, and keeps them as described.

Each is owned by the job, and goes when it goes. An object of the user's is never touched. Any
change to the rendezvous's pod template restarts it, also in jobs that stay on an earlier release.
"""

import base64
from datetime import UTC, datetime

from kubernetes.utils import parse_quantity

from kuberefit.errors import RefitError
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.net.kube import API_VERSION, Api, ApiError, Json, job_path, path
from kuberefit.rendezvous.identity import Identity
from kuberefit_operator import names
from kuberefit_operator.job import RefitJob, StoreSpec
from kuberefit_operator.release import Release, recorded_in, release_of
from kuberefit_operator.settings import Settings

RBAC = "rbac.authorization.k8s.io"
IDENTITY_FOLDER = "/etc/kuberefit"
STORE_FOLDER = "/var/lib/kuberefit"
SCRATCH_FOLDER = "/tmp"
IMAGE_USER = 65532
# The message of the chart's admission policy ends so too.
_NOT_OURS = "is not kuberefit's"


def restricted() -> Json:
    """Return a container's part of the restricted Pod Security profile."""
    return {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def probe(path: str, port: int, *, period: int, failures: int) -> Json:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def fitted(resources: Json) -> Json:
    """Lower the chart's default requests to the user's limits, which Helm has merged with them."""
    limits, requests = resources.get("limits", {}), resources.get("requests", {})
    lowered = {
        name: min(amount, limits.get(name, amount), key=parse_quantity)
        for name, amount in requests.items()
    }
    return resources | {"requests": lowered} if lowered else resources


def field(name: str, path: str) -> Json:
    """Return a variable that holds one of the pod's own fields."""
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def children(job: RefitJob, identity: Identity, release: Release, settings: Settings) -> list[Json]:
    """List a job's objects in the order of their creation, starting with the identity's Secret."""
    name = names.child(job.name)
    rendezvous = {names.JOB_LABEL: job.name, names.RENDEZVOUS_LABEL: "true"}
    read_own_job = {
        "apiGroups": [API_VERSION.split("/")[0]],
        "resources": ["refitjobs"],
        "resourceNames": [job.name],
        "verbs": ["get", "list", "watch"],
    }
    token = _child(job, "v1", "Secret", type="kubernetes.io/service-account-token")
    token["metadata"] |= {
        "name": names.token_secret(job.name),
        "annotations": {"kubernetes.io/service-account.name": name},
    }
    # A service mesh takes the protocol from the name.
    port = {"name": "tls", "port": names.RENDEZVOUS_PORT}
    spec = _rendezvous(job, rendezvous, release, settings)
    deployment = _child(job, "apps/v1", "Deployment", spec=spec)
    deployment["metadata"]["annotations"] = release.annotations
    return [
        _child(job, "v1", "Secret", data=_secret_data(job, identity, release)),
        _child(job, "v1", "ServiceAccount", automountServiceAccountToken=False),
        _child(job, f"{RBAC}/v1", "Role", rules=[read_own_job]),
        _child(
            job,
            f"{RBAC}/v1",
            "RoleBinding",
            roleRef={"apiGroup": RBAC, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": name, "namespace": job.namespace}],
        ),
        token,
        _child(
            job,
            "networking.k8s.io/v1",
            "NetworkPolicy",
            spec=_network_policy(job, rendezvous, settings),
        ),
        _child(job, "v1", "Service", spec={"selector": rendezvous, "ports": [port]}),
        deployment,
    ]


def store(job: RefitJob, release: Release, settings: Settings) -> Json:
    """Return the store's Deployment. The claim is the user's, so it outlives the job."""
    assert job.store is not None
    asked = job.store
    resources = job.agent_resources if asked.resources is None else asked.resources
    container: Json = {
        "name": "store",
        "image": job.agent_image or release.agent_image,
        "args": [
            "store",
            asked.url or STORE_FOLDER,
            "--follow" if asked.follow else f"--revisions={asked.revisions}",
            f"--rendezvous-file={IDENTITY_FOLDER}/address",
            "--pod=$(POD_NAME)",
            f"--log-format={settings.log_format}",
        ],
        "env": [field("POD_NAME", "metadata.name"), *settings.agent_env],
        "resources": fitted(settings.agent_resources) if resources is None else resources,
        "volumeMounts": [{"name": "address", "mountPath": IDENTITY_FOLDER, "readOnly": True}],
    }
    pod: Json = {
        "volumes": [address_volume("address", job, names.PUBLISH_ADDRESS)],
        # A new volume belongs to root.
        "securityContext": {"fsGroup": IMAGE_USER, "fsGroupChangePolicy": "OnRootMismatch"},
    }
    claim = {"persistentVolumeClaim": {"claimName": asked.claim_name}}
    volumes = {} if asked.url else {"store": (STORE_FOLDER, claim)}
    if release.knows_buckets:
        scratch = claim if asked.url and asked.claim_name else {"emptyDir": {}}
        volumes["scratch"] = SCRATCH_FOLDER, scratch
    for name, (folder, source) in volumes.items():
        container["volumeMounts"].append({"name": name, "mountPath": folder})
        pod["volumes"].append({"name": name, **source})
    if asked.secret_name:
        container["envFrom"] = [{"secretRef": {"name": asked.secret_name}}]
    if asked.service_account_name:
        pod["serviceAccountName"] = asked.service_account_name
    if release.finishes_its_pull:
        pod["terminationGracePeriodSeconds"] = job.grace_seconds
    labels = {names.JOB_LABEL: job.name, names.STORE_LABEL: "true"}
    spec = _one_pod(labels, container, pod, settings)
    if asked.service_account_name and asked.url.startswith("az://"):
        # Azure's webhook gives a pod its identity only with this label.
        spec["template"]["metadata"]["labels"]["azure.workload.identity/use"] = "true"
    deployment = _child(job, "apps/v1", "Deployment", spec=spec)
    deployment["metadata"]["name"] = names.store(job.name)
    deployment["metadata"]["labels"] |= labels
    return deployment


def address_volume(name: str, job: RefitJob, key: str) -> Json:
    """Return a volume with one address of the job's Secret, and nothing else of it."""
    items = [{"key": key, "path": "address"}]
    return {"name": name, "secret": {"secretName": names.child(job.name), "items": items}}


def identity_in(secret: Json) -> Identity | None:
    data = {key: base64.b64decode(value) for key, value in secret.get("data", {}).items()}
    try:
        return Identity.of(data)
    except (ValueError, TypeError):
        return None


def _child(job: RefitJob, api_version: str, kind: str, **fields: object) -> Json:
    # Without blockOwnerDeletion, nothing of ours can hold up the job's deletion.
    owner = {"apiVersion": API_VERSION, "kind": "RefitJob", "name": job.name, "uid": job.uid}
    metadata = {
        "namespace": job.namespace,
        "name": names.child(job.name),
        "labels": {names.JOB_LABEL: job.name, **names.MANAGED_BY},
        "ownerReferences": [owner | {"controller": True}],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def _secret_data(job: RefitJob, identity: Identity, release: Release) -> dict[str, str]:
    host = f"{names.child(job.name)}.{job.namespace}.svc"
    address = Address(host, names.RENDEZVOUS_PORT, identity.token, identity.certificate)
    to_publish = address.limited_to(Access.PUBLISH) if release.has_roles else address
    data = {
        names.PUBLISH_ADDRESS: to_publish.reveal().encode(),
        names.READ_ADDRESS: address.limited_to(Access.READ).reveal().encode(),
        "token": identity.token.encode(),
        "tls.crt": identity.certificate,
        "tls.key": identity.key,
    }
    return {key: base64.b64encode(value).decode() for key, value in data.items()}


def _network_policy(job: RefitJob, rendezvous: dict[str, str], settings: Settings) -> Json:
    """Return a policy that selects only the rendezvous, and so isolates none of the user's pods."""
    members = {"podSelector": {"matchLabels": {names.JOB_LABEL: job.name}}}
    return {
        "podSelector": {"matchLabels": rendezvous},
        "policyTypes": ["Ingress"],
        "ingress": [
            {
                "from": [members, *settings.rendezvous_peers],
                "ports": [{"port": names.RENDEZVOUS_PORT}, {"port": names.HTTP_PORT}],
            }
        ],
    }


def _rendezvous(
    job: RefitJob, labels: dict[str, str], release: Release, settings: Settings
) -> Json:
    resources = job.rendezvous_resources
    container: Json = {
        "name": "rendezvous",
        "image": release.rendezvous_image,
        "args": [
            "rendezvous",
            "--host=0.0.0.0",
            f"--port={names.RENDEZVOUS_PORT}",
            f"--metrics-port={names.HTTP_PORT}",
            f"--identity={IDENTITY_FOLDER}",
            "--managed",
            f"--log-format={settings.log_format}",
            # The pod's address may be IPv6. gRPC takes 0.0.0.0 for both families, and a
            # port-forward needs it on loopback too.
            "--metrics-host=$(POD_IP)",
        ],
        "env": [field("POD_IP", "status.podIP")],
        "ports": [
            {"name": "grpc", "containerPort": names.RENDEZVOUS_PORT},
            {"name": names.HTTP_PORT_NAME, "containerPort": names.HTTP_PORT},
        ],
        "startupProbe": probe("/healthz", names.HTTP_PORT, period=1, failures=120),
        "livenessProbe": probe("/healthz", names.HTTP_PORT, period=10, failures=6),
        "resources": fitted(settings.rendezvous_resources) if resources is None else resources,
        "volumeMounts": [{"name": "identity", "mountPath": IDENTITY_FOLDER, "readOnly": True}],
    }
    pod = {
        "terminationGracePeriodSeconds": 5,
        "volumes": [{"name": "identity", "secret": {"secretName": names.child(job.name)}}],
    }
    return _one_pod(labels, container, pod, settings)


def _one_pod(labels: dict[str, str], container: Json, pod: Json, settings: Settings) -> Json:
    """Return a Deployment's spec. `container` and `pod` have what is particular to this one."""
    common = {"imagePullPolicy": settings.pull_policy, "securityContext": restricted()}
    return {
        "replicas": 1,
        "revisionHistoryLimit": 1,
        # Two rendezvous would each see a part of the fleet, and two stores would share a disk.
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": labels},
        "template": {
            "metadata": {
                "labels": settings.pod_labels | labels | names.MANAGED_BY,
                "annotations": settings.pod_annotations,
            },
            "spec": {
                "automountServiceAccountToken": False,
                "enableServiceLinks": False,
                "imagePullSecrets": settings.pull_secrets,
                "containers": [container | common],
                **pod,
                **settings.rendezvous_placement,
            },
        },
    }


class Provisioner:
    """Makes one job's objects exist, and chooses its identity and its release."""

    def __init__(self, api: Api, settings: Settings) -> None:
        # Both are kept, so that a deleted child comes back as running pods know it.
        self.identity: Identity | None = None
        self.release: Release | None = None
        # When a Secret was last made, or got other credentials.
        self.renewed_at: datetime | None = None
        # Why the store that the spec asks for is not run, if it is not.
        self.store_refusal = ""
        # The job's rotation mark when the identity was made.
        self._rotation = ""
        self._api = api
        self._settings = settings
        self._applied: dict[str, object] = {}

    def provision(self, job: RefitJob) -> None:
        """Write only what is missing, or differs from what it wrote in the last call."""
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
        """Run the store, or scale one that is not wanted to zero. The operator may not delete."""
        where = path("apps/v1", "deployments", job.namespace, names.store(job.name))
        self.store_refusal = self._refuse_store(job, release)
        if job.store and not self.store_refusal:
            self._write(store(job, release, self._settings), self._own(job, where))
        elif (live := self._api.find(where)) and live["spec"]["replicas"]:
            owners = live["metadata"].get("ownerReferences", ())
            if any(owner["uid"] == job.uid for owner in owners):
                self._api.send("PATCH", where, {"spec": {"replicas": 0}}, "merge-patch+json")

    def _refuse_store(self, job: RefitJob, release: Release) -> str:
        if job.store is None:
            return ""
        if job.store.writes_its_claim:
            holder = self._holder_of_claim(job, job.store.claim_name)
            return holder and (
                f"the RefitJob {holder} keeps its versions on {job.store.place}. Give each job a "
                "claim of its own, or set spec.store.follow."
            )
        if not release.knows_buckets:
            return (
                f"release {release.version} has neither spec.store.url nor spec.store.follow. "
                f"Set spec.release to {self._settings.release}."
            )
        return ""

    def _holder_of_claim(self, job: RefitJob, claim_name: str) -> str:
        """Name another job whose store was writing to that claim first."""
        claim, running = {"claimName": claim_name}, []
        for other in self._api.get(job_path(job.namespace))["items"]:
            name, theirs = other["metadata"]["name"], other["spec"].get("store")
            theirs = theirs and StoreSpec.parse(theirs)
            if not (theirs and theirs.writes_its_claim and theirs.claim_name == claim_name):
                continue
            live = self._api.find(path("apps/v1", "deployments", job.namespace, names.store(name)))
            if live and live["spec"]["replicas"]:
                volumes = live["spec"]["template"]["spec"]["volumes"]
                if any(each.get("persistentVolumeClaim") == claim for each in volumes):
                    running.append((live["metadata"]["creationTimestamp"], name))
        first: str = min(running)[1] if running else job.name
        return "" if first == job.name else first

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
        if live and self._applied.get(where) == (_edit_marker(live), child):
            return
        # Of two operators, the later gets a conflict, and takes the other's Secret at its next try.
        if is_secret and live is None:
            written = self._api.send("POST", where.rpartition("/")[0], child)
        else:
            seen = live["metadata"]["resourceVersion"] if live and is_secret else None
            body = child | {"metadata": child["metadata"] | {"resourceVersion": seen}}
            query = {"fieldManager": "kuberefit", "force": "true"}
            written = self._api.send("PATCH", where, body, "apply-patch+yaml", **query)
        self._applied[where] = _edit_marker(written), child
        if is_secret and (live is None or live.get("data") != written.get("data")):
            self.renewed_at = datetime.now(UTC)

    def _own(self, job: RefitJob, where: str) -> Json | None:
        live = (
            self._read_secret(where) if where.split("/")[-2] == "secrets" else self._api.find(where)
        )
        if live is None:
            return None
        metadata = live["metadata"]
        what = f"{live['kind']} {metadata['name']}"
        if not names.MANAGED_BY.items() <= metadata.get("labels", {}).items():
            raise _not_ours(what)
        if any(owner["uid"] != job.uid for owner in metadata.get("ownerReferences", ())):
            raise RefitError(f"{what} of an earlier job of this name is still being deleted.")
        return live

    def _read_secret(self, where: str) -> Json | None:
        """Read by an empty patch, which the chart's policy allows only for the operator's own."""
        try:
            return self._api.send("PATCH", where, {}, "merge-patch+json", dryRun="All")
        except ApiError as error:
            if error.is_absence:
                return None
            if str(error).endswith(_NOT_OURS):
                raise _not_ours(f"Secret {where.rpartition('/')[2]}") from None
            raise


def _not_ours(what: str) -> RefitError:
    return RefitError(f"{what} exists and {_NOT_OURS}. Rename it or the job.")


def _path_of(child: Json) -> str:
    plural = child["kind"].lower().replace("policy", "policie") + "s"
    metadata = child["metadata"]
    return path(child["apiVersion"], plural, metadata["namespace"], metadata["name"])


def _edit_marker(live: Json) -> object:
    """Return a value that changes when the object is edited, but not with a Deployment's status."""
    metadata = live["metadata"]
    return metadata["uid"], metadata.get("generation", metadata["resourceVersion"])
