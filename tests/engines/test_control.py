"""The agent's one call, through the real socket, to scripted engines on a real event loop."""

import asyncio
import json
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

from kuberefit.agent import drivers
from kuberefit.agent.drivers import StillServing
from kuberefit.engines.control import ControlSocket, _is_behind
from kuberefit.engines.sglang import releases
from kuberefit.engines.vllm_driver import VllmDriver
from kuberefit.errors import InstallFailed, RefitTimeout, Unreachable
from kuberefit.net import ASLEEP, UNTOUCHED, WHOLE
from kuberefit.net.protocol import control_url
from kuberefit.v1.fleet_pb2 import Commit, Fleet, Policy
from tests.refit.rig import eventually

HANG = object()
SEVEN = Commit(version=7)
# Each engine's calls: its pause, the one that fails with its install, and its resume.
STEPS = {
    "vllm": ("pause_generation", "finish_weight_update", "resume_generation"),
    "sglang": ("pause_generation", "update_weights_from_disk", "continue_generation"),
}
QUESTIONS = "is_sleeping", "collective_rpc", "get_internal_state"
both = pytest.mark.parametrize("name", STEPS)


def install(agent, commit, policy, timeout):
    return agent.install([commit], policy, timeout).check()


class Scripted:
    """Stands for vLLM's client of its engine, or for SGLang's tokenizer manager."""

    def __init__(self):
        self.steps, self.arguments, self.released = [], {}, asyncio.Event()
        self.ranks, self.answers = [{WHOLE: True}], {}
        self.is_pause, self.is_pause_cond = False, asyncio.Condition()
        self.model_update_lock = SimpleNamespace(writer_lock=nullcontext())

    def __getattr__(self, method):
        async def call(*args, **kwargs):
            self.steps += [] if method in QUESTIONS else [method]
            self.arguments.setdefault(method, []).append(args[0] if args else kwargs)
            answer = self.answers.get(method)
            if isinstance(answer, Exception):
                raise answer
            if answer is HANG:
                await self.released.wait()
            elif answer is not None:
                return answer
            return self.ranks if method in QUESTIONS else (True, "", 0)

        return call


@pytest.fixture
def serve(monkeypatch):
    requests = "PauseGeneration", "ContinueGeneration", "UpdateWeightFromDisk"
    io_struct = SimpleNamespace(**{f"{each}ReqInput": SimpleNamespace for each in requests})
    for name, members in {
        "vllm.distributed.weight_transfer.base": {"WeightTransferUpdateRequest": SimpleNamespace},
        "sglang.srt.managers": {"io_struct": io_struct},
    }.items():
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        vars(module).update(members)
    monkeypatch.setattr(releases, "setting", lambda name, *_: int(name.endswith(("_num", "_size"))))
    kinds = {"vllm": VllmDriver}
    kinds["sglang"] = import_module("kuberefit.engines.sglang.server").SglangDriver

    def serve(name, sidecar=None):
        async def make():
            return kinds[name](engine)

        engine = Scripted()
        driver = asyncio.run_coroutine_threadsafe(make(), loop).result()
        engine.path = folder / "engine.sock"
        engine.socket = ControlSocket(driver, engine.path, sidecar)
        engine.release = lambda: loop.call_soon_threadsafe(engine.released.set)
        stack.callback(engine.socket.close)
        stack.callback(engine.release)
        return engine, drivers.make("", control_url(str(engine.path), follows=True))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback((loop := asyncio.new_event_loop()).close)
        (thread := threading.Thread(target=loop.run_forever)).start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        yield serve


@pytest.mark.parametrize(
    ("policy", "mode", "clear"),
    [
        (Policy(), "keep", True),
        (Policy(in_flight="Wait"), "wait", True),
        (Policy(in_flight="Continue"), "keep", False),
        (Policy(in_flight="Abort", keep_cache=True), "abort", False),
    ],
)
def test_vllm_is_paused_updated_labelled_and_resumed(serve, policy, mode, clear):
    engine, agent = serve("vllm")
    install(agent, SEVEN, policy, 30)
    pause, finish, resume = STEPS["vllm"]
    assert engine.steps == [pause, "start_weight_update", "update_weights", finish, resume]
    assert engine.arguments[pause] == [{"mode": mode, "clear_cache": clear}]
    order = engine.arguments["update_weights"][0].update_info
    assert order["version"] == 7 and 0 < order["timeout"] < 30
    assert order.get("rekey", False) == (policy.in_flight == "Continue")
    assert engine.arguments[finish] == ["7"]


