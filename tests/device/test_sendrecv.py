"""sendrecv with device memory at one end or at both."""

import socket
import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kuberefit.errors import TransferFailed
from kuberefit.net.connection import Connection
from kuberefit.net.protocol import copy
from kuberefit.net.transports.nixl import rdma
from kuberefit.net.transports.sendrecv import gpu, nccl
from kuberefit.tiles.accelerators import gpu_at
from kuberefit.tiles.arena import Region
from kuberefit.v1.transport_pb2 import Frame
from tests.device.simulated import machine, network
from tests.transport.peers import MIB, WAIT, eventually, ints, new_selector, noise
from tests.transport.tap import Tap

SIZE = 10 * MIB
WAYS = ["device to host", "host to device", "within one GPU"]
BETWEEN_GPUS = pytest.param("between GPUs", marks=pytest.mark.simulated)


def registered(selector, data, device):
    tensor = torch.tensor(data)
    if device != "cpu":
        tensor = gpu_at(device).allocate(len(data)).copy_(tensor)
    selector.register(Region(tensor.data_ptr(), tensor.nbytes, str(device), tensor))
    return tensor


def read(link, source, target):
    return link.read(ints(source.data_ptr()), ints(target.data_ptr()), ints(target.nbytes))


@pytest.fixture
def pair(way, device):
    machine.settings.shared_gpu = way != "between GPUs"
    with closing(new_selector("sendrecv")) as holder, closing(new_selector()) as reader:
        source = registered(holder, noise(SIZE), "cpu" if way == "host to device" else device)
        empty = np.zeros(SIZE, np.uint8)
        target = registered(reader, empty, "cpu" if way == "device to host" else device)
        link = reader.link(holder.endpoint(), "sendrecv")
        yield SimpleNamespace(holder=holder, reader=reader, source=source, target=target, link=link)


@pytest.mark.parametrize("way", [*WAYS, BETWEEN_GPUS])
def test_whole_regions_and_the_rows_of_a_column_slice_arrive(pair, way):
    transfer = read(pair.link, pair.source, pair.target)
    assert transfer.wait(WAIT) and transfer.landed_bytes == SIZE
    assert torch.equal(pair.target.cpu(), pair.source.cpu())
    assert (machine.counts["device to device"] > SIZE) == (way == "between GPUs")

    rows, sizes = np.arange(500), np.append(np.full(499, 100), 7)
    spans = pair.source.data_ptr() + 9 + rows * 4096, pair.target.data_ptr() + rows * 100, sizes
    assert pair.link.read(*spans).wait(WAIT)
    expected = pair.source.cpu().view(-1, 4096)[:500, 9:109].flatten()[: sizes.sum()]
    assert torch.equal(pair.target.cpu()[: sizes.sum()], expected)


@pytest.mark.parametrize("way", [*WAYS, BETWEEN_GPUS])
def test_one_read_can_mix_host_and_device_memory(pair):
    source = registered(pair.holder, noise(64, seed=1), "cpu")
    target = registered(pair.reader, np.zeros(64, np.uint8), "cpu")
    remote = ints(source.data_ptr(), pair.source.data_ptr())
    local = ints(target.data_ptr(), pair.target.data_ptr())
    link = pair.reader.link(pair.holder.endpoint(), "sendrecv")
    assert link.read(remote, local, ints(64, 64)).wait(WAIT)
    assert torch.equal(target, source)
    assert torch.equal(pair.target.cpu()[:64], pair.source.cpu()[:64])


@pytest.mark.parametrize("way", [*WAYS, BETWEEN_GPUS])
def test_a_refusal_gives_its_cause_and_the_next_read_connects_again(pair, device):
    gone = registered(pair.holder, noise(64), device)
    link = pair.reader.link(pair.holder.endpoint(), "sendrecv")
    pair.holder.deregister(Region(gone.data_ptr(), 64, str(device)))
    with pytest.raises(TransferFailed, match=r"outside the memory|no memory is registered"):
        read(link, gone, pair.target[:64]).wait(WAIT)
    assert read(link, pair.source, pair.target).wait(WAIT)


