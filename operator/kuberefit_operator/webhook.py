"""Answers the API server's admission reviews of new pods, with a patch that adds the sidecar.

A pod can be reviewed twice, if a later webhook changes it. The second patch must add nothing twice,
and keep that webhook's changes. The sidecar is of the release that the job runs, which may be
earlier than the operator's, so it gets only the flags and probes that this release knows.
"""

import base64
import json
import zlib

from kuberefit.agent.trigger import CREDENTIALS
from kuberefit.errors import RefitError
from kuberefit.net.kube import Api, ApiError, Json, job_path, path
from kuberefit_operator import library, metrics, names, schedulers
from kuberefit_operator.children import IMAGE_USER, address_volume, field, fitted, probe, restricted
from kuberefit_operator.job import DEFAULT_GRACE_SECONDS, RefitJob
from kuberefit_operator.release import Release, recorded_in, release_of
from kuberefit_operator.settings import Settings

NO_SUCH_JOB = "which does not exist in namespace"


def review(body: Json, api: Api, settings: Settings) -> Json:
    request = body["request"]
    response = _decide(request, api, settings)
    metrics.ADMISSIONS.labels("allowed" if response["allowed"] else "refused").inc()
    return {
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": {"uid": request["uid"], **response},
    }


def _decide(request: Json, api: Api, settings: Settings) -> Json:
    pod, namespace = request["object"], request["namespace"]
    name = pod["metadata"]["labels"][names.JOB_LABEL]
    try:
        # Not from the watch, which may lag when a job and its pods are applied together.
        body = api.find(job_path(namespace, name)) if name else None
        job = RefitJob.parse(body) if body else None
        running = _running_release(api, job) if job else None
        awaited = schedulers.is_awaited(pod, namespace, api)
    except ApiError as error:
        return _refuse(503, f"cannot read RefitJob {name!r}: {error}")
    if not job or job.deleting:
        return _refuse(
            403, f"the label {names.JOB_LABEL} names RefitJob {name!r}, {NO_SUCH_JOB} {namespace!r}"
        )
    try:
        release = release_of(job, running, settings)
    except RefitError as error:
        return _refuse(403, str(error))
    response: Json = {"allowed": True, "warnings": warnings(pod)}
    if patch := inject(pod, job, release, settings, request["uid"], awaited):
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        response |= {"patchType": "JSONPatch", "patch": encoded}
    return response


def _running_release(api: Api, job: RefitJob) -> Release | None:
    live = api.find(path("apps/v1", "deployments", job.namespace, names.child(job.name)))
    owners = live["metadata"].get("ownerReferences", ()) if live else ()
    return recorded_in(live) if live and any(each["uid"] == job.uid for each in owners) else None


def _refuse(code: int, message: str) -> Json:
    return {"allowed": False, "status": {"code": code, "message": message}}


# Ranks look for the agent's socket here, so they need no setting.
SHARED: Json = {"name": "kuberefit", "mountPath": "/run/kuberefit"}
TOKEN = {"name": "kuberefit-token", "mountPath": str(CREDENTIALS), "readOnly": True}
ADDRESS = {"name": "kuberefit-address", "mountPath": f"{CREDENTIALS}-address", "readOnly": True}
HOST_PORTS = range(20000, 30000)


def inject(
    pod: Json,
    job: RefitJob,
    release: Release,
    settings: Settings,
    request_id: str,
    awaited: bool = False,
) -> list[Json]:
    """Return a JSON patch. What the pod has chosen, by name or by mount path, stays.

    The API server calls again if a later webhook has changed the pod. `awaited` is as in
    `schedulers.is_awaited`.
    """
    spec, annotations = pod["spec"], pod["metadata"].get("annotations") or {}
    inits = spec.get("initContainers") or []
    everything = [*inits, *spec["containers"]]
    has_sidecar = any(container.get("name") == names.SIDECAR for container in everything)
    ours = next((each for each in inits if each["name"] == names.SIDECAR), None)
    if has_sidecar and not (ours and names.INJECTED in annotations):
        return []
    only_reads = release.has_roles and not job.may_publish(pod["metadata"]["labels"])
    key = names.READ_ADDRESS if only_reads else names.PUBLISH_ADDRESS
    address = address_volume(str(ADDRESS["name"]), job, key)
    volumes: list[Json] = [
        {"name": SHARED["name"], "emptyDir": {"medium": "Memory", "sizeLimit": job.shared_memory}},
        {"name": TOKEN["name"], "secret": {"secretName": names.token_secret(job.name)}},
        address,
    ]
    port = ours["ports"][0]["containerPort"] if ours else _port(spec, everything, request_id)
    sidecar, patch = _sidecar(pod, job, release, settings, port, awaited), []
    if ours:
        patch = _follow_role(spec, ours, sidecar, address)
        # The library's containers take theirs from these, which a quota may have lowered.
        sidecar["resources"] = ours["resources"]
    elif schedulers.has_a_quota(pod):
        sidecar["resources"], patch = schedulers.within_quota(pod, sidecar["resources"])
    engines = _engines_needing_library(pod, job, release)
    first: list[Json] = []
    if engines:
        volumes.append({"name": names.LIBRARY, "emptyDir": {}})
        first, changes = _library(spec, engines, sidecar, settings)
        patch += changes
    patch += [
        *_append("/spec", spec, "volumes", volumes),
        *_append("/spec", spec, "imagePullSecrets", settings.pull_secrets),
        # Last, so that a mesh's proxy is up before it, and no init container waits for it.
        *_append("/spec", spec, "initContainers", [*first, sidecar]),
    ]
    if not ours:
        marked = annotations | {names.INJECTED: "true"}
        patch.append({"op": "add", "path": "/metadata/annotations", "value": marked})
    # The kubelet ends the sidecar with this, while it may still be handing over the last version.
    grace = "terminationGracePeriodSeconds"
    if _trains(pod, job) and spec.get(grace, DEFAULT_GRACE_SECONDS) == DEFAULT_GRACE_SECONDS:
        patch.append({"op": "add", "path": f"/spec/{grace}", "value": job.grace_seconds})
    for index, container in enumerate(spec["containers"]):
        mounts = [SHARED, library.VOLUME | {"readOnly": True}] if container in engines else [SHARED]
        patch += _append(
            f"/spec/containers/{index}", container, "volumeMounts", mounts, "mountPath"
        )
    return patch


