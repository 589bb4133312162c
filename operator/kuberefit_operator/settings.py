"""What the chart tells the operator. The file's format is private to the two of them."""

import json
from dataclasses import dataclass
from pathlib import Path

from kuberefit.errors import RefitError
from kuberefit.net.kube import Api, Json, path


@dataclass(frozen=True)
class Settings:
    # Of the operator's own Deployment, Service and ServiceAccount.
    namespace: str
    name: str
    # The one whose certificate the operator makes. Empty if it makes none.
    webhook_configuration: str
    release: str
    registry: str
    # Empty means the whole cluster.
    namespaces: list[str]
    log_format: str
    pull_policy: str
    pull_secrets: list[Json]
    rendezvous_image: str
    rendezvous_resources: Json
    # The node selector, affinity, tolerations and priority class of rendezvous and store pods.
    rendezvous_placement: Json
    pod_labels: dict[str, str]
    pod_annotations: dict[str, str]
    # Who may reach a rendezvous, besides the job's own pods.
    rendezvous_peers: list[Json]
    agent_image: str
    agent_resources: Json
    agent_env: list[Json]
    agent_devices: Json
    agent_ipc_lock: bool

    @classmethod
    def read(cls, file: Path) -> "Settings":
        try:
            return cls(**json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise RefitError(
                f"{file} is not the settings file of this release's chart: {error}"
            ) from None

    def owned(self, api: Api, name: str) -> Json:
        """Return the metadata of an object that is to go when the chart is uninstalled."""
        account = api.get(path("v1", "serviceaccounts", self.namespace, self.name))["metadata"]
        owner = {"apiVersion": "v1", "kind": "ServiceAccount", "name": self.name}
        return {"name": name, "ownerReferences": [owner | {"uid": account["uid"]}]}
