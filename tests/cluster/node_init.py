"""The first process in a node's namespaces. Only tests.cluster.node starts it."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from kuberefit.net.kube import Api
from tests.cluster import debian, policies
from tests.cluster.images import PAUSE
from tests.cluster.node import ALL_PODS, CGROUPS, FIRST, LINK, SECOND, SHARED, Node, hierarchies
from tests.support.control_plane import SERVICES, ControlPlane, Programs, eventually
from tests.support.programs import program

NODE = Node(int(sys.argv[1]))
NAME, IP, PODS, STATE = NODE.name, NODE.ip, NODE.pods, NODE.state
KUBECONFIG = FIRST.state / "kubeconfig"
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
        (STATE / folder).mkdir(parents=True, exist_ok=True)
        run("mount", "--bind", STATE / folder, f"/{folder}")
    Path("/var/lib/shared").mkdir()
    run("mount", "--bind", SHARED, "/var/lib/shared")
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
        f"link add cni0 address 02:00:00:00:0{NODE.number}:01 type bridge",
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
    routes = [{"dst": SERVICES}, {"dst": ALL_PODS}]
    addresses = {"type": "host-local", "subnet": PODS, "gateway": IP, "routes": routes}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True}
    plugins = [bridge | {"ipam": addresses}]
    write("cni/10.conflist", {"cniVersion": "1.0.0", "name": NAME, "plugins": plugins})


def join_the_first_node() -> None:
    (STATE / "isolated").touch()
    eventually(lambda: LINK in dict(socket.if_nameindex()).values(), "the cable")
    run("ip", "link", "set", LINK, "up")
    run("ip", *f"route add {FIRST.pods} via {FIRST.ip} dev {LINK} onlink src {IP}".split())


def import_images(images: list[str]) -> None:
    """Unpack them once. The second node gets hard links to the layers, and its own databases."""
    with Programs(STATE) as programs:
        start_containerd(programs)
        for image in images:
            run("ctr", "--namespace=k8s.io", "images", "import", image)
    CONTAINERD.unlink()
    (theirs := SECOND.state / "var/lib").mkdir(parents=True)
    run("cp", "--archive", "--link", STATE / "var/lib/containerd", theirs)
    for database in theirs.glob("containerd/*/*.db"):
        content = database.read_bytes()
        database.unlink()
        database.write_bytes(content)


def start_containerd(programs: Programs) -> None:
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
    programs.start("containerd", f"--config={write('containerd.toml', config)}")
    eventually(CONTAINERD.exists, "containerd")


def start_cluster_services(programs: Programs) -> None:
    alone = ["--leader-elect=false", "--secure-port=0"]
    programs.start(program("kube-scheduler"), f"--kubeconfig={KUBECONFIG}", *alone)
    zone = f"cluster.local {{\nbind {IP}\nkubernetes {{\nkubeconfig {KUBECONFIG} test\n}}\n}}\n"
    programs.start(program("coredns"), f"-conf={write('Corefile', zone)}")


def start_node(programs: Programs, api: Api) -> None:
    kubeconfig = f"--kubeconfig={KUBECONFIG}"
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": IP,
        # Nothing outside the nodes' network namespaces can reach it.
        "authentication": {"anonymous": {"enabled": True}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": f"unix://{CONTAINERD}",
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "resolvConf": "",
        "clusterDNS": [FIRST.ip],
        "clusterDomain": "cluster.local",
        "volumePluginDir": str(STATE / "flex"),
        # An image cannot be pulled again, and the disk is not the node's alone.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    }
    config = f"--config={write('kubelet.json', kubelet)}"
    zone = f"--node-labels=topology.kubernetes.io/zone={'ab'[NODE.number]}"
    programs.start(program("kubelet"), kubeconfig, config, f"--node-ip={IP}", zone)
    untuned = ["--conntrack-max-per-core=0", "--oom-score-adj=0"]
    programs.start(program("kube-proxy"), kubeconfig, f"--cluster-cidr={ALL_PODS}", *untuned)

    def is_ready() -> bool:
        node = api.find(f"/api/v1/nodes/{NAME}")
        states = {c["type"]: c["status"] for c in node["status"]["conditions"]} if node else {}
        return states.get("Ready") == "True" and not node["spec"].get("taints")

    eventually(is_ready, "the kubelet")


def reap_orphans() -> None:
    while True:
        os.wait()


def main() -> None:
    assert os.getpid() == 1, "This would change the host."
    set_up_mounts()
    set_up_network()
    with ExitStack() as stack:
        programs = stack.enter_context(Programs(STATE))
        if NODE == FIRST:
            stack.enter_context(ControlPlane(STATE, IP)).start_controllers()
            start_cluster_services(programs)
            import_images(sys.argv[2:])
        else:
            join_the_first_node()
        start_containerd(programs)
        api = Api.from_kubeconfig(str(KUBECONFIG))
        start_node(programs, api)
        policies.enforce(api, NAME)
        (STATE / "ready").touch()
        threading.Thread(target=reap_orphans, daemon=True).start()
        sys.stdin.read()


if __name__ == "__main__":
    main()
