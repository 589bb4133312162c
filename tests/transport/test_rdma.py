"""Whether RDMA counts as working, and what follows. NIXL is real, and the devices are not."""

import resource
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from kuberefit.errors import TransferFailed
from kuberefit.net.transports.nixl import library, rdma
from kuberefit.net.transports.nixl.agent import NixlAgent
from kuberefit.net.transports.nixl.backend import TCP_WINDOW
from kuberefit.net.transports.regions import HOST
from kuberefit.tiles.arena import Region
from tests.transport.machines import add_device, pretend_gpus, pretend_rdma
from tests.transport.peers import (
    MIB,
    WAIT,
    holder_process,
    new_selector,
    noise,
    registered,
    start_copy,
)

GID = "fe80:0000:0000:0000:0a00:27ff:fe00:0001"


@pytest.fixture
def posted(monkeypatch):
    """The size of each read that NIXL is given."""
    sizes, post = [], NixlAgent.post

    def record(agent, holder, read):
        sizes.append(int(read.sizes.sum()))
        return post(agent, holder, read)

    monkeypatch.setattr(NixlAgent, "post", record)
    return sizes


def test_only_a_device_that_is_up_given_to_us_and_has_an_address_counts(tmp_path):
    add_device(tmp_path, 0)
    add_device(tmp_path, 1, state="1: DOWN")
    add_device(tmp_path, 2, given=False)
    add_device(tmp_path, 3, layer="Ethernet")
    add_device(tmp_path, 4, layer="Ethernet", gid=GID)
    add_device(tmp_path, 5, driver="efa")
    assert rdma.survey(tmp_path) == rdma.Verdict(("mlx5_0", "mlx5_4"))


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"UCX_TLS": "all"},
        {"UCX_TLS": "tcp"},
        {"UCX_TLS": "^cma"},
        {"UCX_TLS": "rc,sm,\\tcp"},
        {"UCX_MM_ERROR_HANDLING": "y"},
    ],
    ids=str,
)
def test_a_device_on_which_ucx_does_not_start_is_no_rdma_whatever_else_it_may_use(
    tmp_path, monkeypatch, variables
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = rdma.probe(add_device(tmp_path))
    assert not found.devices and "does not start on mlx5_0" in found.problem
    library.start("afterwards", "lo")


def test_a_limit_on_locked_memory_is_no_rdma(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 * MIB, 8 * MIB))
    found = rdma.probe(add_device(tmp_path, capabilities=0))
    assert not found.devices and "8,192 KiB" in found.problem and "IPC_LOCK" in found.remedy


def test_when_the_probe_fails_auto_takes_sendrecv_and_nixl_keeps_its_window(
    tmp_path, monkeypatch, caplog, posted
):
    monkeypatch.setattr(rdma, "probe", partial(rdma.probe, add_device(tmp_path)))
    with holder_process("nixl", 4 * MIB) as holder, closing(new_selector("auto")) as reader:
        assert "does not start on mlx5_0" in caplog.text and not reader.endpoint().rdma
        holder.endpoint.rdma, holder.endpoint.memory_domain = True, "another host"
        assert reader.link(holder.endpoint, "auto").name == "sendrecv"
        into = registered(reader, np.zeros(4 * MIB, np.uint8))
        assert start_copy(reader.link(holder.endpoint, "nixl"), holder.address, into).wait(WAIT)
        assert np.array_equal(into, noise(4 * MIB)) and max(posted) == TCP_WINDOW


@pytest.mark.parametrize(("choice", "taken"), [("auto", "sendrecv"), ("nixl", "nixl")])
def test_with_rdma_only_the_choice_of_nixl_by_name_lets_it_use_tcp(monkeypatch, choice, taken):
    with monkeypatch.context() as theirs:
        theirs.setenv("UCX_TLS", "tcp")
        holder = new_selector("nixl")
    pretend_rdma(monkeypatch)
    with closing(holder), closing(new_selector(choice)) as reader:
        data, into = registered(holder, noise(64)), registered(reader, np.zeros(64, np.uint8))
        endpoint = holder.endpoint()
        endpoint.rdma = True
        link = reader.link(endpoint, choice)
        assert start_copy(link, data.ctypes.data, into).wait(WAIT)
        assert np.array_equal(into, data) and link.name == taken


