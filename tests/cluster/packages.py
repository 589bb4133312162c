"""Gives the stock image its packages through a volume, which saves building one of many GB."""

import json
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.cluster.node import FIRST, SHARED
from tests.support import stock


@contextmanager
def claim(example, name, environment, without):
    """Yield the folder of a claim, with hard links to those of the packages that do not match."""
    if example.cluster.kubeconfig.resolve().parent != FIRST.state.resolve():
        pytest.skip("Only the built-in nodes have this machine's files.")
    with tempfile.TemporaryDirectory() as folder:
        links = stock.link_packages(environment, Path(folder, name), without)
        subprocess.run(["cp", "-R", "--dereference", "--link", links, SHARED / name], check=True)
        size, common = {"storage": "1Gi"}, {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
        specs = {
            "PersistentVolume": {"capacity": size, "hostPath": {"path": f"/var/lib/shared/{name}"}},
            "PersistentVolumeClaim": {"resources": {"requests": size}, "volumeName": name},
        }
        items = [
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec | common}
            for kind, spec in specs.items()
        ]
        file = Path(folder, "claim.json")
        file.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
        example.kubectl("apply", "-f", file)
        yield SHARED / name
        example.kubectl("delete", "--wait=false", "-f", file)