def _follow_role(spec: Json, old: Json, new: Json, address: Json) -> list[Json]:
    """Return a patch of what depends on the pod's labels. Other webhooks' changes stay."""
    if old["args"] == new["args"] and _devices(old["resources"]) == _devices(new["resources"]):
        changes = {}
    else:
        resources = {
            kind: {name: amount for name, amount in amounts.items() if "/" not in name}
            for kind, amounts in old["resources"].items()
            if kind in ("requests", "limits")
        }
        resources["limits"] = resources.get("limits", {}) | _devices(new["resources"])
        at = f"/spec/initContainers/{spec['initContainers'].index(old)}"
        changes = {f"{at}/args": new["args"], f"{at}/resources": old["resources"] | resources}
    for index, volume in enumerate(spec["volumes"]):
        items = volume.get("secret", {}).get("items")
        if volume["name"] == address["name"] and items != address["secret"]["items"]:
            changes[f"/spec/volumes/{index}"] = address
    return [{"op": "replace", "path": at, "value": value} for at, value in changes.items()]


def _devices(resources: Json) -> Json:
    limits = resources.get("limits", {})
    return {name: str(amount) for name, amount in limits.items() if "/" in name}


def _engines_needing_library(pod: Json, job: RefitJob, release: Release) -> list[Json]:
    has_it = any(each["name"] == names.LIBRARY for each in pod["spec"].get("volumes") or ())
    wanted = job.inject_library and job.may_serve(pod["metadata"]["labels"]) and not has_it
    return library.engines(pod) if wanted and release.brings_its_library else []


def _library(
    spec: Json, engines: list[Json], sidecar: Json, settings: Settings
) -> tuple[list[Json], list[Json]]:
    """Return the init containers that bring the library, and a patch of the engines' variables."""
    # A quota may insist on these. They add nothing to the pod's, as the sidecar starts later.
    resources = {
        kind: {name: amounts[name] for name in ("cpu", "memory") if name in amounts}
        for kind, amounts in sidecar["resources"].items()
        if kind in ("requests", "limits")
    }
    copier = {
        "name": names.LIBRARY,
        "image": sidecar["image"],
        "imagePullPolicy": settings.pull_policy,
        "args": ["library", library.VOLUME["mountPath"]],
        "securityContext": _unprivileged(spec),
        "volumeMounts": [library.VOLUME],
    }
    containers, patch = [copier], []
    for engine in engines:
        index = spec["containers"].index(engine)
        variable, recorder = library.python_path(engine, index)
        containers += [recorder] if recorder else []
        at, env = f"/spec/containers/{index}", engine.get("env") or ()
        # In its place, since variables may refer to those before them.
        for position in [n for n, each in enumerate(env) if each["name"] == variable["name"]][-1:]:
            patch.append({"op": "replace", "path": f"{at}/env/{position}", "value": variable})
        patch += _append(at, engine, "env", [variable])
    return [each | {"resources": resources} for each in containers], patch


def _trains(pod: Json, job: RefitJob) -> bool:
    """Tell whether it is a trainer's pod. With no selectors, that is one which can finish.

    An engine whose first process ignores SIGTERM would take all of a trainer's grace period to go.
    """
    finishes = pod["spec"].get("restartPolicy", "Always") != "Always"
    return job.may_publish(pod["metadata"]["labels"]) and bool(
        job.trainers or job.engines or finishes
    )


