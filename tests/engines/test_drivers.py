"""The drivers against a scripted HTTP server. tests/real_engines runs them against real ones."""

import hmac
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kuberefit.agent import drivers
from kuberefit.agent.drivers import make
from kuberefit.agent.jobs import StillServing
from kuberefit.errors import InstallFailed, RefitError, RefitTimeout, Unreachable
from kuberefit.net import ASLEEP, UNTOUCHED, WHOLE
from kuberefit.v1.fleet_pb2 import Commit, Policy

HANG = object()
SEVEN = Commit(version=7)
AWAKE = {
    "/is_sleeping": (200, {"is_sleeping": False}),
    "/server_info": (200, {"internal_states": [{WHOLE: True}]}),
    "/collective_rpc": (200, {"results": [{WHOLE: True}]}),
}
# The second rank has a part of a version.
HALF_WRITTEN = {
    "/server_info": (200, {"internal_states": [{WHOLE: True}, {WHOLE: False}]}),
    "/collective_rpc": (200, {"results": [{WHOLE: True}, {WHOLE: False}]}),
}
SGLANG_UPDATE = "/update_weights_from_disk"
VLLM_UPDATE = ["/start_weight_update", "/update_weights", "/finish_weight_update"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = self.path.partition("?")[0]
        self.server.routes += [] if route in AWAKE else [route]
        self.server.paths[route] = self.path
        self.server.bodies[route] = json.loads(body or "null")
        self.server.calls.append((route, self.server.bodies[route]))
        self.server.authorization = self.headers["Authorization"]
        self.server.last_request = self.headers, body
        answer = (AWAKE | self.server.answers).get(route, (200, {}))
        if answer is HANG:
            self.server.released.wait(10)
            return
        self.send_response(answer[0])
        self.end_headers()
        self.wfile.write(json.dumps(answer[1]).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def engine():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.routes, server.paths, server.bodies, server.answers = [], {}, {}, {}
        server.calls, server.released = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("policy", "query"),
    [
        (Policy(), "mode=keep&clear_cache=true"),
        (Policy(in_flight="Wait"), "mode=wait&clear_cache=true"),
        (Policy(in_flight="Abort", keep_cache=True), "mode=abort&clear_cache=false"),
    ],
)
def test_vllm_is_paused_updated_labelled_and_resumed(engine, policy, query):
    make("vllm", engine.url).install(SEVEN, policy, 30)
    assert engine.routes == ["/pause", *VLLM_UPDATE, "/resume"]
    assert engine.paths["/pause"] == f"/pause?{query}"
    order = engine.bodies["/update_weights"]["update_info"]
    assert order["version"] == 7
    assert 0 < order["timeout"] < 30
    assert engine.bodies["/finish_weight_update"] == {"weight_version": "7"}


@pytest.mark.parametrize(
    ("policy", "mode"), [(Policy(), "retract"), (Policy(keep_cache=True), "in_place")]
)
def test_sglang_is_paused_updated_labelled_and_resumed(engine, policy, mode):
    make("sglang", engine.url).install(SEVEN, policy, 30)
    assert engine.routes == ["/pause_generation", SGLANG_UPDATE, "/continue_generation"]
    assert engine.bodies["/pause_generation"] == {"mode": mode}
    update = engine.bodies[SGLANG_UPDATE]
    assert (update["manifest"]["version"], update["weight_version"]) == (7, "7")
    assert update["load_format"] == "kuberefit"
    assert update["flush_cache"] != policy.keep_cache


@pytest.mark.parametrize(
    ("policy", "drain"),
    [
        (Policy(), True),
        (Policy(keep_cache=True), False),
        (Policy(keep_cache=True, in_flight="Wait"), True),
    ],
)
def test_trtllm_keeps_requests_going_only_with_its_cache(engine, policy, drain):
    make("trtllm", engine.url).install(SEVEN, policy, 30)
    order = json.loads(engine.bodies["/update_weights"]["weights"]["kuberefit"])
    assert (order["version"], order["drain"]) == (7, drain)
    assert order["reset_cache"] != policy.keep_cache


@pytest.mark.parametrize(
    "fields", [{"weight_set": "draft"}, {"weight_set": "math", "adapter": True}, {"adapter": True}]
)
def test_vllms_label_stays_that_of_the_whole_model(engine, fields):
    make("vllm", engine.url).install(Commit(version=7, **fields), Policy(), 30)
    assert engine.bodies["/update_weights"]["update_info"].get("name") == fields.get("weight_set")
    assert engine.bodies["/finish_weight_update"] == {}


def test_vllm_takes_no_version_if_its_cache_cannot_be_cleared(engine):
    engine.answers["/pause"] = (500, {"error": "Failed to reset the KV connector cache."})
    with pytest.raises(InstallFailed, match="reset the KV connector cache"):
        make("vllm", engine.url).install(SEVEN, Policy(), 30)
    assert engine.routes == ["/pause", "/resume"]


def test_sglang_stays_paused_if_its_cache_cannot_be_flushed(engine):
    engine.answers = {SGLANG_UPDATE: (400, "the cache was not flushed")} | HALF_WRITTEN
    with pytest.raises(InstallFailed, match="not flushed"):
        make("sglang", engine.url).install(SEVEN, Policy(), 30)
    assert engine.routes[-1] == SGLANG_UPDATE


@pytest.mark.parametrize(
    ("name", "pause", "resume"),
    [("vllm", "/pause", "/resume"), ("sglang", "/pause_generation", "/continue_generation")],
)
def test_a_pause_that_hangs_ends_at_the_deadline_and_is_undone(engine, name, pause, resume):
    engine.answers[pause] = HANG
    with pytest.raises(RefitTimeout, match=f"did not answer {pause}"):
        make(name, engine.url).install(SEVEN, Policy(), 0.5)
    assert engine.routes == [pause, resume]


def test_an_engine_that_kept_its_weights_is_resumed(engine):
    long_error = f"VersionGone. {'A long list. ' * 1000}"
    engine.answers["/finish_weight_update"] = (500, {"error": long_error})
    with pytest.raises(StillServing, match="VersionGone"):
        make("vllm", engine.url).install(SEVEN, Policy(), 30)
    assert engine.routes[-1] == "/resume"


@pytest.mark.parametrize(
    ("name", "route", "resume"),
    [
        ("vllm", "/pause", "/resume"),
        ("vllm", "/finish_weight_update", "/resume"),
        ("sglang", "/pause_generation", "/continue_generation"),
        ("sglang", SGLANG_UPDATE, "/continue_generation"),
    ],
)
def test_a_new_sidecar_leaves_a_half_written_engine_paused_whatever_its_error_says(
    engine, name, route, resume
):
    driver = make(name, engine.url)
    engine.answers = {route: (500, UNTOUCHED)} | HALF_WRITTEN
    with pytest.raises(InstallFailed) as failure:
        driver.install(SEVEN, Policy(), 30)
    assert resume not in engine.routes and not isinstance(failure.value, StillServing)
    engine.answers = {}
    driver.install(SEVEN, Policy(), 30)
    assert engine.routes[-1] == resume


def test_an_update_that_got_no_answer_may_yet_begin_so_the_engine_stays_paused(engine):
    engine.answers["/update_weights"] = (504, {})
    with pytest.raises(Unreachable):
        make("vllm", engine.url).install(SEVEN, Policy(), 30)
    assert "/resume" not in engine.routes


@pytest.mark.parametrize("asleep", [False, True])
def test_a_pause_is_told_from_sleep(engine, asleep):
    engine.answers["/is_sleeping"] = (200, {"is_sleeping": True})
    engine.answers["/collective_rpc"] = (200, {"results": [{ASLEEP: False}, {ASLEEP: asleep}]})
    engine.answers["/server_info"] = (200, {"internal_states": [{ASLEEP: asleep}]})
    assert make("vllm", engine.url).awake() != asleep
    assert make("sglang", engine.url).awake() != asleep


def test_an_engine_that_fell_asleep_just_before_the_install_is_not_resumed(engine):
    engine.answers["/finish_weight_update"] = (500, "The weights are asleep.")
    engine.answers["/collective_rpc"] = (200, {"results": [{ASLEEP: True, WHOLE: True}]})
    with pytest.raises(InstallFailed, match="asleep"):
        make("vllm", engine.url).install(SEVEN, Policy(), 30)
    assert "/resume" not in engine.routes


def test_vllm_without_dev_mode_is_told_how_to_start(engine):
    engine.answers["/pause"] = (404, {})
    with pytest.raises(InstallFailed, match="VLLM_SERVER_DEV_MODE=1"):
        make("vllm", engine.url).install(SEVEN, Policy(), 30)


def test_api_keys_are_sent_and_never_shown(engine):
    driver = make("sglang", engine.url.replace("://", "://admin%40secret:usersecret@"))
    engine.answers[SGLANG_UPDATE] = (401, {})
    with pytest.raises(InstallFailed) as caught:
        driver.install(SEVEN, Policy(), 30)
    assert engine.authorization == "Bearer admin@secret"
    assert "secret" not in str(caught.value)
    driver.awake()
    assert engine.authorization == "Bearer usersecret"


def test_an_engine_in_a_long_step_counts_as_awake(engine, monkeypatch):
    monkeypatch.setattr(drivers, "_PROBE_SECONDS", 0.1)
    engine.answers["/is_sleeping"] = HANG
    assert make("vllm", engine.url).awake()


def test_tensorrt_llm_gets_the_bodys_signature_and_never_the_key(engine):
    make("trtllm", engine.url.replace("://", "://a%40secret@")).install(SEVEN, Policy(), 5)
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
        make("trtllm", engine.url.replace("://", "://secret@")).install(SEVEN, Policy(), 5)
    assert "secret" not in str(failure.value)


def test_a_proxy_in_the_environment_is_not_used(engine, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        make("trtllm", engine.url).install(SEVEN, Policy(), 5)
    assert engine.routes == ["/update_weights"]


def test_a_server_that_is_not_listening_is_unreachable():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        driver = make("vllm", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert not driver.awake()
        with pytest.raises(Unreachable, match="refused"):
            driver.install(SEVEN, Policy(), 5)


@pytest.mark.parametrize(
    ("name", "url", "message"),
    [("tgi", "http://127.0.0.1:1", "only for vllm"), ("vllm", "file:///nothing", "must be like")],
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
        f"kuberefit.{m}" for m in ("agent.drivers", "engines.plugins", "engines.sglang.hooks")
    )
    check = f"import sys, {modules}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
