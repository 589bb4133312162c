"""What the chart tells the operator. The file's format is private to the two of them."""

import json
from dataclasses import dataclass
from pathlib import Path

from kuberefit.errors import RefitError
from kuberefit.kube import Json


@dataclass(frozen=True)
class Settings:
    # Empty means the whole cluster.
    namespaces: list[str]
    log_format: str
    pull_policy: str
    pull_secrets: list[Json]
    rendezvous_image: str
    rendezvous_resources: Json
    # The node selector, tolerations and priority class of rendezvous pods.
    rendezvous_placement: Json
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