@pytest.mark.parametrize(("in_flight", "counts"), [("Keep", True), ("Wait", False)])
def test_the_pause_has_neither_the_wait_for_another_set_nor_that_for_requests(
    serve, in_flight, counts
):
    engine, agent = serve("vllm")
    engine.answers[STEPS["vllm"][0]], policy = HANG, Policy(in_flight=in_flight)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(install, agent, SEVEN, policy, 30)
        eventually(lambda: engine.steps)
        queued = pool.submit(install, agent, SEVEN, policy, 30)
        time.sleep(0.2)
        released = time.monotonic()
        engine.release()
        pauses = first.result(), queued.result()
    assert pauses[0] >= 0.2 if counts else sum(pauses) <= time.monotonic() - released
    assert 0 < pauses[1] <= time.monotonic() - released


@pytest.mark.parametrize(
    ("policy", "modes"),
    [
        (Policy(), ["retract"]),
        (Policy(in_flight="Wait"), ["retract"]),
        (Policy(keep_cache=True), ["in_place"]),
        (Policy(in_flight="Continue"), ["in_place"]),
        (Policy(in_flight="Abort"), ["abort", "retract"]),
        (Policy(in_flight="Abort", keep_cache=True), ["abort", "in_place"]),
    ],
)
def test_sglang_is_paused_updated_labelled_and_resumed(serve, policy, modes):
    engine, agent = serve("sglang")
    install(agent, SEVEN, policy, 30)
    pause, update, resume = STEPS["sglang"]
    assert engine.steps == [*[pause] * len(modes), update, resume]
    assert [request.mode for request in engine.arguments[pause]] == modes
    assert engine.is_pause == (policy.in_flight == "Wait")
    (request,) = engine.arguments[update]
    assert (request.manifest["version"], request.weight_version) == (7, "7")
    assert request.load_format == "kuberefit" and request.flush_cache == ("retract" in modes)
    assert request.manifest.get("rekey", False) == (policy.in_flight == "Continue")


@pytest.mark.parametrize(
    "fields", [{"weight_set": "draft"}, {"weight_set": "math", "adapter": True}, {"adapter": True}]
)
def test_an_adapter_or_a_draft_keeps_the_label(serve, fields):
    vllm, agent = serve("vllm")
    install(agent, Commit(version=7, **fields), Policy(), 30)
    assert vllm.arguments["update_weights"][0].update_info.get("name") == fields.get("weight_set")
    assert vllm.arguments["finish_weight_update"] == [{}]
    sglang, agent = serve("sglang")
    install(agent, Commit(version=7, **fields), Policy(), 30)
    (request,) = sglang.arguments["update_weights_from_disk"]
    assert (request.manifest.get("name"), request.weight_version) == (
        fields.get("weight_set"),
        None,
    )


def test_vllm_takes_no_version_if_its_cache_cannot_be_cleared(serve):
    engine, agent = serve("vllm")
    engine.answers["pause_generation"] = RuntimeError("Failed to reset the KV connector cache.")
    with pytest.raises(StillServing, match="reset the KV connector cache"):
        install(agent, SEVEN, Policy(), 30)
    assert engine.steps == ["pause_generation", "resume_generation"]


def test_sglang_stays_paused_if_its_cache_cannot_be_flushed(serve):
    engine, agent = serve("sglang")
    engine.answers["update_weights_from_disk"] = False, "the cache was not flushed", 0
    engine.ranks = [{WHOLE: False}]
    with pytest.raises(InstallFailed, match="not flushed"):
        install(agent, SEVEN, Policy(), 30)
    assert engine.steps[-1] == "update_weights_from_disk"


@both
def test_a_pause_that_hangs_ends_at_the_deadline_and_is_undone(serve, name):
    (engine, agent), (pause, _, resume) = serve(name), STEPS[name]
    engine.answers[pause] = HANG
    with pytest.raises(RefitTimeout, match="did not pause in time"):
        install(agent, SEVEN, Policy(), 0.2)
    assert engine.steps == [pause, resume]


