"""When the plugin takes part, who then installs, and who may use vLLM's dev routes."""

import asyncio
import socket
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

import kuberefit
from kuberefit.agent import connection
from kuberefit.engines import middleware, server, vllm_server
from kuberefit.engines.server import Server
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access, new_token, weakened
from kuberefit.net.protocol import agents_install, control_socket, follows_the_job
from kuberefit.v1.fleet_pb2 import Policy

SERVE = "/venv/bin/vllm serve model"


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBEREFIT_SERVER", "")
    monkeypatch.delenv("KUBEREFIT_RENDEZVOUS", raising=False)
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.1)
    for module in (server, connection):
        monkeypatch.setattr(module, "DEFAULT_SOCKET", tmp_path / "pod/agent.sock")


@pytest.fixture
def sidecar():
    server.DEFAULT_SOCKET.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(server.DEFAULT_SOCKET))
        listener.listen()
        yield


@pytest.fixture
def start(monkeypatch):
    """Reads vLLM's arguments, and returns its backend."""

    def start(command=SERVE, backend=None, dev_mode=False, **flags):
        for name, members in {
            "vllm": {
                "__version__": "0.35.0",
                "envs": SimpleNamespace(VLLM_SERVER_DEV_MODE=dev_mode),
            },
            "vllm.config": {"WeightTransferConfig": SimpleNamespace},
        }.items():
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            vars(module).update(members)
        monkeypatch.setattr(sys, "argv", command.split())
        arguments = SimpleNamespace(
            weight_transfer_config=backend and SimpleNamespace(backend=backend),
            data_parallel_size=2,
            data_parallel_external_lb=False,
            data_parallel_hybrid_lb=False,
            data_parallel_rank=flags.get("rank"),
            data_parallel_start_rank=None,
            _kuberefit_flags=SimpleNamespace(port=8001, **flags),
        )
        with server.ending_a_command(command == SERVE):
            vllm_server._configure(arguments)
        return getattr(arguments.weight_transfer_config, "backend", None)

    return start


def test_with_no_job_it_stays_out_of_the_way(start):
    assert (start(), Server.inherited()) == (None, None)


@pytest.mark.parametrize(
    ("command", "backend"),
    [(SERVE, "nccl"), ("train.py serve", None), ("/ray/default_worker.py", None)],
)
def test_it_leaves_another_backend_and_a_programs_own_engine(start, sidecar, command, backend):
    start()
    assert (start(command, backend), Server.inherited()) == (backend, None)


@pytest.mark.parametrize(
    "command",
    [SERVE, "/lib/vllm/entrypoints/openai/api_server.py", "/vllm/entrypoints/cli/main.py serve"],
)
def test_beside_a_sidecar_it_switches_itself_on(start, sidecar, command):
    assert start(command) == "kuberefit"
    name, control = Server.inherited()
    assert name == f"{socket.gethostname()}-8001"
    assert Path(control_socket(control)).parent == server.DEFAULT_SOCKET.parent


@pytest.mark.parametrize("backend", [None, "kuberefit"])
@pytest.mark.parametrize("dev_mode", [False, True])
def test_only_a_server_that_is_set_up_for_it_is_left_to_a_caller(start, sidecar, backend, dev_mode):
    start(SERVE, backend, dev_mode)
    follows = follows_the_job(Server.inherited().control)
    assert agents_install(Policy(engine="custom"), follows) != bool(backend and dev_mode)
    assert agents_install(Policy(engine="vllm"), follows)
    assert not agents_install(Policy(engine="vllm", manual_install=True), follows)


@pytest.mark.parametrize("flags", [{"grpc": True}, {"rank": 1}])
def test_a_server_that_could_not_follow_is_refused_and_not_left_stale(start, sidecar, flags):
    with pytest.raises(SystemExit, match=r"cannot follow a job\. To install by hand"):
        start(**flags)
    assert start(SERVE, "kuberefit", dev_mode=True, **flags) == "kuberefit"


def test_a_missing_or_dead_rendezvous_ends_the_command_with_one_line(start, tmp_path, monkeypatch):
    def line(backend=None):
        with pytest.raises(SystemExit, match=r"^kuberefit: [^\n]*$") as caught:
            start(SERVE, backend)
        return str(caught.value)

    assert "There is no rendezvous" in line("kuberefit")
    monkeypatch.setenv("KUBEREFIT_RENDEZVOUS", f"unix://{tmp_path}/none")
    assert "is unreachable" in line()
    monkeypatch.setenv("KUBEREFIT_RENDEZVOUS", str(file := tmp_path / "job.address"))
    assert "KUBEREFIT_RENDEZVOUS is not a rendezvous address" in line()
    with kuberefit.Rendezvous() as rendezvous:
        file.write_text(rendezvous.address)
        assert start() == "kuberefit"
        assert Path(control_socket(Server.inherited().control)).parent.stat().st_mode & 0o77 == 0
    address = Address.read(file)
    assert address.target in (said := line()) and address.token not in said


def test_dev_routes_admit_this_host_and_whoever_may_publish(monkeypatch):
    def admits(client, shown=None, path="/root/pause/"):
        async def app(*_):
            calls.append("app")

        async def send(message):
            calls.append(message.get("status"))

        calls, headers = [], [(b"authorization", f"Bearer {shown}".encode())] if shown else []
        scope = {"type": "http", "path": path, "headers": headers, "server": ("10.0.0.1", 8000)}
        asyncio.run(middleware.PrivateDevRoutes(app)(scope | {"client": (client, 1)}, None, send))
        assert calls[0] in ("app", 403)
        return calls == ["app"]

    job = Address("127.0.0.1", 1, new_token())
    monkeypatch.setenv("KUBEREFIT_RENDEZVOUS", job.limited_to(Access.READ).reveal())
    monkeypatch.setattr(middleware, "_dev_paths", lambda: ("/pause",))
    assert admits("127.0.0.1") and admits("10.0.0.1") and admits("10.0.0.2", path="/health")
    publish, read = (weakened(job.token, access) for access in (Access.PUBLISH, Access.READ))
    for shown in (job.token, publish, job.limited_to(Access.PUBLISH).reveal()):
        assert admits("10.0.0.2", shown)
    for shown in (None, read, read.replace("read", "publish"), new_token(), "short", "://"):
        assert not admits("10.0.0.2", shown)
