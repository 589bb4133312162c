"""What a server that is started with no flag and no sidecar must do by itself."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from kuberefit.net.address import Address
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1.fleet_pb2 import Policy
from tests.real_engines.job import eventually

KUBEREFIT = sys.executable, "-m", "kuberefit"


def in_job(address_file):
    return SimpleNamespace(environment={"KUBEREFIT_RENDEZVOUS": str(address_file)})


@contextmanager
def running(address_file, *arguments):
    environment = os.environ | in_job(address_file).environment
    with subprocess.Popen([*KUBEREFIT, *arguments], env=environment) as process:
        try:
            yield
        finally:
            process.terminate()


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def assert_closed(server):
    for verb, route in server.control_routes:
        with pytest.raises(HTTPError) as caught:
            server.call(route, verb)
        with caught.value as answer:
            assert answer.code in (403, 404), route


def check_restart_second_pin_and_push(kind, first, address_file, checkpoint, cold):
    """`first` has answered `cold` on `checkpoint`, which is revision 1, and now holds a later one.

    The trainer has gone, and a store has the job's versions.
    """

    def all_answer(expected):
        def serving():
            return [replica.serving.revision for replica in job.fleet().replicas]

        eventually(lambda: serving() == [revision] * 2)
        for server in servers:
            assert server.generate(3) == expected
            assert_closed(server)

    assert_closed(first)
    trained = first.generate(3)
    assert trained != cold
    first.__exit__()
    eventually(lambda: not is_open(first.port))
    with RendezvousClient(Address.read(address_file)) as job, ExitStack() as stack:
        newest = job.fleet().latest.revision
        servers = [
            stack.enter_context(kind(checkpoint, in_job(address_file), port, dummy=dummy))
            for port, dummy in ((first.port, False), (None, True))
        ]
        for server in servers:
            server.wait_until_up()
            assert server.generate(3) == trained, "it has opened its port on other weights"

        revision = 1
        job.set_policy(Policy(hold_target=True, pin_revision=1, target_revision=1))
        all_answer(cold)
        revision = newest
        job.set_policy(Policy())
        all_answer(trained)

        environment = os.environ | in_job(address_file).environment
        subprocess.run([*KUBEREFIT, "push", checkpoint], env=environment, check=True)
        revision = newest + 1
        all_answer(cold)