@both
def test_an_engine_that_kept_its_weights_is_resumed(serve, name):
    (engine, agent), (_, update, resume) = serve(name), STEPS[name]
    engine.answers[update] = TimeoutError(f"VersionGone. {'A long list. ' * 1000}")
    with pytest.raises(StillServing, match="VersionGone"):
        install(agent, SEVEN, Policy(), 30)
    assert engine.steps[-1] == resume


@both
@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("rank", [{WHOLE: False}, {WHOLE: True, ASLEEP: True}])
def test_a_new_sidecar_leaves_a_half_written_engine_paused_whatever_its_error_says(
    serve, name, step, rank
):
    (engine, agent), resume = serve(name), STEPS[name][-1]
    engine.answers, engine.ranks = {STEPS[name][step]: OSError(UNTOUCHED)}, [{WHOLE: True}, rank]
    with pytest.raises(InstallFailed) as failure:
        install(agent, SEVEN, Policy(), 30)
    assert resume not in engine.steps and not isinstance(failure.value, StillServing)
    engine.answers = {}
    install(agent, SEVEN, Policy(), 30)
    assert engine.steps[-1] == resume


@both
def test_an_update_that_got_no_answer_may_yet_begin_so_the_engine_stays_paused(serve, name):
    (engine, agent), (_, update, resume) = serve(name), STEPS[name]
    engine.answers[update] = HANG
    with pytest.raises(RefitTimeout, match="did not install"):
        install(agent, SEVEN, Policy(), 1)
    assert resume not in engine.steps


def test_an_install_outlives_its_agent_and_the_next_waits_for_it(serve):
    engine, agent = serve("sglang")
    engine.answers["update_weights_from_disk"] = HANG
    with socket.socket(socket.AF_UNIX) as dying:
        dying.connect(str(engine.path))
        dying.sendall(json.dumps({"commits": [{}], "policy": {}, "timeout": 60}).encode() + b"\n")
    eventually(lambda: len(engine.steps) == 2)
    with pytest.raises(StillServing, match="has not ended in time"):
        install(agent, SEVEN, Policy(), 0.05)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(install, agent, SEVEN, Policy(), 60)
        engine.release()
        waiting.result()
    assert engine.steps == [*STEPS["sglang"]] * 2


@both
@pytest.mark.parametrize("asleep", [False, True])
def test_a_pause_is_told_from_sleep(serve, name, asleep):
    engine, agent = serve(name)
    engine.ranks = [{ASLEEP: False}, {ASLEEP: asleep}]
    assert agent.awake() != asleep


def test_an_engine_in_a_long_step_counts_as_awake(serve, monkeypatch):
    monkeypatch.setattr(drivers, "_PROBE_SECONDS", 0.1)
    engine, agent = serve("vllm")
    engine.answers["is_sleeping"] = HANG
    assert agent.awake()


def test_a_server_that_has_gone_is_unreachable_and_leaves_its_successors_socket(serve):
    (old, agent), (new, _) = serve("vllm"), serve("vllm")
    old.socket.close()
    install(agent, SEVEN, Policy(), 30)
    assert new.steps and not old.steps
    new.socket.close()
    assert not agent.awake() and not list(new.path.parent.iterdir())
    with pytest.raises(Unreachable, match="gave no answer"):
        install(agent, SEVEN, Policy(), 30)


@pytest.mark.parametrize("mode", [None, 0o600, 0o666])
def test_the_socket_is_as_closed_as_the_sidecars(serve, tmp_path, mode):
    (sidecar := tmp_path / "agent.sock").touch()
    sidecar.chmod(mode or 0)
    engine, _ = serve("vllm", sidecar if mode else None)
    assert engine.path.stat().st_mode & 0o777 == (mode or 0o600)


@pytest.mark.parametrize(
    ("replica", "waits"),
    [("vllm-node-8000-1", True), ("sglang-node-8000", True), ("vllm-big-node-8000-0", False)],
)
def test_a_starting_server_waits_only_for_its_own_replicas(replica, waits):
    fleet = Fleet(retained=[Commit(revision=1)], replicas=[{"name": replica}])
    assert _is_behind(fleet, "node-8000") == waits
