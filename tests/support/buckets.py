"""Real S3 servers from conda-forge, on an address of the tests and with keys of their making."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from kuberefit.store.bucket import Bucket
from kuberefit.store.objects import BadStore
from tests.support.control_plane import eventually, free_ports
from tests.support.programs import program

BUCKET = "weights"
# SeaweedFS's name for what each of its users may do.
ROLES = {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}


class Server(ExitStack):
    """`enter` begins the command line of a server that is to run in another network namespace."""

    region = "us-east-1"

    def __init__(self, host="127.0.0.1", enter=()):
        super().__init__()
        self.host, self._enter, self.process = host, list(enter), None
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.port, *self._ports = free_ports(8)
        self.keys = {role: (f"GK{secrets.token_hex(12)}", secrets.token_hex(32)) for role in ROLES}
        self.callback(self.kill)

    def url(self):
        """Of a place that nothing has used yet."""
        return f"s3://{BUCKET}/{secrets.token_hex(4)}/a job"

    def environment(self, role="writer", port=None):
        key, secret = self.keys[role]
        return {
            "AWS_ENDPOINT_URL": f"http://{self.host}:{port or self.port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": self.region,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
        }

    def bucket(self, url, role="writer", port=None):
        settings = self.environment(role, port)
        options = {"allow_http": bool(settings.pop("AWS_ALLOW_HTTP"))}
        return Bucket(url, client_options=options, **{k.lower(): v for k, v in settings.items()})

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _run(self, *command):
        with (self.folder / "log").open("a") as log:
            arguments = [*self._enter, *map(str, command)]
            self.process = subprocess.Popen(arguments, cwd=self.folder, stdout=log, stderr=log)

    def await_writes(self):
        """The first write also makes the bucket."""

        def works():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
            if self._enter:
                write = (
                    f"import {Bucket.__module__} as b; b.Bucket('s3://{BUCKET}').write('up', [])"
                )
                command = [*self._enter, sys.executable, "-c", write]
                options = {"env": os.environ | self.environment(), "capture_output": True}
                return not subprocess.run(command, **options).returncode
            with suppress(BadStore):
                return self.bucket(f"s3://{BUCKET}/up").write("file", [b"up"])

        eventually(works, "the S3 server", 120)


class Seaweed(Server):
    """It keeps to the conditions of a write. It may be killed, and started again on its files."""

    def start(self, wait=True):
        identities = [
            {
                "name": role,
                "credentials": [{"accessKey": key, "secretKey": secret}],
                "actions": ROLES[role],
            }
            for role, (key, secret) in self.keys.items()
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        services = "master", "volume", "filer"
        names = (
            "s3.port.grpc",
            *(f"{each}.port{kind}" for each in services for kind in ("", ".grpc")),
        )
        self._run(
            *(program("weed"), "server", "-s3", "-s3.config=s3.json", f"-dir={self.folder}"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-s3.ip.bind={self.host}"),
            *(f"-{name}={port}" for name, port in zip(names, self._ports, strict=True)),
            *(f"-s3.port={self.port}", "-s3.port.iceberg=0", "-master.telemetry=false"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.max=100"),
            *("-master.volumeSizeLimitMB=4096", "-master.peers=none", "-volume.minFreeSpace=0"),
        )
        if wait:
            self.await_writes()
        return self


class Garage(Server):
    """It takes every write, whatever its condition."""

    region = "garage"

    def start(self):
        (self.folder / "garage.toml").write_text(
            f"""metadata_dir = "meta"
data_dir = "data"
replication_factor = 1
rpc_bind_addr = "127.0.0.1:{self._ports[0]}"
rpc_public_addr = "127.0.0.1:{self._ports[0]}"
rpc_secret = "{secrets.token_hex(32)}"
[s3_api]
s3_region = "{self.region}"
api_bind_addr = "127.0.0.1:{self.port}"
"""
        )
        garage = program("garage"), "--config", "garage.toml"

        def ask(*arguments, check=True):
            options = {"cwd": self.folder, "capture_output": True, "text": True, "check": check}
            return subprocess.run([*garage, *arguments], **options)

        self._run(*garage, "server")
        eventually(lambda: not ask("status", check=False).returncode, "Garage")
        node = ask("node", "id", "--quiet").stdout.partition("@")[0]
        ask("layout", "assign", "--zone=a", "--capacity=1G", node)
        ask("layout", "apply", "--version=1")
        ask("bucket", "create", BUCKET)
        ask("key", "import", "--yes", *self.keys["writer"])
        ask("bucket", "allow", "--read", "--write", BUCKET, "--key", self.keys["writer"][0])
        self.await_writes()
        return self
