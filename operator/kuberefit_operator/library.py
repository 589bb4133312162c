"""Brings the sidecar's kuberefit into an engine's container, whose image need not have it.

An init container copies the library into a volume, and PYTHONPATH leads the engine to it. That
variable hides the image's own, which no webhook can see. So a second init container, of the
engine's image, writes that value into the volume, and `kuberefit.cli.library`'s hook puts it back.
"""

import re

from kuberefit.net.kube import Json
from kuberefit_operator import names

VOLUME: Json = {"name": names.LIBRARY, "mountPath": "/run/kuberefit-library"}
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_ENGINE = re.compile("vllm|sglang", re.IGNORECASE)
_ACCELERATOR = re.compile("gpu|/mig-", re.IGNORECASE)


def engines(pod: Json) -> list[Json]:
    """List the containers that name an engine or have a GPU, or else the pod's default one."""
    containers: list[Json] = pod["spec"]["containers"]
    default = (pod["metadata"].get("annotations") or {}).get(_DEFAULT_CONTAINER)
    named = [each for each in containers if each["name"] == default]
    return [each for each in containers if _may_be_engine(each)] or named or containers[:1]


def _may_be_engine(container: Json) -> bool:
    words = [container.get(key) for key in ("name", "image", "command", "args")]
    resources = container.get("resources") or {}
    has_gpu = resources.get("claims") or any(map(_ACCELERATOR.search, resources.get("limits", ())))
    return bool(has_gpu or _ENGINE.search(str(words)))


def python_path(engine: Json, index: int) -> tuple[Json, Json | None]:
    """Return the engine's new PYTHONPATH, and the container that must record its old one first.

    A value that the pod spells out needs no such container.
    """
    folder = VOLUME["mountPath"]
    own = [each for each in engine.get("env") or () if each["name"] == "PYTHONPATH"][-1:]
    if own and "valueFrom" not in own[0]:
        entries, recorder = own[0].get("value", ""), None
    else:
        entries = f"{folder}/path-{index}"
        shell = f"{folder}/shell"
        shared = ("image", "imagePullPolicy", "envFrom", "securityContext")
        recorder = {key: engine[key] for key in shared if key in engine} | {
            "name": f"{names.LIBRARY}-path-{index}",
            "command": [f"{shell}/loader", "--library-path", shell, f"{shell}/sh", "-c"],
            "args": [f'printf %s "$PYTHONPATH" > {entries}'],
            # What the image preloads was not built for this shell's C library.
            "env": [*own, {"name": "LD_PRELOAD", "value": ""}],
            "volumeMounts": [VOLUME],
        }
    value = ":".join(filter(None, [f"{folder}/first", entries]))
    return {"name": "PYTHONPATH", "value": value}, recorder
