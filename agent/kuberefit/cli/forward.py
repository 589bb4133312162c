"""Reaches a RefitJob's rendezvous from outside its cluster.

It goes through kubectl, so that the user's contexts, login plugins and proxies all work.
"""

import base64
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from kuberefit.errors import RefitError, Unreachable
from kuberefit.net.address import Address
from kuberefit_operator import names

REQUEST_TIMEOUT = "--request-timeout=10s"


class Forbidden(RefitError):
    """The user may not read an object."""


class RemoteJob:
    def __init__(self, name: str, namespace: str | None, context: str | None) -> None:
        self._name = name
        options = {"namespace": namespace, "context": context}
        self._kubectl = ["kubectl", *(f"--{k}={v}" for k, v in options.items() if v)]

    def headline(self) -> str:
        """Return what the operator says, which includes what the rendezvous cannot know."""
        job = self._get(f"refitjobs.kuberefit.dev/{self._name}")
        conditions = job.get("status", {}).get("conditions", ())
        ready = [f"{c['reason']}. {c['message']}" for c in conditions if c["type"] == "Ready"]
        state = ready[0] if ready else "It has no status. Is the operator running?"
        return f"RefitJob {job['metadata']['namespace']}/{self._name}: {state}"

    def conditions(self) -> list[list[str]]:
        """List the type, status, reason and message of each condition."""
        status = self._get(f"refitjobs.kuberefit.dev/{self._name}").get("status", {})
        fields = "type", "status", "reason", "message"
        return [[each[field] for field in fields] for each in status.get("conditions", ())]

    def may_reach(self) -> bool:
        """Whether the user may read the job's Secret, with which one could also publish."""
        try:
            self._get(f"secret/{names.child(self._name)}")
        except RefitError as error:
            return not isinstance(error, Forbidden)
        return True

    @contextmanager
    def forwarded(self) -> Iterator[Address]:
        headline, child = self.headline(), names.child(self._name)
        try:
            secret = self._get(f"secret/{child}")
        except RefitError as error:
            raise RefitError(f"{headline}\n{error}") from None
        address = Address.parse(base64.b64decode(secret["data"]["address"]).decode())
        forward = ["port-forward", f"service/{child}", f":{address.port}", "--address=127.0.0.1"]
        command = [*self._kubectl, *forward, "--pod-running-timeout=5s"]
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as kubectl,
        ):
            try:
                assert kubectl.stdout
                found = re.search(r"127\.0\.0\.1:(\d+)", kubectl.stdout.readline())
                if not found:
                    errors.seek(0)
                    raise Unreachable(f"{headline}\n{_last_line(errors.read())}")
                yield replace(address, host="127.0.0.1", port=int(found[1]))
            finally:
                kubectl.kill()

    def _get(self, what: str) -> Any:
        command = [*self._kubectl, "get", what, "--output=json", REQUEST_TIMEOUT]
        try:
            done = subprocess.run(command, capture_output=True, text=True)
        except FileNotFoundError:
            raise RefitError("Install kubectl, or give --rendezvous.") from None
        if done.returncode:
            kind = Forbidden if "(Forbidden)" in done.stderr else RefitError
            raise kind(_last_line(done.stderr))
        return json.loads(done.stdout)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
