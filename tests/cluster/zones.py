"""Looks at what passes between the two built-in nodes, and between their pods."""

import json
import re
import sys
from contextlib import contextmanager

import pytest

from tests.cluster import images
from tests.cluster.node import FIRST, NODES, SECOND, on_first_node
from tests.support.control_plane import eventually

ASK = """
import http.client, sys
(engine := http.client.HTTPConnection(sys.argv[1], 8000)).request("GET", "/")
print(engine.getresponse().read().decode())
"""
# Prints the ports, among HOST:PORT arguments, that take a connection within a second.
REACH = """
import socket, sys
from concurrent.futures import ThreadPoolExecutor
def reach(target):
    try:
        socket.create_connection(target.split(":"), 1).close()
        print(target + " ", end="", flush=True)
    except OSError:
        pass
list(ThreadPoolExecutor(64).map(reach, sys.argv[1:]))
"""


def require(cluster):
    if not cluster.prefix:
        pytest.skip("Only the built-in nodes can be looked into and cut apart.")


@contextmanager
def only_on(cluster, node):
    """Have new pods go to that node, and afterwards to either."""
    cluster.kubectl("cordon", *(each.name for each in NODES))
    cluster.kubectl("uncordon", node.name)
    yield
    cluster.kubectl("uncordon", *(each.name for each in NODES))


def pods_on(example, node, selector):
    pods = example.get("pods", "-l", selector, f"--field-selector=spec.nodeName={node.name}")
    return [pod["status"]["podIP"] for pod in pods["items"]]


def version_at(cluster, ip):
    return json.loads(cluster.run(sys.executable, "-c", ASK, ip))["version"]


@contextmanager
def counting(cluster, example):
    """Yield a function that gives the bytes which the job's ranks' pods sent across meanwhile."""
    near, far = (",".join(pods_on(example, n, "app in (trainer,engine)")) for n in (FIRST, SECOND))
    assert near.count(",") == 2 and far.count(",") == 1
    for command in (
        "add table ip crossing",
        "add chain ip crossing across { type filter hook forward priority 0 ; }",
        f"add rule ip crossing across ip saddr {{ {near} }} ip daddr {{ {far} }} counter",
    ):
        on_first_node(cluster, f"nft {command}")
    yield lambda: int(re.search(r"bytes (\d+)", counted)[1])
    counted = on_first_node(cluster, "nft list table ip crossing")
    on_first_node(cluster, "nft delete table ip crossing")


def check_an_outsider_reaches_nothing(example):
    """Of the ports that the job's pods listen on, and that one of those pods does reach."""
    targets = set()
    for pod in example.get("pods", "-l", "kuberefit.dev/job")["items"]:
        tables = "cat /proc/net/tcp /proc/net/tcp6 2>/dev/null; true"
        listed = example.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", tables)
        ports = re.findall(r":(\w{4}) 0+:0000 0A", listed)
        targets |= {f"{pod['status']['podIP']}:{int(port, 16)}" for port in ports}

    def reached(where, *more):
        return set(
            example.kubectl("exec", where, "--", "python", "-c", REACH, *targets, *more).split()
        )

    inside = reached("deployment/trainer")
    # Each engine has its own port, its sidecar's for probes, and its sidecar's for weights.
    assert len(inside) >= 4 * 3 + 2
    context = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    context |= {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    image = f"localhost/kuberefit-agent:{images.VERSION}"
    container = {"name": "outsider", "image": image, "command": ["sleep", "600"]}
    spec = {"containers": [container | {"securityContext": context}]}
    overrides = json.dumps({"spec": spec | {"terminationGracePeriodSeconds": 0}})
    example.kubectl("run", "outsider", f"--image={image}", f"--overrides={overrides}")
    example.kubectl("wait", "pod/outsider", "--for=condition=Ready", "--timeout=120s")
    dns = f"{FIRST.ip}:53"
    assert reached("outsider", dns) == {dns}
    example.kubectl("label", "pod/outsider", "app=rollout")
    served = {each for each in inside if each.endswith(":8000")}
    eventually(lambda: reached("outsider") == served, "a client to reach the engines")
    example.kubectl("delete", "pod/outsider")
