"""A real Kubernetes control plane in a folder: etcd, the API server and the controllers."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kuberefit.net.kube import Api, ApiError
from tests.support.programs import program

T = TypeVar("T")

SERVICES = "10.96.0.0/16"


def eventually(check: Callable[[], T], what: str = "", seconds: float = 120) -> T:
    """The first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what or check}"
        time.sleep(0.05)
    return result


def write_kubeconfig(file: Path, server: str, token: str, authority: Path | None = None) -> Path:
    cluster = {"server": server} | ({"certificate-authority": str(authority)} if authority else {})
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
    file.write_text(json.dumps(config))
    return file


class Clients:
    """kubectl and Helm, for one cluster only. `prefix` is the way into its network."""

    def __init__(self, kubeconfig: Path, folder: Path, prefix: Sequence[str] = ()) -> None:
        self.kubeconfig = kubeconfig
        self.prefix = prefix
        self._env = os.environ | {
            "PATH": f"{program('kubectl').parent}:{os.environ['PATH']}",
            "KUBECONFIG": str(kubeconfig),
            "KUBECACHEDIR": str(folder / "cache"),
            "HELM_CACHE_HOME": str(folder / "cache"),
        }

    def run(self, *command: str | Path) -> bytes:
        done = subprocess.run(
            [*self.prefix, *command], env=self._env, capture_output=True, timeout=280
        )
        if done.returncode:
            raise CommandFailed(done.stderr.decode())
        return done.stdout

    def kubectl(self, *arguments: str | Path) -> str:
        return self.run("kubectl", *arguments).decode()

    def helm(self, *arguments: str | Path) -> str:
        return self.run(program("helm"), *arguments).decode()

    def shell(self, script: str, folder: Path) -> str:
        start = 'cd "$1"; PATH="$2:$PATH"; set -eo pipefail'
        path = f"{Path(sys.executable).parent}:{program('helm').parent}"
        return self.run("bash", "-c", f"{start}\n{script}", "bash", folder, path).decode()

    def get(self, *arguments: str) -> Any:
        return json.loads(self.kubectl("get", "--output=json", *arguments))


class CommandFailed(Exception):
    pass


class Programs:
    """Runs programs until the end, each with a log in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self._processes):
            process.kill()
            process.wait()

    def start(self, executable: str | Path, *arguments: str) -> None:
        with (self.folder / f"{Path(executable).name}.log").open("w") as log:
            process = subprocess.Popen([executable, *arguments], stdout=log, stderr=log)
        self._processes.append(process)


class ControlPlane(Programs):
    """It has no scheduler and no node, so pods stay pending unless the caller adds those."""

    def __init__(self, folder: Path, host: str = "127.0.0.1") -> None:
        super().__init__(folder)
        self.authority = folder / "apiserver.crt"
        self.kubeconfig = folder / "kubeconfig"
        self._host = host

    def __enter__(self) -> Self:
        try:
            self._start_api_server()
        except BaseException:
            self.__exit__()
            raise
        return self

    def start_controllers(self, *only: str) -> None:
        """The garbage collector takes up to 30 s to notice a CRD that is installed after this."""
        self.start(
            program("kube-controller-manager"),
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={','.join(only) or '*'}",
            f"--service-account-private-key-file={self.folder / 'signing.key'}",
            f"--root-ca-file={self.authority}",
            f"--flex-volume-plugin-dir={self.folder / 'flex'}",
            "--leader-elect=false",
            "--secure-port=0",
        )
        default = "/api/v1/namespaces/default/serviceaccounts/default"
        eventually(lambda: self.api.find(default), "the controllers")

    def _start_api_server(self) -> None:
        clients, peers, port = free_ports(3)
        etcd, peer = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}"
        self.start(
            program("etcd"),
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        )
        token, tokens, key = (
            secrets.token_hex(),
            self.folder / "tokens",
            self.folder / "signing.key",
        )
        tokens.write_text(f"{token},admin,admin,system:masters\n")
        key.write_bytes(
            ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        self.start(
            program("kube-apiserver"),
            f"--etcd-servers={etcd}",
            f"--bind-address={self._host}",
            f"--advertise-address={self._host}",
            f"--secure-port={port}",
            f"--cert-dir={self.folder}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-cluster-ip-range={SERVICES}",
            "--kubelet-preferred-address-types=InternalIP",
            # An endpoint may not be a loopback address.
            f"--endpoint-reconciler-type={'none' if self._host == '127.0.0.1' else 'lease'}",
        )
        self.server = f"https://{self._host}:{port}"
        write_kubeconfig(self.kubeconfig, self.server, token, self.authority)
        eventually((self.folder / "apiserver.key").exists, "the API server's certificate")
        self.api = Api.from_kubeconfig(str(self.kubeconfig))
        # It walks os.environ at each request, which fails in a thread while pytest changes that.
        self.api.configuration.refresh_api_key_hook = None
        eventually(self._is_ready, "the API server")

    def _is_ready(self) -> bool:
        assert all(each.poll() is None for each in self._processes), f"See {self.folder}/*.log"
        try:
            return bool(
                self.api.get("/apis/rbac.authorization.k8s.io/v1/clusterroles/view")
            ) and bool(self.api.get("/api/v1/namespaces/default"))
        except ApiError:
            return False


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports
