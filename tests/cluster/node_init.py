"""The first process in the node's namespaces. Only tests.cluster.node starts it."""

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from tests.cluster import debian
from tests.cluster.images import PAUSE
from tests.cluster.node import CGROUPS, READY, STATE, hierarchies
from tests.support.control_plane import SERVICES, ControlPlane, eventually
from tests.support.programs import program

NAME = "node0"
IP = "10.200.0.1"
PODS = "10.200.0.0/24"
CONTAINERD = Path("/run/containerd/containerd.sock")
# The kubelet sets these for the whole host, so it is handed copies.
HOST_WIDE = [
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxbytes",
    "kernel/keys/root_maxkeys",
    "vm/overcommit_memory",
    "vm/panic_on_oom",
]


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def write(name: str, content: object) -> Path:
    file = STATE / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    return file


def set_up_mounts() -> None:
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    for folder in ("var/lib", "var/log"):
        (STATE / folder).mkdir(parents=True)
        run("mount", "--bind", STATE / folder, f"/{folder}")
    Path("/var/lib/kuberefit-volume").mkdir()  # For volume.yaml.
    run("mount", "-t", "sysfs", "-o", "nosuid", "sysfs", "/sys")
    run("mount", "-o", "remount,bind,ro", "/sys")
    run("mount", "-t", "tmpfs", "tmpfs", CGROUPS)
    for controllers, folder, _ in hierarchies():
        options = f"none,{controllers}" if "name=" in controllers else controllers
        kind = ["-t", "cgroup", "-o", options] if controllers else ["-t", "cgroup2"]
        (CGROUPS / folder).mkdir()
        run("mount", *kind, "cgroup", CGROUPS / folder)
    # Of /proc/sys only net/ stays writable, and that belongs to our network namespace.
    for folder in ("/proc/sys", "/proc/sys/net"):
        run("mount", "--bind", folder, folder)
    run("mount", "-o", "remount,bind,ro", "/proc/sys")
    for name in HOST_WIDE:
        setting = Path("/proc/sys", name)
        run("mount", "--bind", write(f"sysctl/{name}", setting.read_text()), setting)
    # The kubelet wants this. unshare cut our mounts off from the host's, and they stay so.
    run("mount", "--make-rshared", "/")


def set_up_network() -> None:
    socket.sethostname(NAME)
    for step in (
        "link set lo up",
        "link add cni0 address 02:00:00:00:00:01 type bridge",
        f"address add {IP}/24 dev cni0",
        "link set cni0 up",
        f"route add {SERVICES} dev cni0",
    ):
        run("ip", *step.split())
    for name in ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables"):
        Path("/proc/sys/net", name).write_text("1")
    (STATE / "bin").mkdir()
    for family in ("iptables", "ip6tables"):
        for name in (family, f"{family}-save", f"{family}-restore"):
            (STATE / "bin" / name).symlink_to(debian.UNPACKED / "usr/sbin/xtables-nft-multi")
    os.environ["PATH"] = f"{STATE / 'bin'}:{os.environ['PATH']}"
    addresses = {"type": "host-local", "subnet": PODS, "gateway": IP, "routes": [{"dst": SERVICES}]}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True}
    plugins = [bridge | {"ipam": addresses}]
    write("cni/10.conflist", {"cniVersion": "1.0.0", "name": NAME, "plugins": plugins})


def start_containerd(plane: ControlPlane, images: list[str]) -> None:
    config = f"""
        version = 2
        [plugins."io.containerd.internal.v1.opt"]
        path = "{STATE / "opt"}"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = {{bin_dir = "{debian.UNPACKED / "usr/lib/cni"}", conf_dir = "{STATE / "cni"}"}}
    """
    plane.start("containerd", f"--config={write('containerd.toml', config)}")
    eventually(CONTAINERD.exists, "containerd")
    for image in images:
        run("ctr", "--namespace=k8s.io", "images", "import", image)


def start_node(plane: ControlPlane) -> None:
    kubeconfig = f"--kubeconfig={plane.kubeconfig}"
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": IP,
        # Nothing outside the node's network namespace can reach it.
        "authentication": {"anonymous": {"enabled": True}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": f"unix://{CONTAINERD}",
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "resolvConf": "",
        "clusterDNS": [IP],
        "clusterDomain": "cluster.local",
        "volumePluginDir": str(STATE / "flex"),
        # An image cannot be pulled again, and the disk is not the node's alone.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    }
    plane.start(program("kube-scheduler"), kubeconfig, "--leader-elect=false", "--secure-port=0")
    config = f"--config={write('kubelet.json', kubelet)}"
    plane.start(program("kubelet"), kubeconfig, config, f"--node-ip={IP}")
    untuned = ["--conntrack-max-per-core=0", "--oom-score-adj=0"]
    plane.start(program("kube-proxy"), kubeconfig, f"--cluster-cidr={PODS}", *untuned)
    zone = (
        f"cluster.local {{\nbind {IP}\nkubernetes {{\nkubeconfig {plane.kubeconfig} test\n}}\n}}\n"
    )
    plane.start(program("coredns"), f"-conf={write('Corefile', zone)}")

    def is_ready() -> bool:
        node = plane.api.find(f"/api/v1/nodes/{NAME}")
        states = {c["type"]: c["status"] for c in node["status"]["conditions"]} if node else {}
        return states.get("Ready") == "True" and not node["spec"].get("taints")

    eventually(is_ready, "the kubelet")


def reap_orphans() -> None:
    while True:
        os.wait()


if __name__ == "__main__":
    assert os.getpid() == 1, "This would change the host."
    set_up_mounts()
    set_up_network()
    with ControlPlane(STATE, IP) as plane:
        plane.start_controllers()
        start_containerd(plane, sys.argv[1:])
        start_node(plane)
        threading.Thread(target=reap_orphans, daemon=True).start()
        READY.touch()
        sys.stdin.read()
