"""The labels, names and ports that the operator, the chart and users' manifests agree on."""

JOB_LABEL = "kuberefit.dev/job"
# On the rendezvous pod, beside JOB_LABEL. The webhook leaves such pods alone.
RENDEZVOUS_LABEL = "kuberefit.dev/rendezvous"
# Likewise on the store's pod.
STORE_LABEL = "kuberefit.dev/store"
MANAGED_BY = {"app.kubernetes.io/managed-by": "kuberefit"}
# What a pod serves.
VERSION_LABEL, REVISION_LABEL = "kuberefit.dev/version", "kuberefit.dev/revision"
ZONE_LABEL, HOST_LABEL = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
# A new value of this annotation gives a RefitJob new credentials.
ROTATE = "kuberefit.dev/rotate"
# The annotation that changes on a job's pods when its credentials have.
REFRESH = "kuberefit.dev/credentials"
# The annotation of a pod whose sidecar the webhook has added, and may therefore change.
INJECTED = "kuberefit.dev/injected"

# The keys of a job's Secret that pods mount. Only the rendezvous mounts the others.
PUBLISH_ADDRESS, READ_ADDRESS = "address", "read-address"

SIDECAR = "kuberefit-agent"
# The volume with the injected library. The names of the init containers that fill it begin so too.
LIBRARY = "kuberefit-library"

RENDEZVOUS_PORT = 7630
HTTP_PORT = 7631
HTTP_PORT_NAME = "kuberefit-http"


def child(job: str) -> str:
    """Name the objects that the operator makes for a job, but for the two below."""
    return f"refit-{job}"


def token_secret(job: str) -> str:
    # A job's name has no dot, so this is never another job's child.
    return f"{child(job)}.token"


def store(job: str) -> str:
    """Name the store's Deployment. No job's other objects begin like it."""
    return f"refitstore-{job}"
