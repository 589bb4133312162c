import socket
import struct
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import kuberefit
from kuberefit import (
    Client,
    IncompleteRefit,
    Publisher,
    Receiver,
    RefitError,
    Rendezvous,
    Shard,
    errors,
)
from kuberefit.agent.pipe import SocketPipe
from kuberefit.errors import OutOfSharedMemory, Unauthorized, Unreachable
from kuberefit.net import protocol
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.v1.sidecar_pb2 import ToRank
from tests.refit.rig import WAIT, Engine, eventually, known_failure, weights

CONNECT = {
    "publisher": lambda address: Publisher(weights(1), rendezvous=address, transport="memory"),
    "receiver": lambda address: Receiver(Engine(), rendezvous=address, transport="memory"),
    "client": Client,
}


@pytest.mark.parametrize("mode", ["staged", "direct"])
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"norm": None}, IncompleteRefit, "norm"),
        ({"norm": torch.zeros(15)}, RefitError, "norm"),
        ({"norm": Shard(torch.zeros(9), (0,), (16,))}, IncompleteRefit, r"gap.*norm.*\[9:16\]"),
    ],
    ids=["missing tensor", "wrong shape", "gap"],
)
def test_a_bad_version_is_refused_on_both_sides_and_the_weights_stay(
    job, mode, change, kind, message
):
    source = weights(1)
    publisher, (model, receiver) = job.publisher(lambda: source), job.engine(mode=mode)
    publisher.publish(1)
    receiver.update(1, WAIT)
    source = {name: value for name, value in (weights(2) | change).items() if value is not None}
    publisher.publish(2)
    with pytest.raises(kind, match=message):
        receiver.update(2, WAIT)
    with pytest.raises(kind, match=message):
        publisher.wait(2, WAIT)
    status = job.client.status()
    assert "norm" in (status.error or status.replicas[0].error)
    assert model.holds(weights(1)) and receiver.version == 1 and status.replicas[0].ready

    source = weights(3)
    publisher.publish(3)
    receiver.update(3, WAIT)
    assert model.holds(weights(3))


def test_an_engine_that_only_polls_hears_of_a_refusal_once(job):
    _, receiver = job.engine()
    job.publisher({"norm": torch.zeros(16)}).publish(1)
    with pytest.raises(IncompleteRefit, match="by_rows"):
        eventually(receiver.update)
    assert receiver.update() is None


@pytest.mark.parametrize("connect", CONNECT.values(), ids=CONNECT)
def test_a_wrong_token_is_named_and_not_repeated(connect):
    with Rendezvous(token="right/ ü@") as rendezvous:
        Client(rendezvous.address).close()
        with pytest.raises(Unauthorized, match="token") as raised:
            connect(rendezvous.address.replace("right", "wrong"))
        assert "wrong" not in str(raised.value) and "right" not in repr(rendezvous)


@pytest.mark.parametrize("connect", CONNECT.values(), ids=CONNECT)
def test_an_unreachable_rendezvous_or_sidecar_is_named(connect, monkeypatch, job):
    for module in ("agent.connection", "agent.attachment", "client"):
        monkeypatch.setattr(f"kuberefit.{module}.CONNECT_SECONDS", 0.3)
    job.rendezvous.close()
    with pytest.raises(Unreachable, match=Address.parse(job.address).target):
        connect(job.address)
    with pytest.raises(Unreachable, match="absent"):
        connect(f"unix://{job.folder}/absent")
    with pytest.raises(RefitError, match="not a rendezvous address"):
        connect("kuberefit://token@a..b:1")
    with pytest.raises(RefitError, match="not a rendezvous address"):
        connect("127.0.0.1:1")


def test_every_call_needs_the_token_but_health_does_not(job):
    address = Address.parse(job.address)
    with RendezvousClient(replace(address.limited_to(Access.READ), token="wrong")) as connection:
        for call in [
            lambda: next(connection.join(iter([pb.JoinRequest()]))[0]),
            lambda: connection.find_holders(Commit()),
            lambda: connection.fetch(["x"]),
            connection.fleet,
            lambda: connection.wait(pb.WaitRequest(timeout_seconds=WAIT)),
            lambda: connection.set_policy(Policy()),
        ]:
            with pytest.raises(Unauthorized):
                call()


@pytest.mark.parametrize(
    ("module", "sidecar", "other"),
    [("rendezvous.client", False, "the rendezvous"), ("agent.connection", True, "the sidecar")],
)
def test_another_protocol_is_refused_at_once_with_both_releases(
    job, monkeypatch, module, sidecar, other
):
    address = job.pod("p").address if sidecar else job.address
    if sidecar:
        monkeypatch.setattr(f"kuberefit.{module}.PROTOCOL", 99)
        monkeypatch.setattr(f"kuberefit.{module}.release", lambda: "9.9.0")
    else:
        later = vars(protocol) | {"PROTOCOL": 99, "release": lambda: "9.9.0"}
        monkeypatch.setattr(f"kuberefit.{module}.protocol", SimpleNamespace(**later))
    both = rf"{protocol.release()} .* in {other} cannot work with kuberefit 9.9.0 .*same release"
    with pytest.raises(Unauthorized, match=both):
        CONNECT["receiver"](address)
    Client(job.address).close()


