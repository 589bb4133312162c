import os
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest

from kuberefit.errors import InvalidMessage, RefitError, TransferFailed
from kuberefit.net.mover import Mover
from kuberefit.net.transports import host
from kuberefit.net.transports.nixl import library
from kuberefit.v1.transport_pb2 import Endpoint
from tests.transport.machines import pretend_rdma
from tests.transport.peers import WAIT, eventually, ints, new_selector, registered, start_copy


@pytest.fixture(scope="module")
def holder():
    with closing(new_selector("auto")) as selector:
        selector.serve("memory")
        selector.data = registered(selector, np.ones(64, np.uint8))
        yield selector


def altered(endpoint, **fields):
    copy = Endpoint.FromString(endpoint.SerializeToString())
    for name, value in fields.items():
        setattr(copy, name, value)
    return copy


def chosen(holder, endpoint):
    with closing(new_selector()) as reader:
        into = registered(reader, np.zeros(64, np.uint8))
        link = reader.link(endpoint, "auto")
        assert start_copy(link, holder.data.ctypes.data, into).wait(WAIT) and into.all()
        return link.name


@pytest.mark.parametrize(
    ("same_domain", "our_rdma", "their_rdma", "expected"),
    [
        (True, False, False, "nixl"),
        (False, False, False, "sendrecv"),
        (False, True, False, "sendrecv"),
        (False, False, True, "sendrecv"),
        (False, True, True, "nixl"),
    ],
)
def test_auto_takes_nixl_only_where_it_avoids_tcp(
    monkeypatch, same_domain, our_rdma, their_rdma, expected
):
    if our_rdma:
        pretend_rdma(monkeypatch)
    with closing(new_selector("auto")) as holder:
        holder.data = registered(holder, np.ones(64, np.uint8))
        endpoint = altered(holder.endpoint(), rdma=their_rdma)
        if not same_domain:
            endpoint.memory_domain = "another host"
        assert chosen(holder, endpoint) == expected


def test_with_no_rdma_auto_starts_nixl_only_for_a_reader_on_this_host():
    with closing(new_selector()) as holder:
        holder.serve("auto")
        holder.expect_reader(host.Domains("another host", "another host"))
        assert not holder.endpoint().HasField("nixl")
        holder.expect_reader(host.Domains.here())
        assert holder.endpoint().nixl.metadata and not holder.endpoint().nixl.tcp


@pytest.mark.parametrize("place", ["this host", "another host"])
def test_auto_takes_sendrecv_where_ucx_could_take_tcp(place):
    with closing(new_selector("nixl")) as holder, closing(new_selector("nixl")) as reader:
        holder.data = registered(holder, np.ones(64, np.uint8))
        endpoint = altered(holder.endpoint())
        if place == "another host":
            endpoint.memory_domain = place
            assert chosen(holder, endpoint) == "sendrecv"
        assert reader.link(endpoint, "auto").name == "sendrecv"


@pytest.mark.parametrize("first", ["holder", "reader"])
def test_reads_go_on_when_a_job_changes_from_auto_to_nixl_by_name(first):
    with closing(new_selector("auto")) as holder, closing(new_selector("auto")) as reader:
        data, into = registered(holder, np.ones(64, np.uint8)), np.zeros(64, np.uint8)
        registered(reader, into)
        turns = {"holder": ("nixl", "auto"), "reader": ("auto", "nixl")}
        for served, choice in (("auto", "auto"), turns[first], ("nixl", "nixl")):
            into[:] = 0
            holder.serve(served)
            link = reader.link(holder.endpoint(), choice)
            assert start_copy(link, data.ctypes.data, into).wait(WAIT)
            assert into.all() and link.name == "nixl"
        assert holder.endpoint().nixl.tcp and reader.endpoint().nixl.tcp


