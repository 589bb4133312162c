"""A job with no Kubernetes: a trainer and an engine on two hosts, each beside its own agent.

Each host has two interfaces. The rendezvous is reached over eth0, and weights are to take eth1.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

import kuberefit
from kuberefit.net.address import Address
from tests.support.netns import Network
from tests.transport.peers import WAIT, eventually, peer

ETH_P_ALL, SO_RCVBUFFORCE = 3, 33
SIDE = 1024
NBYTES = 4 * SIDE * SIDE


def weights_of(version):
    return torch.rand(SIDE, SIDE, generator=torch.Generator().manual_seed(version))


def train(pipe, host, path):
    host.enter()
    weights = {}
    with kuberefit.Publisher(lambda: weights, rendezvous=f"unix://{path}") as publisher:
        while (version := pipe.recv()) != "leave":
            weights["weight"] = weights_of(version)
            publisher.publish(version)


def serve(pipe, host, path):
    host.enter()
    model = torch.nn.Linear(SIDE, SIDE, bias=False)
    with kuberefit.Receiver(model, rendezvous=f"unix://{path}") as receiver:
        while (version := pipe.recv()) != "leave":
            report = receiver.update(version, WAIT)
            exact = torch.equal(model.weight, weights_of(version))
            pipe.send((exact, report.transport, report.revision))


@contextmanager
def program(host, *arguments, **environment):
    command = host.command(sys.executable, "-m", "kuberefit", *arguments)
    with subprocess.Popen(command, env=os.environ | environment) as process:
        try:
            yield process
        finally:
            process.kill()


def marked_refits(pipe, host):
    """Refits whole tiles and then a patch, and says which of their markers were in a packet."""
    host.enter()
    os.environ["UCX_TLS"] = "tcp"
    packets, found = bytearray(), []
    trainer, engine = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)
    with (
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL)) as capture,
        kuberefit.Rendezvous() as meeting,
        kuberefit.Publisher(trainer, rendezvous=meeting.address) as publisher,
        kuberefit.Receiver(engine, rendezvous=meeting.address) as receiver,
    ):
        capture.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 26)
        capture.bind(("lo", 0))
        for version in (1, 2):
            marker = trainer.weight.data[version, :8].uniform_().numpy().tobytes()
            publisher.publish(version)
            receiver.update(version, WAIT)
            with suppress(BlockingIOError):
                while True:
                    packets += capture.recv(1 << 17, socket.MSG_DONTWAIT)
            found.append(marker in packets)
        exact = torch.equal(trainer.weight, engine.weight)
        pipe.send((exact, len(packets) > trainer.weight.nbytes, found))


def test_with_the_defaults_no_packet_shows_a_tile_or_a_patch():
    with Network() as network, peer(marked_refits, network.host()) as job:
        assert job.hear() == (True, True, [False, False])


def test_a_refit_crosses_two_hosts_and_goes_on_after_the_rendezvous_restarts(tmp_path):
    address_file = tmp_path / "job.address"
    with Network() as control, Network(number=1) as fabric, ExitStack() as stack:
        trainer_host, engine_host = control.host(), control.host()
        options = "--host", trainer_host.address, "--address-file", address_file
        rendezvous = stack.enter_context(program(trainer_host, "rendezvous", *options))
        eventually(address_file.exists)
        address = address_file.read_text()
        assert Address.parse(address).certificate

        def start(host, main):
            fabric.attach(host, "eth1")
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
            path = Path(folder) / "agent.sock"
            arguments = "agent", "--socket", path, "--interface", "eth1", "--pod", main.__name__
            # Real hosts cannot read each other's memory, and UCX_TLS makes it so for these.
            stack.enter_context(
                program(host, *arguments, KUBEREFIT_RENDEZVOUS=address, UCX_TLS="tcp")
            )
            eventually(path.exists)
            return stack.enter_context(peer(main, host, path))

        trainer, engine = start(trainer_host, train), start(engine_host, serve)

        def refit(version):
            trainer.pipe.send(version)
            engine.pipe.send(version)
            exact, transport, revision = engine.hear()
            assert exact and transport == "sendrecv"
            return revision

        revisions = [refit(1), refit(2)]
        rendezvous.kill()
        rendezvous.wait()
        stack.enter_context(program(trainer_host, "rendezvous", *options))
        revisions.append(refit(3))

        assert address_file.read_text() == address
        assert revisions == sorted(set(revisions))
        assert trainer_host.sent_bytes("eth1") > 3 * NBYTES
        assert trainer_host.sent_bytes("eth0") < NBYTES / 10
        assert (trainer.exit_code(), engine.exit_code()) == (0, 0)