def test_a_read_is_spread_over_all_of_a_nodes_devices(monkeypatch):
    bindings, settings = library._bindings(), []

    class Noting(bindings.nixlAgent):
        def createBackend(self, name, options):
            settings.extend(options["engine_config"].split(","))
            return super().createBackend(name, options)

    monkeypatch.setattr(bindings, "nixlAgent", Noting)
    monkeypatch.setattr(rdma, "probe", lambda: rdma.Verdict(tuple("abcd")))
    new_selector("nixl").close()
    assert "MAX_RMA_RAILS=4" in settings


def test_a_failed_registration_names_the_remedy_where_nixl_was_chosen_by_name(monkeypatch):
    pretend_gpus(monkeypatch)
    with closing(new_selector("nixl")) as selector:
        data = noise(64)
        with pytest.raises(TransferFailed, match=r"register 64 bytes.*GPUDirect.*sendrecv"):
            selector.register(Region(data.ctypes.data, 64, "cuda:0"))
        assert selector.endpoint().nixl.metadata


def test_nixl_touches_a_gpus_memory_only_while_its_thread_visits_that_gpu(monkeypatch):
    visit, segment, visited = pretend_gpus(monkeypatch), NixlAgent._segment, []
    monkeypatch.setattr(NixlAgent, "_segment", lambda agent, _: segment(agent, HOST))

    def note(name):
        method = getattr(NixlAgent, name)

        def noting(*arguments):
            visited.append((name, getattr(visit, "devices", None)))
            return method(*arguments)

        monkeypatch.setattr(NixlAgent, name, noting)

    with holder_process("nixl", 64) as holder, closing(new_selector("nixl")) as reader:
        note("_registration")
        note("_ended")
        into = np.zeros(64, np.uint8)
        reader.register(Region(into.ctypes.data, 64, "cuda:3"))
        assert start_copy(reader.link(holder.endpoint, "nixl"), holder.address, into).wait(WAIT)
    assert dict(visited).keys() == {"_registration", "_ended"}
    assert all(devices == ["cuda:3"] for _, devices in visited)


@pytest.mark.parametrize(
    ("transports", "theirs", "ours", "largest"),
    [
        ("tcp,cuda_ipc", "cuda:1", "cuda:0", 4 * MIB),
        ("tcp,cuda_ipc", "cpu", "cpu", TCP_WINDOW),
        ("tcp,cma,cuda_copy", "cuda:1", "cuda:0", TCP_WINDOW),
        ("all", "cuda:1", "cpu", TCP_WINDOW),
        ("all", "cpu", "cuda:0", TCP_WINDOW),
    ],
)
def test_within_a_host_the_window_holds_just_the_reads_that_go_by_tcp(
    monkeypatch, posted, transports, theirs, ours, largest
):
    pretend_gpus(monkeypatch)
    segment = NixlAgent._segment
    monkeypatch.setattr(NixlAgent, "_segment", lambda agent, _: segment(agent, HOST))
    monkeypatch.setenv("UCX_TLS", transports)
    data, into = noise(4 * MIB), np.zeros(4 * MIB, np.uint8)
    with closing(new_selector("nixl")) as holder, closing(new_selector()) as reader:
        holder.register(Region(data.ctypes.data, data.nbytes, theirs))
        reader.register(Region(into.ctypes.data, into.nbytes, ours))
        link = reader.link(holder.endpoint(), "nixl")
        assert start_copy(link, data.ctypes.data, into).wait(WAIT)
    assert np.array_equal(into, data) and max(posted) == largest
