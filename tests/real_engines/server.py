"""An engine's own server, and a client of it."""

import json
import os
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.real_engines.job import eventually, free_port
from tests.real_engines.ranks import ENVIRONMENT

# Longer than a block of the prefix cache, so that a stale block would change the answer.
PROMPT = [3 + 7 * i % 290 for i in range(150)]


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    finish: str


class Server:
    # Whether the release takes patches in the memory from which it serves.
    in_place = True
    # Whether a refused request gets the reason.
    says_why = True
    prompt = PROMPT

    def __init__(self, folder, job=None, port=None, flags=(), dummy=True):
        """With a job it takes refits, and starts on dummy weights unless that is turned off."""
        self.port = port or free_port()
        flags = [*self.flags(folder), *flags, *(self.refit_flags if job else ())]
        flags += ["--load-format=dummy"] if job and dummy else []
        self.process = subprocess.Popen(
            [*self.command, *flags, "--host=127.0.0.1", "--port", str(self.port)],
            env=os.environ | ENVIRONMENT | self.environment | (job.environment if job else {}),
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_until_up(self):
        def up():
            assert self.process.poll() is None, "The server ended."
            with suppress(URLError):
                return self.call(self.status_route, "GET")

        eventually(up, 600)

    def call(self, route, verb="POST", **body):
        request = Request(
            f"http://127.0.0.1:{self.port}{route}",
            json.dumps(body).encode() if verb == "POST" else None,
            {"Content-Type": "application/json", "Authorization": f"Bearer {self.key(route)}"},
        )
        with build_opener(ProxyHandler({})).open(request, timeout=240) as response:
            is_json = response.headers.get_content_type() == "application/json"
            return json.load(response) if is_json else None

    def assert_refuses(self, reason):
        with pytest.raises(HTTPError) as caught:
            self.generate()
        with caught.value as answer:
            assert answer.code >= 500
            if self.says_why:
                assert (answer.code, reason in answer.read().decode()) == (503, True)

    def key(self, route):
        return "user/key" if route in ("/generate", "/model_info") else "admin:key"

    def label(self):
        return self.call(self.status_route, "GET")["weight_version"]

    @contextmanager
    def traffic(self, length=12):
        """Two clients that never rest. Yields their answers, and their errors among them."""
        answers, stop = [], threading.Event()

        def client():
            while not stop.is_set():
                try:
                    answers.append(self.generate(length))
                except Exception as error:
                    answers.append(error)
                    stop.wait(0.1)

        clients = [threading.Thread(target=client) for _ in range(2)]
        for thread in clients:
            thread.start()
        try:
            eventually(lambda: answers)
            yield answers
        finally:
            stop.set()
            for thread in clients:
                thread.join()
