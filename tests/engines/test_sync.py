"""A framework's sync, where the trainer installs: with real replicas, and no framework."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kuberefit import InstallFailed, RefitTimeout
from kuberefit.agent.drivers import Deadline
from kuberefit.errors import Unreachable
from kuberefit.frameworks import sync
from kuberefit.frameworks.dev_routes import DevRoutes
from kuberefit.net import ABOUT
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.trainer.formats import quantized
from tests.real_engines.setups import BLOCK_FP8
from tests.refit.rig import WAIT, Job, eventually, weights
from tests.store.test_quantized import bits, engine_on, llama, save_quantised


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job


@pytest.fixture
def start(job, monkeypatch):
    monkeypatch.setattr(sync, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(sync, "_LOOK_SECONDS", 0.1)

    def start(install, timeout=WAIT, max_lag=0, held=None):
        options = {"rendezvous": job.address, "transport": "memory", "timeout": timeout}
        made = sync.Sync(options, lambda commit, seconds: install(commit.version), max_lag)
        job.callback(made.close)
        made.start(held or weights(1))
        return made

    return start


def test_a_sync_waits_for_every_replica_and_names_one_that_stays_behind(job, start):
    (_, first), (second_model, second) = job.engine(group="first"), job.engine(group="second")
    made = start(first.update)
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(made.send)
        eventually(lambda: first.version == 1)
        with pytest.raises(TimeoutError):
            sending.result(0.3)
        assert second_model.untouched
        second.update(1)
        sending.result(WAIT)
    made._timeout = 2
    with pytest.raises(RefitTimeout, match=r"replica second.*out of the job"):
        made.send()
    second.close()
    made._timeout = WAIT
    made.send()
    assert first.version == 3


def test_a_version_is_the_step_and_one_that_comes_again_begins_a_run(job, start):
    model, receiver = job.engine()
    made, seen = start(receiver.update, held=(held := weights(1))), []
    for seed, step in enumerate([0, 5, 5, 3, 4]):
        held.update(weights(seed))
        made.send(step)
        assert model.holds(weights(seed)) and receiver.version == step
        seen.append(job.client.status().run)
    assert [seen.index(run) for run in seen] == [0, 0, 2, 3, 3]


def test_a_sync_gives_its_figures(job, start):
    _, receiver = job.engine()
    made = start(receiver.update)
    first, second = made.send(), made.send()
    assert (first["kuberefit/changed_share"], second["kuberefit/changed_share"]) == (1, 0)
    assert first["kuberefit/wire_bytes"] > second["kuberefit/wire_bytes"] == 0
    seconds = (second[f"kuberefit/{each}_seconds"] for each in ("pause", "sync", "trainer_wait"))
    assert 0 < next(seconds) < next(seconds) < next(seconds)


@pytest.mark.parametrize(("follows", "max_lag", "ahead"), [(1, 1, 1), (1, 3, 3), (0, 3, 1)])
def test_a_trainer_waits_only_when_the_engines_lag_too_far(job, start, follows, max_lag, ahead):
    def install(version):
        allowed.wait(WAIT)
        receiver.update(version)

    (_, receiver), allowed, served = job.engine(), threading.Event(), []
    made = start(install, max_lag=max_lag)
    made._follows = follows
    with ThreadPoolExecutor() as pool:
        first = pool.submit(made.send, 0)
        receiver.update(0, WAIT) if follows else allowed.set()
        assert first.result(WAIT)["kuberefit/lag"] == 0
        allowed.clear()
        for step in range(1, ahead + 1):
            assert made.send(step, partial(served.append, step))["kuberefit/lag"] == step
        too_far = pool.submit(made.send, ahead + 1)
        with pytest.raises(TimeoutError):
            too_far.result(0.5)
        assert served == []
        receiver.update(ahead + 1, WAIT) if follows else allowed.set()
        too_far.result(WAIT)
    made.settle()
    assert sorted(served) == list(range(1, ahead + 1)) and receiver.version == ahead + 1


def test_a_sync_outlasts_its_timeout_while_the_job_is_held_and_says_why(job, start, caplog):
    _, receiver = job.engine()
    made = start(receiver.update)
    made.send()
    job.set_policy(target_revision=1, hold_target=True)
    made._timeout = 0.5
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(made.send)
        with pytest.raises(TimeoutError):
            sending.result(2)
        made._timeout = WAIT
        time.sleep(0.6)
        job.set_policy()
        sending.result(WAIT)
    assert receiver.version == 2
    assert caplog.text.count("is pinned or suspended") == 1


def test_a_sync_closes_whole_and_raises_on_no_rank_alone(job, start, caplog):
    job.set_policy(timeout_seconds=0.5)
    job.engine(mode="direct")
    made = start(lambda version: None, timeout=1)
    with pytest.raises(RefitTimeout):
        made.send()
    made.close()
    assert "may be lost" in caplog.text
    assert not made._watch._session.thread.is_alive()


def test_a_sync_waits_for_a_server_that_is_away(job, start):
    def install(version):
        if faults:
            raise faults.pop()
        receiver.update(version)

    model, receiver = job.engine()
    faults = [Unreachable("The connection was refused.")] * 3
    start(install).send()
    assert model.holds(weights(1))


def test_a_server_that_restarts_just_after_its_install_gets_another(job, start):
    def install(version):
        engines[-1][1].update(version)
        if len(engines) == 1:
            engines[0][1].close()
            engines.append(job.engine(group="server"))
            eventually(lambda: [r.version for r in job.client.status().replicas] == [None])

    engines = [job.engine(group="server")]
    start(install).send()
    assert engines[1][0].holds(weights(1))


@pytest.mark.parametrize(("fault", "again"), [(Unreachable, True), (InstallFailed, False)])
def test_only_a_passing_fault_is_tried_again_and_only_until_the_deadline(job, start, fault, again):
    def install(version):
        calls.append(version)
        raise fault("The server has a fault.")

    calls = []
    job.engine()
    with pytest.raises(fault, match="has a fault"):
        start(install, timeout=3).send()
    assert (len(calls) > 1) == again


def server_that_answers(job, status, answer, route="/v1/models", shown=None):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == route else 404)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            shown.append(self.headers["Authorization"])
            self.send_response(200 if shown[-1] else status)
            self.end_headers()

    server = job.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    job.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}"


@pytest.mark.parametrize(
    ("follows", "manual", "calls"), [(True, False, []), (False, False, [1]), (True, True, [1])]
)
def test_a_trainer_installs_only_where_its_server_leaves_that_to_it(job, follows, manual, calls):
    def install(commit, seconds):
        made_calls.append(commit.version)
        receiver.update(commit.version)

    job.set_policy(manual_install=manual)
    (model, receiver), made_calls = job.engine(), []
    made = sync.Sync({"rendezvous": job.address, "transport": "memory", "timeout": WAIT}, install)
    job.callback(made.close)
    made.start(weights(1), server_that_answers(job, 200, {"follows": follows}, ABOUT))
    with ThreadPoolExecutor() as pool:
        if not calls:
            pool.submit(receiver.update, 1, WAIT)
        made.send()
    assert made_calls == calls and model.holds(weights(1))


@pytest.mark.parametrize("status", [200, 403])
def test_a_manual_install_shows_the_token_to_publish_only_when_it_is_refused(job, status):
    server = server_that_answers(job, status, {}, shown=(shown := []))
    DevRoutes(server, job.address).post("/resume", Deadline(WAIT))
    token = Address.parse(job.address).limited_to(Access.PUBLISH).token
    assert shown == ([None] if status == 200 else [None, f"Bearer {token}"])


def synced(job, engine, server, **options):
    """Return the model that has been sent."""
    receiver, trained = job.receiver(engine, name=options.get("name", "default")), llama(1)
    options |= {"rendezvous": job.address, "transport": "memory", "timeout": WAIT}
    made = sync.Sync(options, lambda commit, seconds: receiver.update(commit.version))
    job.callback(made.close)
    made.start(trained, server)
    made.send()
    return trained.state_dict()


def test_a_sync_publishes_in_the_format_of_the_servers_checkpoint(job, tmp_path):
    base = save_quantised(tmp_path / "base", BLOCK_FP8)
    server = server_that_answers(job, 200, {"data": [{"id": "policy", "root": str(base)}]})
    sent = synced(job, engine := engine_on(base), server)
    assert bits(engine.state_dict()) == bits(quantized(sent, BLOCK_FP8))


@pytest.mark.parametrize(
    ("status", "folder", "options"),
    [
        (200, "plain", {}),
        (200, "only on the server", {}),
        (200, None, {}),
        (401, "quantised", {}),
        (200, "quantised", {"quantize": None}),
        (200, "quantised", {"name": "teacher"}),
    ],
)
def test_a_sync_quantises_nothing_else(job, tmp_path, status, folder, options):
    save_quantised(tmp_path / "quantised", BLOCK_FP8)
    (engine := llama(0)).save_pretrained(tmp_path / "plain")
    models = [{"root": str(tmp_path / folder)}] if folder else []
    sent = synced(job, engine, server_that_answers(job, status, {"data": models}), **options)
    assert bits(engine.state_dict()) == bits(sent)
