"""The transports between two network namespaces."""

import re
import subprocess
from contextlib import closing

import numpy as np
import pytest

from kuberefit.net.transports.host import address_of
from kuberefit.v1.transport_pb2 import Endpoint
from tests.support.netns import Network
from tests.transport.peers import MIB, WAIT, new_selector, noise, peer, registered, start_copy

SIZE = 8 * MIB


def hold(pipe, host, choice):
    host.enter()
    with closing(new_selector(choice, host=address_of("eth0"))) as selector:
        data = registered(selector, noise(SIZE))
        pipe.send((selector.endpoint().SerializeToString(), data.ctypes.data))
        pipe.recv()


def read(pipe, host, choice, endpoint, address):
    """For each timeout that it is sent, it waits that long for one read and says how that went."""
    host.enter()
    with closing(new_selector(host=host.address)) as selector:
        into = registered(selector, np.zeros(SIZE, np.uint8))
        link = selector.link(Endpoint.FromString(endpoint), choice)
        transfer = None
        while (timeout := pipe.recv()) != "leave":
            if transfer is None or transfer.settled:
                into[:] = 0
                transfer = start_copy(link, address, into)
            pipe.send((link.name, transfer.wait(timeout), np.array_equal(into, noise(SIZE))))


def outcome(reader, timeout):
    reader.pipe.send(timeout)
    return reader.hear()


@pytest.mark.parametrize(("choice", "name"), [("nixl", "nixl"), ("auto", "sendrecv")])
def test_a_read_crosses_the_link_and_outlasts_a_pulled_cable(choice, name, monkeypatch):
    # Or the two would share a memory domain, and the bytes would pass the link by.
    monkeypatch.setenv("UCX_TLS", "tcp")
    with Network() as network:
        there, here = network.host(), network.host()
        with (
            peer(hold, there, choice) as holder,
            peer(read, here, choice, *holder.hear()) as reader,
        ):
            assert outcome(reader, WAIT) == (name, True, True)
            assert SIZE < there.sent_bytes() < 1.25 * SIZE
            network.plug(there.address, False)
            assert outcome(reader, 0.3) == (name, False, False)
            network.plug(there.address, True)
            assert outcome(reader, WAIT) == (name, True, True)
            assert (reader.exit_code(), holder.exit_code()) == (0, 0)


def listening(host):
    """The address of each TCP port that is open there."""
    table = subprocess.check_output(host.command("ss", "-Hltn"), text=True)
    return re.findall(r"^LISTEN\s+\d+\s+\d+\s+(\S+):\d+", table, re.MULTILINE)


@pytest.mark.parametrize("choice", ["auto", "sendrecv", "nixl"])
def test_a_holder_listens_on_its_interface_alone_and_on_one_port_unless_nixl_is_named(choice):
    with Network() as network, Network(number=1) as other:
        host = network.host()
        other.attach(host, "eth1")
        with peer(hold, host, choice) as holder:
            holder.hear()
            addresses = listening(host)
    assert set(addresses) == {host.address} and (len(addresses) > 1) == (choice == "nixl")


def test_auto_reads_from_this_host_by_nixl_with_no_port_and_no_packet():
    with Network() as network:
        there, here = network.host(), network.host()
        with (
            peer(hold, there, "auto") as holder,
            peer(read, here, "auto", *holder.hear()) as reader,
        ):
            assert outcome(reader, WAIT) == ("nixl", True, True)
            assert (listening(there), listening(here)) == ([there.address], [here.address])
            assert there.sent_bytes() + there.sent_bytes("lo") < SIZE / 1000
