"""A user's program, written against the public names of kuberefit 0.1.0.

This file changes only where a default has become safer, and CHANGELOG.md gives users the same step.
If it fails otherwise, a change has broken somebody's code: repair kuberefit. What a later release
adds belongs in a program of its own.

It moves real weights over loopback. It allows what a better implementation may change: fewer bytes
on the wire, other timings, and more fields, keys and metrics.
"""

import http.client
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

import kuberefit
from kuberefit import (
    Client,
    IncompleteRefit,
    Publisher,
    Receiver,
    RefitError,
    RefitTimeout,
    Rendezvous,
    Report,
    Shard,
    UnsupportedReshard,
    errors,
)

SECONDS = 60
KUBEREFIT = [sys.executable, "-m", "kuberefit"]

REPORT = "version run revision transport needed_bytes wire_bytes seconds pause_seconds stages"
STATUS = "run version revision retained_revisions trainers replicas waiting_for error"
TRAINER = "rank world_size pod version attached error"
REPLICA = """name pods state ready version revision target_version pulled_bytes total_bytes
    last_refit waiting_for error"""


def model():
    return torch.nn.Linear(64, 32)


def train(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_()


def assert_same(engine, trainer):
    for name, value in trainer.state_dict().items():
        assert torch.equal(engine.state_dict()[name], value), name


def eventually(condition):
    deadline = time.monotonic() + SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


@contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{kind.__name__} was not raised")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def get(port, path):
    """The body, or None unless the answer is 200."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=SECONDS)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read().decode() if response.status == 200 else None
    except ConnectionError:
        return None
    finally:
        connection.close()


def names_and_errors():
    exported = """Client IncompleteRefit Publisher Receiver RefitError RefitTimeout Rendezvous
        Report Shard UnsupportedReshard"""
    assert set(exported.split()) <= set(kuberefit.__all__)
    kinds = """UnsupportedReshard IncompleteRefit RefitTimeout Unreachable Unauthorized
        InvalidMessage VersionGone TransferFailed CorruptTransfer OutOfSharedMemory InstallFailed"""
    for name in kinds.split():
        kind = getattr(errors, name)
        assert issubclass(kind, RefitError) and kind.__name__ == name
    for kind in (RefitError, IncompleteRefit, RefitTimeout, UnsupportedReshard):
        assert getattr(errors, kind.__name__) is kind
    assert issubclass(RefitTimeout, TimeoutError)
    assert issubclass(errors.CorruptTransfer, errors.TransferFailed)


def results():
    trainer, engine, port = model(), model(), free_port()
    with (
        Rendezvous(host="127.0.0.1", port=port, token="0123456789abcdef" * 2) as rendezvous,
        Publisher(trainer, rendezvous=rendezvous.address, run="first") as publisher,
        Receiver(engine, rendezvous=rendezvous.address, group="engine") as receiver,
        Client(rendezvous=rendezvous.address) as client,
    ):
        assert rendezvous.address == f"kuberefit://{'0123456789abcdef' * 2}@127.0.0.1:{port}"
        assert receiver.version is None and receiver.update() is None
        assert client.status().version is None
        with raises(RefitTimeout):
            client.wait(7, timeout=0.05)
        with raises(RefitTimeout):
            receiver.update(7, timeout=0.05)

        publisher.publish(version=7)
        assert client.wait(7, SECONDS, state="committed", min_replicas=0).version == 7
        assert client.wait(version=7, timeout=SECONDS, state="staged").version == 7
        assert not torch.equal(engine.weight, trainer.weight)
        report = eventually(receiver.update)
        assert_same(engine, trainer)
        assert isinstance(report, Report) and receiver.version == 7
        assert (report.version, report.run, report.revision) == (7, "first", 1)
        assert isinstance(report.transport, str) and report.transport
        assert report.needed_bytes == trainer.weight.nbytes + trainer.bias.nbytes
        assert isinstance(report.wire_bytes, int) and report.wire_bytes >= 0
        assert {"capture", "plan", "pull", "install"} <= set(report.stages)
        assert math.isclose(report.seconds, sum(report.stages.values()), rel_tol=1e-6)
        assert report.pause_seconds > 0
        assert receiver.update() is None

        outcome = publisher.wait(version=7, timeout=SECONDS, min_replicas=1)
        assert (outcome.version, outcome.run, outcome.revision) == (7, "first", 1)
        assert len(outcome.serving) == 1 and not outcome.dropped
        assert client.wait(7, state="serving").serving == outcome.serving
        with raises(RefitTimeout):
            publisher.wait(7, 0.05, min_replicas=2)

        status = client.status()
        (rank,), (replica,) = status.trainers, status.replicas
        for value, fields in [(status, STATUS), (rank, TRAINER), (replica, REPLICA)]:
            assert set(fields.split()) <= set(dir(value))
        assert (status.run, status.version, status.revision, status.error) == ("first", 7, 1, None)
        assert list(status.retained_revisions) == [1]
        assert (rank.rank, rank.world_size, rank.version, rank.attached) == (0, 1, 7, True)
        assert (replica.name, replica.state, replica.ready) == (*outcome.serving, "serving", True)
        assert (replica.version, replica.revision, replica.target_version) == (7, 1, 7)
        assert replica.last_refit.version == 7


def modes():
    trainer = model()
    with ExitStack() as stack:
        address = stack.enter_context(Rendezvous()).address
        publisher = Publisher(trainer, rendezvous=address, retain=3, delta=True, transport="auto")
        stack.enter_context(publisher)
        engines = {mode: model() for mode in ("staged", "device", "direct")}
        receivers = {
            mode: stack.enter_context(Receiver(engine, rendezvous=address, mode=mode))
            for mode, engine in engines.items()
        }
        places = {mode: engine.weight.data_ptr() for mode, engine in engines.items()}
        for version in (1, 2, 3):
            trainer.weight.data[version, 0] += 1
            publisher.publish(version)
            for mode, engine in engines.items():
                assert receivers[mode].update(version, SECONDS).version == version
                assert_same(engine, trainer)
                assert engine.weight.data_ptr() == places[mode]
            assert len(publisher.wait(version, SECONDS, min_replicas=3).serving) == 3
        with Client(address) as client:
            assert sorted(client.status().retained_revisions) == [1, 2, 3]


def transports_and_live_tensors():
    for transport, options in [
        ("sendrecv", {"snapshot": True, "retain": 1, "delta": False}),
        ("nixl", {"snapshot": False, "delta": None}),
    ]:
        trainer, engine, rendezvous = model(), model(), Rendezvous()
        common = {"rendezvous": rendezvous.address, "transport": transport}
        publisher = Publisher(weights=trainer.state_dict, **common, **options)
        receiver = Receiver(model=engine, **common)
        for version in (0, 1):
            train(trainer)
            publisher.publish(version)
            assert receiver.update(version=version, timeout=SECONDS).transport == transport
            publisher.wait(version)
            assert_same(engine, trainer)
        receiver.close()
        publisher.close()
        rendezvous.close()


def resharding():
    """Two trainer ranks hold rows of a fused weight. Two engine ranks want its parts' columns."""
    fused, norm = torch.randn(8, 6), torch.randn(6)

    def convert(weights):
        gate, up = weights["fused"].bfloat16().chunk(2)
        return {"gate": gate, "up": up, "norm": weights["norm"]}

    def rows(first, last):
        return Shard(tensor=fused[first:last], offset=(first, 0), shape=(8, 6))

    def engine_rank(rank, address):
        shapes = {"gate": (4, 3), "up": (4, 3), "norm": (6,), "vision": (2,)}
        engine = torch.nn.ParameterDict({name: torch.ones(size) for name, size in shapes.items()})

        def load(weights):
            for name, weight in weights:
                if name != "norm":
                    engine[name].data.copy_(weight.narrow(1, 3 * rank, 3))
            engine["norm"].data.copy_(weights["norm"])

        receiver = Receiver(
            engine,
            load=load,
            rendezvous=address,
            group="pair",
            rank=rank,
            world_size=2,
            frozen=["vis*"],
            self_check=True,
        )
        return engine, receiver

    with ExitStack() as stack:
        address = stack.enter_context(Rendezvous()).address
        shards = [[rows(0, 1), rows(5, 8)], Shard(fused[1:5], (1, 0), (8, 6))]
        for rank, shard in enumerate(shards):
            publisher = Publisher(
                {"fused": shard, "norm": norm},
                rendezvous=address,
                rank=rank,
                world_size=2,
                run="sharded",
                dtype=lambda name: None if name == "norm" else torch.bfloat16,
                convert=convert,
            )
            stack.enter_context(publisher).publish(1)
        engines, receivers = zip(*(engine_rank(rank, address) for rank in range(2)), strict=True)
        for receiver in receivers:
            stack.enter_context(receiver)
        with ThreadPoolExecutor(2) as pool:
            reports = list(pool.map(lambda receiver: receiver.update(1, SECONDS), receivers))
        for rank, engine in enumerate(engines):
            expected = fused.bfloat16().float().narrow(1, 3 * rank, 3)
            assert torch.equal(torch.cat([engine["gate"], engine["up"]]), expected)
            assert torch.equal(engine["norm"], norm)
            assert torch.equal(engine["vision"], torch.ones(2))
            assert reports[rank].needed_bytes == 8 * 3 * 2 + norm.nbytes


def refusals():
    weight = torch.randn(32, 64)
    with (
        Rendezvous() as rendezvous,
        Publisher(lambda: [("weight", weight)], rendezvous=rendezvous.address) as publisher,
    ):
        publisher.publish(1)
        misshapen = torch.nn.Linear(3, 3, bias=False)
        for engine, kind in [(model(), IncompleteRefit), (misshapen, UnsupportedReshard)]:
            before = engine.weight.clone()
            with Receiver(engine, rendezvous=rendezvous.address) as receiver, raises(kind):
                receiver.update(1, SECONDS)
            assert torch.equal(engine.weight, before)
        with raises(errors.Unauthorized):
            Client(f"kuberefit://{'0' * 32}@{rendezvous.address.rpartition('@')[2]}")


@contextmanager
def running(*arguments):
    process = subprocess.Popen([*KUBEREFIT, *map(str, arguments)])
    try:
        yield
        process.terminate()
        assert process.wait(SECONDS) == 0
    finally:
        process.kill()
        process.wait()


def commands():
    trainer, engine = model(), model().bfloat16()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        address_file, agent_socket = folder / "job.address", folder / "agent.sock"
        rendezvous_port, sidecar = free_port(), f"unix://{agent_socket}"
        flags = "--host", "127.0.0.1", "--port", 0, "--metrics-port", rendezvous_port
        flags += "--address-file", address_file, "--log-format", "json"
        stack.enter_context(running("rendezvous", *flags))
        address = eventually(lambda: address_file.exists() and address_file.read_text().strip())
        eventually(lambda: get(rendezvous_port, "/healthz"))

        agent_port = free_port()
        flags = "--rendezvous", address, "--socket", agent_socket, "--log-format", "json"
        flags += "--pod", "pod-0", "--replica", "replica-0", "--role", "auto"
        flags += "--http-host", "127.0.0.1", "--http-port", agent_port, "--interface", "lo"
        stack.enter_context(running("agent", *flags))
        eventually(lambda: get(agent_port, "/healthz"))

        os.environ["KUBEREFIT_RENDEZVOUS"] = address
        stack.callback(os.environ.pop, "KUBEREFIT_RENDEZVOUS")
        publisher = stack.enter_context(Publisher(trainer, rendezvous=None, dtype=torch.bfloat16))
        receiver = stack.enter_context(Receiver(engine, rendezvous=sidecar))
        assert get(agent_port, "/readyz") is None
        publisher.publish(5)
        receiver.update(5, SECONDS)
        assert torch.equal(engine.weight, trainer.weight.bfloat16())
        stack.enter_context(Client()).wait(5, SECONDS)
        eventually(lambda: get(agent_port, "/readyz"))

        command = [*KUBEREFIT, "status", "--rendezvous", sidecar, "-o", "json"]
        status = json.loads(subprocess.check_output(command, timeout=SECONDS))
        (rank,), (replica,) = status["trainers"], status["replicas"]
        for value, keys in [(status, STATUS), (rank, TRAINER), (replica, REPLICA)]:
            assert set(keys.split()) <= set(value)
        assert set(REPORT.split()) <= set(replica["last_refit"])
        assert (status["version"], replica["state"], replica["pods"]) == (5, "serving", ["pod-0"])

        metrics = get(rendezvous_port, "/metrics").splitlines()
        for sample in [
            "kuberefit_committed_revision 1.0",
            "kuberefit_committed_version 5.0",
            "kuberefit_commit_refused 0.0",
            "kuberefit_trainer_ranks 1.0",
            "kuberefit_ready_replicas 1.0",
            'kuberefit_replicas{state="serving"} 1.0',
        ]:
            assert sample in metrics, sample
        metrics = get(agent_port, "/metrics")
        for text in [
            "# TYPE kuberefit_stage_seconds histogram",
            "# TYPE kuberefit_pause_seconds histogram",
            "# TYPE kuberefit_pulled_bytes_total counter",
            "# TYPE kuberefit_failures_total counter",
            "# TYPE kuberefit_version_lag gauge",
            "kuberefit_agent_connected 1.0",
            'stage="pull"',
            'stage="install"',
            'holder="trainer"',
            'transport="',
            'replica="',
        ]:
            assert text in metrics, text

        # A sidecar goes on serving the snapshots of a trainer that has closed.
        train(trainer)
        publisher.close()
        with Publisher(trainer, rendezvous=sidecar, run="second") as publisher:
            publisher.publish(1)
            stack.enter_context(Client(sidecar)).wait(1, SECONDS, state="staged")
        late = model()
        with Receiver(late, rendezvous=address) as receiver:
            assert receiver.update(1, SECONDS).run == "second"
        assert_same(late, trainer)


def flags_that_need_a_cluster():
    for command, flags in {
        "rendezvous": "--identity --managed",
        "agent": "--job --kubeconfig",
        "status": "--namespace --context --watch --output",
    }.items():
        plain = os.environ | {"TERM": "dumb", "COLUMNS": "200"}
        text = subprocess.check_output([*KUBEREFIT, command, "--help"], env=plain, text=True)
        assert set(flags.split()) <= set(text.replace(",", " ").split()), text


if __name__ == "__main__":
    os.environ.pop("KUBEREFIT_RENDEZVOUS", None)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")
    torch.manual_seed(0)
    for part in (
        names_and_errors,
        results,
        modes,
        transports_and_live_tensors,
        resharding,
        refusals,
        commands,
        flags_that_need_a_cluster,
    ):
        print(part.__name__, flush=True)
        part()
    print("All of 0.1.0 works.")
