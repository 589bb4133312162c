"""Enforces the cluster's NetworkPolicies on one node, with nftables.

It is a stand-in for a network plugin. So it tests the project's selectors and ports, and nothing
of Calico or Cilium. It knows only incoming traffic and numbered ports. As the API requires, a pod's
own node always reaches it: that traffic is not forwarded.
"""

import subprocess
import threading
import time
from contextlib import suppress

from kuberefit.net.kube import Api, ApiError, Json
from kuberefit_operator.job import Selector

PODS, POLICIES = "/api/v1/pods", "/apis/networking.k8s.io/v1/networkpolicies"


def enforce(api: Api, node: str) -> None:
    """Follow the pods and the policies, on threads of its own."""
    changed = threading.Event()

    def watch(where: str) -> None:
        while True:
            with suppress(ApiError):
                for _ in api.watch(where, 20, 25):
                    changed.set()
            time.sleep(0.2)

    def apply() -> None:
        applied = ""
        while changed.wait():
            changed.clear()
            try:
                lists = [api.get(each)["items"] for each in (PODS, POLICIES, "/api/v1/namespaces")]
            except ApiError:
                changed.set()
            else:
                if (text := rules(node, *lists)) != applied:
                    subprocess.run(
                        ["nft", "-f", "-"], input=(applied := text), text=True, check=True
                    )
            time.sleep(0.2)

    for work, arguments in ((watch, [PODS]), (watch, [POLICIES]), (apply, [])):
        threading.Thread(target=work, args=arguments, daemon=True).start()


def rules(node: str, pods: list[Json], policies: list[Json], namespaces: list[Json]) -> str:
    running = (each for each in pods if each["status"].get("phase") in ("Pending", "Running"))
    pods = [each for each in running if each["status"].get("podIP")]
    labels = {each["metadata"]["name"]: each["metadata"]["labels"] for each in namespaces}
    lines = ["ct state established,related accept"]
    for pod in (each for each in pods if each["spec"]["nodeName"] == node):
        own, to = pod["metadata"]["namespace"], f"ip daddr {pod['status']['podIP']}"
        specs = [each["spec"] for each in policies if each["metadata"]["namespace"] == own]
        specs = [spec for spec in specs if _matches(spec["podSelector"], _labels(pod))]
        assert all(spec["policyTypes"] == ["Ingress"] for spec in specs)
        for rule in (rule for spec in specs for rule in spec.get("ingress", ())):
            peers = [
                a for peer in rule.get("from", ()) for a in _addresses(peer, own, pods, labels)
            ]
            sources = [f"ip saddr {each}" for each in peers] if rule.get("from") else [""]
            ports = [f"{p['protocol'].lower()} dport {p['port']}" for p in rule.get("ports", ())]
            lines += (
                f"{to} {source} {port} accept" for source in sources for port in ports or [""]
            )
        lines += [f"{to} drop"] if specs else []
    chain = "\n".join(["type filter hook forward priority 0", *lines])
    table = "table ip policies"
    return f"{table}\ndelete {table}\n{table} {{\nchain incoming {{\n{chain}\n}}\n}}\n"


def _addresses(peer: Json, own: str, pods: list[Json], namespaces: dict[str, Json]) -> list[str]:
    if "ipBlock" in peer:
        assert "except" not in peer["ipBlock"]
        return [peer["ipBlock"]["cidr"]]

    def is_near(name: str) -> bool:
        wanted = peer.get("namespaceSelector")
        return name == own if wanted is None else _matches(wanted, namespaces.get(name, {}))

    return [
        pod["status"]["podIP"]
        for pod in pods
        if is_near(pod["metadata"]["namespace"])
        and _matches(peer.get("podSelector", {}), _labels(pod))
    ]


def _labels(pod: Json) -> Json:
    return pod["metadata"].get("labels", {})


def _matches(selector: Json, labels: Json) -> bool:
    return all(each.matches(labels) for each in Selector.parse(selector).requirements)
