"""sendrecv's paired send and receive, on gloo, with host memory that is labelled as a GPU's."""

import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kuberefit.errors import TransferFailed
from kuberefit.transport.base import Region
from kuberefit.transport.regions import HOST
from kuberefit.transport.sendrecv import device, views
from tests.transport.peers import MIB, PATIENCE, eventually, ints, new_switch, noise, start_copy

SIZE = 10 * MIB


def labelled(switch, array, label):
    switch.register(Region(array.ctypes.data, array.nbytes, label, array))
    return array


@pytest.fixture(params=[("cuda:0", "cpu"), ("cpu", "cuda:1")], ids="-to-".join)
def pair(request, monkeypatch):
    view = views.view
    monkeypatch.setattr(views, "view", lambda address, nbytes, _: view(address, nbytes, HOST))
    with closing(new_switch("sendrecv")) as holder, closing(new_switch()) as reader:
        source = labelled(holder, noise(SIZE), request.param[0])
        target = labelled(reader, np.zeros(SIZE, np.uint8), request.param[1])
        link = reader.link(holder.endpoint(), "sendrecv")
        yield SimpleNamespace(holder=holder, reader=reader, source=source, target=target, link=link)


def test_whole_regions_and_the_rows_of_a_column_slice_arrive(pair):
    transfer = start_copy(pair.link, pair.source.ctypes.data, pair.target)
    assert transfer.wait(PATIENCE) and transfer.landed_bytes == SIZE
    assert np.array_equal(pair.target, pair.source)

    rows, sizes = np.arange(500), np.append(np.full(499, 100), 7)
    spans = pair.source.ctypes.data + 9 + rows * 4096, pair.target.ctypes.data + rows * 100, sizes
    assert pair.link.read(*spans).wait(PATIENCE)
    expected = pair.source.reshape(-1, 4096)[:500, 9:109].ravel()[: sizes.sum()]
    assert np.array_equal(pair.target[: sizes.sum()], expected)


def test_one_read_can_mix_host_and_device_memory(pair):
    source = labelled(pair.holder, noise(64, seed=1), "cpu")
    target = labelled(pair.reader, np.zeros(64, np.uint8), "cpu")
    remote = ints(source.ctypes.data, pair.source.ctypes.data)
    local = ints(target.ctypes.data, pair.target.ctypes.data)
    link = pair.reader.link(pair.holder.endpoint(), "sendrecv")
    assert link.read(remote, local, ints(64, 64)).wait(PATIENCE)
    assert np.array_equal(target, source) and np.array_equal(pair.target[:64], pair.source[:64])


def test_a_refusal_gives_its_cause_and_the_next_read_connects_again(pair):
    gone = labelled(pair.holder, noise(64), "cuda:0")
    link = pair.reader.link(pair.holder.endpoint(), "sendrecv")
    pair.holder.deregister(Region(gone.ctypes.data, 64, "cuda:0"))
    into = labelled(pair.reader, np.zeros(64, np.uint8), "cpu")
    with pytest.raises(TransferFailed, match="outside the memory"):
        start_copy(link, gone.ctypes.data, into).wait(PATIENCE)
    assert start_copy(link, pair.source.ctypes.data, pair.target).wait(PATIENCE)


def test_a_read_that_waits_in_the_group_is_given_up_and_nothing_lands(pair, monkeypatch):
    packing, released = threading.Event(), threading.Event()

    def stall(spans, sizes, packed):
        packing.set()
        released.wait(PATIENCE)
        packed.copy_(torch.ones(1))

    monkeypatch.setattr(device, "pack", stall)
    threads = set(threading.enumerate())
    transfer = start_copy(pair.link, pair.source.ctypes.data, pair.target)
    assert packing.wait(PATIENCE) and not transfer.wait(0.05)
    pair.reader.forget(pair.holder.endpoint().agent)
    with pytest.raises(TransferFailed, match="closed"):
        transfer.wait(PATIENCE)
    assert transfer.settled
    released.set()
    eventually(lambda: set(threading.enumerate()) <= threads)
    assert not pair.target.any()