def warnings(pod: Json) -> list[str]:
    spec = pod["spec"]
    policy = spec.get("dnsPolicy", "ClusterFirst")
    if policy == "Default" or (spec.get("hostNetwork") and policy == "ClusterFirst"):
        return [
            "kuberefit finds its rendezvous by cluster DNS: set dnsPolicy: ClusterFirstWithHostNet"
        ]
    return []


def _append(at: str, parent: Json, name: str, items: list[Json], key: str = "name") -> list[Json]:
    present = {each.get(key) for each in parent.get(name) or ()}
    items = [each for each in items if each[key] not in present]
    if items and not present:
        return [{"op": "add", "path": f"{at}/{name}", "value": items}]
    return [{"op": "add", "path": f"{at}/{name}/-", "value": each} for each in items]


def _port(spec: Json, containers: list[Json], request_id: str) -> int:
    port = names.HTTP_PORT
    if spec.get("hostNetwork"):
        # Pods on one node then share its ports. The scheduler parts any two that draw the same.
        port = HOST_PORTS[zlib.crc32(request_id.encode()) % len(HOST_PORTS)]
    taken = {each.get("containerPort") for c in containers for each in c.get("ports") or ()}
    while port in taken:
        port += 1
    return port


def _sidecar(
    pod: Json, job: RefitJob, release: Release, settings: Settings, port: int, awaited: bool
) -> Json:
    role = job.role(pod["metadata"]["labels"])
    env = [
        # A variable and not a flag, so that commands run in this container find it too.
        {"name": "KUBEREFIT_RENDEZVOUS_FILE", "value": f"{ADDRESS['mountPath']}/address"},
        field("POD_NAME", "metadata.name"),
        field("POD_IP", "status.podIP"),
    ]
    args = [
        "agent",
        f"--job={job}",
        f"--role={role}",
        f"--socket={SHARED['mountPath']}/agent.sock",
        "--pod=$(POD_NAME)",
        "--http-host=$(POD_IP)",
        f"--http-port={port}",
        f"--log-format={settings.log_format}",
    ]
    if job.replica_label:
        # Read when the pod starts, since another webhook may add the label after this one.
        env.append(field("REPLICA", f"metadata.labels['{job.replica_label}']"))
        args.append("--replica=$(REPLICA)")
    network = job.network(pod["metadata"]["labels"])
    if network.interface:
        args.append(f"--interface={network.interface}")
    args += schedulers.flags(pod, role, awaited) if release.fits_schedulers else []
    resources = _resources(job, settings)
    if devices := settings.agent_devices if network.devices is None else network.devices:
        resources = resources | {"limits": {**devices, **resources.get("limits", {})}}
    return {
        "name": names.SIDECAR,
        "image": job.agent_image or release.agent_image,
        "imagePullPolicy": settings.pull_policy,
        "restartPolicy": "Always",
        "args": args,
        "env": [*env, *settings.agent_env],
        "ports": [{"name": names.HTTP_PORT_NAME, "containerPort": port}],
        **_health_probes(pod, release, port),
        # A native sidecar's readiness is part of the pod's, so this is the gate.
        "readinessProbe": probe("/readyz", port, period=1, failures=1),
        "resources": resources,
        "securityContext": _security_context(pod["spec"], settings),
        "volumeMounts": [SHARED, TOKEN, ADDRESS],
    }


def _health_probes(pod: Json, release: Release, port: int) -> Json:
    """Leave out a startup probe if the ranks can do without. Some kubelets mishandle a sidecar's.

    With one, a sidecar's early crash or a kubelet's restart can keep the other containers down.
    """
    alive = probe("/healthz", port, period=10, failures=12)
    if not release.fits_schedulers:
        started = probe("/healthz", port, period=1, failures=300)
        return {"startupProbe": started, "livenessProbe": alive}
    if schedulers.counts_restarts(pod):
        return {}  # The agent's supervisor probes it.
    return {"livenessProbe": alive | {"initialDelaySeconds": 180}}


def _resources(job: RefitJob, settings: Settings) -> Json:
    return fitted(settings.agent_resources) if job.agent_resources is None else job.agent_resources


def _security_context(spec: Json, settings: Settings) -> Json:
    if settings.agent_ipc_lock:
        # Container runtimes give an added capability only to root.
        capabilities = {"drop": ["ALL"], "add": ["IPC_LOCK"]}
        return restricted() | {"runAsNonRoot": False, "runAsUser": 0, "capabilities": capabilities}
    return _unprivileged(spec)


def _unprivileged(spec: Json) -> Json:
    context = restricted()
    if (spec.get("securityContext") or {}).get("runAsUser") == 0:
        return context | {"runAsUser": IMAGE_USER}
    return context
