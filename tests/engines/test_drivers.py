"""TensorRT-LLM's driver against a scripted HTTP server."""

import hmac
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kuberefit.agent.drivers import make
from kuberefit.errors import InstallFailed, RefitError, Unreachable
from kuberefit.v1.fleet_pb2 import Commit, Policy

SEVEN = Commit(version=7)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.routes.append(self.path)
        self.server.bodies[self.path] = json.loads(body or "null")
        self.server.last_request = self.headers, body
        status, answer = self.server.answers.get(self.path, (200, {}))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def engine():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.routes, server.bodies, server.answers = [], {}, {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("policy", "drain"),
    [
        (Policy(), True),
        (Policy(keep_cache=True), False),
        (Policy(keep_cache=True, in_flight="Wait"), True),
    ],
)
def test_trtllm_keeps_requests_going_only_with_its_cache(engine, policy, drain):
    make("trtllm", engine.url).install([SEVEN], policy, 30).check()
    order = json.loads(engine.bodies["/update_weights"]["weights"]["kuberefit"])
    assert (order["version"], order["drain"]) == (7, drain)
    assert order["reset_cache"] != policy.keep_cache


def test_tensorrt_llm_gets_the_bodys_signature_and_never_the_key(engine):
    make("trtllm", engine.url.replace("://", "://a%40secret@")).install(
        [SEVEN], Policy(), 5
    ).check()
    headers, body = engine.last_request
    expected = hmac.new(b"a@secret", body, "sha256").hexdigest()
    assert headers["x-trtllm-rl-control-auth"] == f"sha256={expected}"
    assert "secret" not in str(headers)


@pytest.mark.parametrize(
    ("status", "way_out"), [(404, "enable_rl_control_endpoints"), (401, "KUBEREFIT_ENGINE_KEY")]
)
def test_a_tensorrt_llm_route_that_is_off_or_locked_gives_the_way_out(engine, status, way_out):
    engine.answers["/update_weights"] = (status, {})
    with pytest.raises(InstallFailed, match=way_out) as failure:
        make("trtllm", engine.url.replace("://", "://secret@")).install(
            [SEVEN], Policy(), 5
        ).check()
    assert "secret" not in str(failure.value)


def test_a_proxy_in_the_environment_is_not_used(engine, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        make("trtllm", engine.url).install([SEVEN], Policy(), 5).check()
    assert engine.routes == ["/update_weights"]


def test_a_server_that_is_not_listening_is_unreachable():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        driver = make("trtllm", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert not driver.awake()
        with pytest.raises(Unreachable, match="refused"):
            driver.install([SEVEN], Policy(), 5).check()


@pytest.mark.parametrize(
    ("name", "url", "message"),
    [
        ("vllm", "http://127.0.0.1:1", "is TensorRT-LLM"),
        ("trtllm", "file:///nothing", "must be like"),
    ],
)
def test_an_unknown_engine_or_address_is_refused(name, url, message):
    with pytest.raises(RefitError, match=message):
        make(name, url)


def test_hooks_that_every_engine_process_loads_import_no_protobuf():
    modules = "kuberefit.engines.sglang.hooks, kuberefit.frameworks.verl_vllm, kuberefit.net"
    check = f"import sys, {modules}; assert 'google.protobuf' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_drivers_and_entry_points_import_no_torch():
    modules = ", ".join(
        f"kuberefit.{m}"
        for m in ("agent.drivers", "engines.plugins", "engines.sglang.hooks", "engines.control")
    )
    check = f"import sys, {modules}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
