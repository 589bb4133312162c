"""Plain JSON calls to a Kubernetes API server.

The official client supplies credentials and TLS only. Its generated methods change between
releases, and its models drop the fields that they do not know.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import urllib3
from kubernetes import client, config
from kubernetes.config.incluster_config import InClusterConfigLoader
from kubernetes.watch.watch import iter_resp_lines

from kuberefit.errors import RefitError

Json = dict[str, Any]

API_VERSION = "kuberefit.dev/v1alpha1"
TIMEOUT = 10.0


class ApiError(RefitError):
    """Says that a call failed. `code` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def is_absence(self) -> bool:
        """An API server that is starting can answer 404 for a whole kind, in other words."""
        return self.code == 404 and str(self).endswith('" not found')


def path(api_version: str, plural: str, namespace: str | None, name: str = "") -> str:
    parts = ["apis" if "/" in api_version else "api", api_version]
    if namespace:
        parts += ["namespaces", quote(namespace, safe="")]
    return "/" + "/".join([*parts, plural, quote(name, safe="")]).rstrip("/")


def job_path(namespace: str | None, name: str = "") -> str:
    return path(API_VERSION, "refitjobs", namespace, name)


class Api:
    def __init__(self, configuration: client.Configuration) -> None:
        self.configuration = configuration
        self._pool = client.ApiClient(configuration).rest_client.pool_manager

    @classmethod
    def from_kubeconfig(cls, file: str | None = None, context: str | None = None) -> "Api":
        """Connect as that file says, else as kubectl would, else as the pod's service account."""
        configuration = client.Configuration()
        try:
            config.load_kube_config(file, context, configuration, persist_config=False)
        except config.ConfigException as error:
            if file or context:
                raise ApiError(0, str(error)) from error
            try:
                config.load_incluster_config(configuration)
            except config.ConfigException:
                raise ApiError(0, f"No cluster is configured: {error}") from error
        return cls(configuration)

    @classmethod
    def from_token(cls, folder: Path) -> "Api":
        """Connect from a pod, as the service account whose token is mounted at `folder`."""
        configuration = client.Configuration()
        try:
            loader = InClusterConfigLoader(str(folder / "token"), str(folder / "ca.crt"))
            loader.load_and_set(configuration)
        except config.ConfigException as error:
            raise ApiError(
                0, f"The job's token Secret is not mounted at {folder}: {error}"
            ) from None
        return cls(configuration)

    def get(self, path: str, **query: str) -> Json:
        return self.send("GET", path, None, **query)

    def find(self, path: str) -> Json | None:
        try:
            return self.get(path)
        except ApiError as error:
            if error.is_absence:
                return None
            raise

    def send(self, method: str, path: str, body: object, media: str = "json", **query: str) -> Json:
        response = self._request(method, path, query, body=body, media=media)
        result: Json = json.loads(response.data)
        return result

    def watch(self, path: str, seconds: int, silence: float, **query: str) -> Iterator[Json]:
        """Yield events for `seconds`. Raise if the server sends nothing for `silence`."""
        query |= {"watch": "true", "timeoutSeconds": str(seconds)}
        response = self._request("GET", path, query, stream_for=silence)
        try:
            yield from (json.loads(line) for line in iter_resp_lines(response) if line)
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, f"The watch of {path} broke off: {error}") from error
        finally:
            response.close()
            response.release_conn()

    def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        *,
        body: object = None,
        media: str = "json",
        stream_for: float | None = None,
    ) -> urllib3.BaseHTTPResponse:
        credentials = self.configuration.auth_settings().values()
        headers = {each["key"]: each["value"] for each in credentials if each["value"]}
        headers |= {"Content-Type": f"application/{media}", "User-Agent": "kuberefit"}
        try:
            response: urllib3.BaseHTTPResponse = self._pool.request(
                method,
                f"{self.configuration.host}{path}?{urlencode(query)}",
                body=None if body is None else json.dumps(body),
                headers=headers,
                timeout=urllib3.Timeout(connect=TIMEOUT, read=stream_for or TIMEOUT),
                retries=False,
                preload_content=stream_for is None,
            )
            if response.status >= 300:
                raise ApiError(response.status, _explain(response))
        except urllib3.exceptions.HTTPError as error:
            host = self.configuration.host
            raise ApiError(0, f"The API server at {host} does not answer: {error}") from error
        return response


def _explain(response: urllib3.BaseHTTPResponse) -> str:
    try:
        return str(json.loads(response.data)["message"])
    except (ValueError, KeyError, TypeError):
        return f"The API server answered {response.status} {response.reason}."
