"""What each engine's own server must do for one adapter without disturbing the others."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.error import HTTPError

import pytest

from tests.real_engines.cache_checks import LONG, SglangMeter, VllmMeter
from tests.real_engines.job import eventually
from tests.real_engines.server import PROMPT

GUEST = "guest"


def check_a_tenant_comes_and_goes(job, server, trainer, others):
    """`others` are the names of the base and of an adapter, as requests give them."""
    meter = {"vllm": VllmMeter, "sglang": SglangMeter}[server.name](server)
    field = {"vllm": "model", "sglang": "lora_path"}[server.name]

    def ask(name, length=2):
        body = meter.body(length, PROMPT, None) | {field: name}
        return meter.count(server.call(meter.route, **body))

    def refit(version):
        trainer.publish(GUEST, version, str(job.folder / f"{GUEST}-{version}"))
        job.wait_until("serving", version, GUEST)

    def listed():
        return {model["id"] for model in server.call("/v1/models", "GET")["data"]}

    def as_on_an_empty_cache():
        answer = ask(GUEST)
        server.call(server.flush_route)
        assert answer.cached == 0 and answer == ask(GUEST)
        return answer

    refit(1)
    first = ask(GUEST)
    for name in others:
        ask(name)
    refit(2)
    assert all(ask(name).cached for name in others)
    assert as_on_an_empty_cache() != first

    with traffic(ask, others) as answers, ThreadPoolExecutor() as pool:
        running = pool.submit(ask, GUEST, LONG)
        ask(GUEST)
        refit(3)
        ask(GUEST)
        assert not running.done()
        job.client.remove(GUEST, 180)
        with suppress(HTTPError):
            assert len(running.result().logprobs) < LONG
        with pytest.raises(HTTPError, match=r"40[04]"):
            ask(GUEST)
        heard = len(answers)
        eventually(lambda: len(answers) > heard + 2)
    assert {len(answer.logprobs) for answer in answers} == {12}
    assert GUEST not in listed() and job.ready()

    trainer.reopen(GUEST)
    refit(4)
    assert as_on_an_empty_cache() != first and GUEST in listed()
    job.client.remove(GUEST, 180)


@contextmanager
def traffic(ask, names):
    """A client for each name that never rests. An error of any is raised at the end."""
    answers, stop = [], threading.Event()

    def client(name):
        while not stop.is_set():
            answers.append(ask(name, 12))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client, name) for name in names]
        try:
            yield answers
        finally:
            stop.set()
        for each in clients:
            each.result()
