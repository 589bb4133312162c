"""Copies, buffers and pinning, below any refit."""

import logging
import mmap
import subprocess
import sys

import numpy as np
import pytest
import torch

from kuberefit import RefitError
from kuberefit.tiles import pinning
from kuberefit.tiles.accelerators import copy_all, gpu_at, synchronize
from kuberefit.tiles.device import DeviceArena
from kuberefit.tiles.host import HostArena
from tests.device.simulated import driver, machine
from tests.kernels.cases import ints
from tests.support.programs import ROOT


def test_copies_go_both_ways_through_pinned_shared_memory(device):
    shared = torch.frombuffer(mmap.mmap(-1, 1 << 16), dtype=torch.bfloat16).view(128, 256)
    unpin = gpu_at(device).pin(shared.data_ptr(), shared.nbytes)
    master = torch.randn(256, 128).to(device)
    weight = torch.nn.Parameter(torch.zeros(128, 512, dtype=torch.bfloat16).to(device))
    copy_all([(shared[:, :100], master.T[:, :100]), (shared[:, 100:], master.T[:, 100:])])
    copy_all([(weight[:, ::2], shared)])
    unpin()
    assert torch.equal(weight.cpu()[:, ::2], master.cpu().T.bfloat16())
    assert not weight.cpu()[:, 1::2].any()
    assert weight.grad_fn is None


def test_a_parameter_made_in_inference_mode_takes_a_copy(device):
    with torch.inference_mode():
        weights = [torch.zeros(4).to(device), torch.zeros(4)]
    copy_all([(weight, torch.arange(4.0)) for weight in weights])
    assert [weight.cpu().tolist() for weight in weights] == [[0, 1, 2, 3]] * 2


def test_a_copy_comes_after_the_work_that_was_queued(device):
    source, snapshot = torch.zeros(1 << 18).to(device), torch.empty(1 << 18)
    for number in range(200):
        source.fill_(number)
    copy_all([(snapshot, source)])
    source.zero_()
    synchronize([device])
    assert snapshot.eq(199).all()


@pytest.mark.parametrize("nbytes", [0, 4096])
def test_a_buffer_is_bytes_on_the_device(device, nbytes):
    buffer = gpu_at(device).allocate(nbytes)
    assert (buffer.device, buffer.dtype, buffer.shape) == (device, torch.uint8, (nbytes,))
    assert buffer.fill_(3).cpu().sum() == 3 * nbytes


def test_a_buffer_that_does_not_fit_is_refused_with_its_size(device):
    with pytest.raises(RefitError, match=f"{device} cannot spare 1,099,511,627,776 bytes"):
        gpu_at(device).allocate(1 << 40)


@pytest.mark.parametrize("name", ["cuda:99", "xpu:99", "meta"])
def test_a_missing_or_unknown_device_is_refused_with_those_there_are(name):
    with pytest.raises(RefitError, match=f"device {name}. .* cuda and xpu.* has: cpu"):
        gpu_at(torch.device(name))


def test_nothing_is_copied_if_one_device_is_unknown():
    weight = torch.zeros(1)
    with pytest.raises(RefitError, match="meta"):
        copy_all([(weight, torch.ones(1)), (torch.empty(1, device="meta"), torch.ones(1))])
    assert weight.item() == 0


def test_spans_cross_whole_wherever_the_pinned_pieces_end(device):
    size, grain = 20 << 20, pinning.GRAIN
    source, target, there = HostArena(size), HostArena(size), DeviceArena(size, device)
    source.array()[:] = np.random.default_rng(0).integers(1, 256, size, np.uint8)
    offsets, sizes = ints(5, 9, 3 * grain - 1, 15 << 20), ints(4, grain, 10 << 20, 5 << 20)
    for arena in (source, target):
        pinning.pin(arena, offsets[:3], sizes[:3] - 2, there.gpu, paced=False)

    pinning.upload(source, offsets, sizes, there, np.cumsum(sizes) - sizes)
    pinning.download(target, offsets, sizes, there, np.cumsum(sizes) - sizes)

    expected = np.zeros(size, np.uint8)
    for span in map(slice, offsets, offsets + sizes):
        expected[span] = source.array()[span]
    assert np.array_equal(target.array(), expected)


@pytest.mark.gpu
def test_a_buffer_bypasses_expandable_segments_which_no_transport_gets():
    check = """
import torch
from kuberefit.tiles.accelerators import gpu_at
gpu = gpu_at(torch.device("cuda"))
buffer = gpu.allocate(1 << 30)
assert torch.cuda.memory_reserved() == 0 and gpu.can_register(buffer.data_ptr())
tensor = torch.zeros(1 << 20, device="cuda")
assert not gpu.can_register(tensor.data_ptr())
"""
    command = ["env", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", sys.executable]
    subprocess.run([*command, "-c", check], check=True)


@pytest.mark.simulated
class TestOnTheSimulatedGpu:
    def test_a_buffer_is_freed_with_its_last_view(self, device):
        before, view = driver.taken(), gpu_at(device).allocate(1000)[10:]
        assert driver.taken() == before + 1000
        del view
        assert driver.taken() == before

    def test_an_arena_is_unpinned_before_it_is_unmapped(self, device):
        before, arena = dict(machine.pinned), HostArena(1 << 20)
        pinning.pin(arena, ints(0), ints(1 << 20), gpu_at(device), paced=False)
        assert machine.pinned[arena.address] == 1 << 20
        del arena
        assert machine.pinned == before

    def test_memory_that_cannot_be_pinned_is_warned_of_once(self, device, monkeypatch, caplog):
        monkeypatch.setattr(driver.Driver, "cuMemHostRegister_v2", lambda *_: 2)
        monkeypatch.setattr(gpu_at(device), "_warned_of_pinning", False)
        with caplog.at_level(logging.WARNING):
            assert [gpu_at(device).pin(4096 * n, 4096) for n in (1, 2)] == [None, None]
        assert len(caplog.records) == 1

    def test_work_is_not_done_until_it_is_waited_for(self, device):
        tensor, gpu = torch.zeros(4).to(device), gpu_at(device)
        tensor.fill_(1)
        with gpu.working():
            assert not tensor.cpu().any()
        gpu.catch_up()
        with gpu.working():
            assert tensor.cpu().all()

    def test_a_host_read_of_a_device_address_ends_the_process(self):
        read = """
import ctypes, torch
from tests.device import simulated
tensor = torch.zeros(4).to(simulated.install())
print("made", flush=True)
ctypes.string_at(tensor.data_ptr(), 1)
"""
        done = subprocess.run([sys.executable, "-c", read], cwd=ROOT, capture_output=True)
        assert (done.stdout, done.returncode) == (b"made\n", -11)