@pytest.mark.parametrize("way", [BETWEEN_GPUS])
def test_a_read_that_is_given_up_ends_the_kernels_at_both_ends_and_nothing_lands(pair, monkeypatch):
    assert read(pair.link, pair.source, pair.target[:8]).wait(WAIT)
    groups, stalled = nccl._library().groups, threading.Event()

    def stall(library, *arguments):
        stalled.set()
        machine.streams[arguments[-1].value].query = lambda: arguments[-2].value not in groups
        return 0

    monkeypatch.setattr(network.Nccl, "ncclSend", stall)
    ours = list(groups)[-2:]
    transfer = read(pair.link, pair.source, pair.target)
    assert stalled.wait(WAIT) and not transfer.wait(0.05)
    pair.reader.forget(pair.holder.endpoint().agent)
    with pytest.raises(TransferFailed, match="closed"):
        transfer.wait(WAIT)
    assert transfer.settled
    eventually(lambda: not groups.keys() & ours)
    assert not pair.target.cpu()[8:].any()


@pytest.mark.parametrize("way", [BETWEEN_GPUS])
def test_a_member_of_the_group_that_lacks_the_proof_is_refused(pair):
    with closing(Connection(socket.socket(), WAIT)) as connection:
        hello = Frame.Hello(stream={"device": 0, "gpu": "another"})
        connection.dial(pair.holder.listener.contact, hello)
        assert connection.receive_frame("paired").paired
        group = connection.receive_frame("group")
        group.group.proof = bytes(32)
        forged = SimpleNamespace(receive_frame=lambda _: group, hung_up=False)
        gpu.NcclPath(forged, gpu.READER, 0, gpu.GroupPermit())
        with pytest.raises(TransferFailed, match="another process"):
            connection.receive_frame(None)


@pytest.mark.parametrize("way", WAYS)
def test_a_gpus_bytes_are_sealed_on_their_way_through_a_pinned_buffer(pair):
    endpoint = copy(pair.holder.endpoint())
    with closing(Tap(endpoint.sendrecv)) as tap:
        endpoint.sendrecv.CopyFrom(tap.contact)
        pair.reader.forget(endpoint.agent)
        for encrypt in (True, False):
            pair.reader.encrypt = encrypt
            link = pair.reader.link(endpoint, "sendrecv")
            assert read(link, pair.source, pair.target).wait(WAIT)
            assert (noise(SIZE)[:32].tobytes() in tap.down) != encrypt


@pytest.mark.parametrize("way", [BETWEEN_GPUS])
@pytest.mark.parametrize(
    ("encrypt", "devices", "paired"),
    [(True, (), False), (True, ("mlx5_0",), True), (False, (), True)],
)
def test_between_hosts_nccl_needs_rdma_or_a_trusted_network(
    pair, monkeypatch, encrypt, devices, paired
):
    monkeypatch.setattr(Connection, "within_host", False)
    monkeypatch.setattr(rdma, "survey", lambda: rdma.Verdict(devices))
    pair.reader.encrypt = encrypt
    assert read(pair.link, pair.source, pair.target).wait(WAIT)
    assert torch.equal(pair.target.cpu(), pair.source.cpu())
    assert (machine.counts["device to device"] > SIZE) == paired


@pytest.mark.simulated
@pytest.mark.parametrize("way", ["between GPUs"])
def test_past_the_limit_on_groups_reads_take_the_pinned_buffers(pair, monkeypatch):
    def through_nccl(reader):
        target = registered(reader, np.zeros(64, np.uint8), pair.target.device)
        before, link = machine.counts["device to device"], reader.link(endpoint, "sendrecv")
        assert read(link, pair.source, target).wait(WAIT)
        assert torch.equal(target.cpu(), pair.source.cpu()[:64])
        return machine.counts["device to device"] > before

    # Both ends of a group are in this process.
    monkeypatch.setattr(gpu, "MAX_GROUPS", 2)
    eventually(lambda: not gpu._permits)
    endpoint = pair.holder.endpoint()
    with closing(new_selector()) as second, closing(new_selector()) as third:
        assert through_nccl(pair.reader) and not through_nccl(second)
        pair.reader.close()
        eventually(lambda: not gpu._permits)
        assert through_nccl(third)