@pytest.mark.parametrize(
    ("make", "argument", "value", "kind"),
    [
        *(("publisher", name, "false", TypeError) for name in ("snapshot", "delta", "retain")),
        *(("publisher", name, "bfloat16", TypeError) for name in ("dtype", "convert", "rank")),
        ("publisher", "require_finite", "no", TypeError),
        ("publisher", "retain", 0, ValueError),
        ("publisher", "vocab_size", 0, ValueError),
        ("publisher", "world_size", 1 << 20, ValueError),
        ("publisher", "run", 7, TypeError),
        ("publisher", "run", "r" * 2000, ValueError),
        ("receiver", "load", "load_weights", TypeError),
        ("receiver", "frozen", [1], TypeError),
        ("receiver", "frozen", 7, TypeError),
        ("receiver", "self_check", "false", TypeError),
        ("receiver", "group", 3, TypeError),
        ("receiver", "world_size", 1.0, TypeError),
        ("receiver", "mode", "Staged", ValueError),
        ("receiver", "transport", "rdma", ValueError),
    ],
    ids=lambda value: f"{value!s:.16}",
)
def test_a_wrong_argument_is_named_by_the_constructor(make, argument, value, kind):
    given, cls = (weights(1), Publisher) if make == "publisher" else (Engine(), Receiver)
    with pytest.raises(kind, match=argument):
        cls(given, rendezvous="kuberefit://token@127.0.0.1:1", **{argument: value})


def test_a_wrong_argument_is_named_by_the_call(job):
    publisher, (_, receiver) = job.publisher(weights(1)), job.engine()
    for argument, kind, call in [
        ("model", TypeError, lambda: Receiver(weights(1), rendezvous=job.address)),
        ("weights", TypeError, lambda: Publisher("model.safetensors", rendezvous=job.address)),
        ("port", TypeError, lambda: Rendezvous(port="7630")),
        ("version", TypeError, lambda: publisher.publish(1.0)),
        ("version", ValueError, lambda: receiver.update(-1)),
        ("timeout", ValueError, lambda: receiver.update(1, 1e10)),
        ("timeout", ValueError, lambda: job.client.wait(1, float("nan"))),
        ("timeout", TypeError, lambda: publisher.wait(1, "60")),
        ("min_replicas", TypeError, lambda: publisher.wait(1, min_replicas=0.5)),
        ("run", TypeError, lambda: job.client.wait(1, run=1)),
        ("run", ValueError, lambda: receiver.update(run="with no version")),
    ]:
        with pytest.raises(kind, match=argument):
            call()


def test_every_error_and_result_is_exported():
    kinds = {n for n, kind in vars(errors).items() if isinstance(kind, type)}
    for name in kinds | {"Outcome", "Report", "Status"}:
        assert name in kuberefit.__all__ and getattr(kuberefit, name).__name__ == name


def test_versions_must_grow(job):
    publisher = job.publisher(weights(1))
    publisher.publish(0)
    with pytest.raises(RefitError, match="cannot follow version 0"):
        publisher.publish(0)


@pytest.mark.parametrize("frame", [struct.pack("<I", 1 << 31), b"\3\0\0\0\xff\xff\xff"])
def test_the_sidecar_refuses_a_bad_frame_and_goes_on(job, frame):
    pod = job.pod("p")
    raw = socket.socket(socket.AF_UNIX)
    raw.connect(str(pod.folder / "s"))
    raw.sendall(frame)
    pipe = SocketPipe(raw, ToRank.FromString)
    assert pipe.receive()[0].refusal.reason == "InvalidMessage"
    pipe.close()
    job.trainer(rendezvous=pod.address).publish(1)
    job.client.wait(1, WAIT, state="committed")


def test_a_volume_that_is_too_small_is_refused_with_the_size_needed(job, monkeypatch):
    def full(descriptor, offset, size):
        raise OSError(28, "No space left on device")

    pod = job.pod("p")
    model, receiver = job.engine(rows=100_000, rendezvous=pod.address)
    with monkeypatch.context() as patch:
        patch.setattr("os.posix_fallocate", full)
        cramped = job.trainer(rows=100_000, rendezvous=pod.address)
        with pytest.raises(OutOfSharedMemory, match=r"13 MiB.*agent\.sharedMemory"):
            cramped.publish(1)
        cramped.close()
        trainer = job.trainer(rows=100_000)
        trainer.publish(1)
        with pytest.raises(OutOfSharedMemory, match="13 MiB"):
            receiver.update(1, WAIT)
        assert model.untouched
    job.client.wait(1, WAIT, state="committed")
    eventually(lambda: not known_failure(receiver))
    assert eventually(receiver.update).version == 1
    assert model.holds(trainer.full)


def test_arguments_as_a_config_file_or_the_environment_gives_them_are_taken(job):
    job.publisher(weights(1), convert={}, dtype=False, run=b"run", delta="true").publish(1)
    for self_check in (None, "1"):
        model, receiver = job.engine(self_check=self_check, group=0)
        assert receiver.update(1, WAIT).run == "run" and model.holds(weights(1))