def test_two_agents_with_no_memory_domain_do_not_share_one(holder, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    assert chosen(holder, altered(holder.endpoint(), memory_domain="")) == "sendrecv"


def test_auto_goes_on_with_a_warning_when_nixl_does_not_start(holder, monkeypatch, caplog):
    def fail(name, interface, **options):
        raise TransferFailed("NIXL does not start: no UCX plugin.")

    monkeypatch.setattr(library, "start", fail)
    assert chosen(holder, holder.endpoint()) == "sendrecv"
    assert "no UCX plugin" in caplog.text
    with closing(new_selector()) as reader, pytest.raises(TransferFailed, match="no UCX plugin"):
        reader.link(holder.endpoint(), "nixl")


def test_an_unknown_transport_or_interface_is_named():
    with closing(new_selector()) as selector, pytest.raises(RefitError, match=r"'nccl'.*sendrecv"):
        selector.serve("nccl")
    with pytest.raises(RefitError, match=r"'nope0'.*lo"):
        Mover("holder", interface="nope0", host="127.0.0.1", folder=None)


def test_a_named_interface_wins_over_the_host():
    with closing(Mover("holder", interface="lo", host="127.0.0.9", folder=None)) as mover:
        mover.serve("sendrecv")
        assert mover.contact.host == mover._selector.endpoint().sendrecv.host == "127.0.0.1"


@pytest.mark.parametrize("regions", [b"\0" * 31, ints(1, 0, -1, -1), ints(1, 2**62, 2**62, -1)])
def test_a_malformed_list_of_regions_is_refused(holder, regions):
    with closing(new_selector()) as reader, pytest.raises(InvalidMessage, match="regions"):
        reader.link(altered(holder.endpoint(), regions=bytes(regions)), "sendrecv")


def test_malformed_nixl_metadata_is_refused(holder):
    endpoint = altered(holder.endpoint())
    endpoint.nixl.metadata = b"junk"
    with closing(new_selector()) as reader, pytest.raises(TransferFailed, match=endpoint.agent):
        reader.link(endpoint, "nixl")


def test_closing_leaves_no_thread_and_no_socket(holder):
    def read_and_close():
        with closing(new_selector("auto")) as selector:
            data = registered(selector, np.zeros(64, np.uint8))
            for choice in ("nixl", "sendrecv"):
                link = selector.link(selector.endpoint(), choice)
                assert start_copy(link, data.ctypes.data, data[32:]).wait(WAIT)
        return selector, link

    def in_use():
        return np.array([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])

    read_and_close()
    before, threads = in_use(), set(threading.enumerate())
    kept = read_and_close()
    eventually(lambda: (in_use() <= before).all())
    assert kept and set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [("", True), ("all", True), ("tcp", False), ("sm,tcp", True), ("^cma", False), ("^ib", True)],
)
def test_ucx_tls_can_rule_out_the_memory_domain(monkeypatch, setting, allowed):
    monkeypatch.setenv("UCX_TLS", setting)
    assert bool(host.Domains.here().host) == allowed


HOST_PROGRAM = """
import logging, os, sys
handler = logging.FileHandler(sys.argv[1], mode="w")
logging.basicConfig(handlers=[handler], level="INFO")
environment = dict(os.environ)

from kuberefit.net.transports.selector import TransportSelector
selector = TransportSelector("agent")
selector.endpoint()
selector.serve("auto")
assert not any(name.startswith("nixl") for name in sys.modules)
selector.expect_reader(selector.domains)
assert selector.endpoint().nixl.metadata and "torch" not in sys.modules
selector.close()

assert logging.raiseExceptions and not logging.getLogger("nixl").handlers
assert dict(os.environ) == environment
logging.info("still logging")
"""


def test_starting_leaves_the_host_programs_logging_and_stdout_alone(tmp_path):
    command = [sys.executable, "-c", HOST_PROGRAM, tmp_path / "log"]
    environment = {**os.environ, "UCX_LOG_LEVEL": "info"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert "UCX" in result.stderr
    assert "still logging" in (tmp_path / "log").read_text()
