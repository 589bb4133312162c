import ctypes
import gc
import logging
import mmap
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from kuberefit import RefitError
from kuberefit.accelerators import allocate, copy_all, cuda, pin, synchronize


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return (
        torch.device("cpu") if request.param == "cpu" else torch.accelerator.current_accelerator()
    )


def test_copies_go_both_ways_through_pinned_shared_memory(device):
    shared = torch.frombuffer(mmap.mmap(-1, 1 << 16), dtype=torch.bfloat16).view(128, 256)
    unpin = pin(shared.data_ptr(), shared.nbytes, [device, device])
    master = torch.randn(256, 128, device=device)
    weight = torch.nn.Parameter(torch.zeros(128, 512, dtype=torch.bfloat16, device=device))
    copy_all([(shared[:, :100], master.T[:, :100]), (shared[:, 100:], master.T[:, 100:])])
    copy_all([(weight[:, ::2], shared)])
    unpin()
    assert torch.equal(weight[:, ::2], master.T.bfloat16())
    assert not weight[:, 1::2].any()
    assert weight.grad_fn is None


def test_a_parameter_made_in_inference_mode_takes_a_copy(device):
    with torch.inference_mode():
        weight = torch.zeros(4, device=device)
    copy_all([(weight, torch.arange(4.0))])
    assert weight.tolist() == [0, 1, 2, 3]


def test_a_copy_comes_after_the_work_that_was_queued(device):
    source, snapshot = torch.zeros(1 << 18, device=device), torch.empty(1 << 18)
    for _ in range(200):
        source += 1
    copy_all([(snapshot, source)])
    source.zero_()
    synchronize([device])
    assert snapshot.eq(200).all()


@pytest.mark.parametrize("nbytes", [0, 4096])
def test_a_buffer_is_bytes_on_the_device(device, nbytes):
    buffer = allocate(nbytes, device)
    assert (buffer.device.type, buffer.dtype, buffer.shape) == (device.type, torch.uint8, (nbytes,))
    assert buffer.fill_(3).sum() == 3 * nbytes


@pytest.mark.parametrize("name", ["cuda:99", "xpu:99", "meta"])
def test_a_missing_or_unknown_device_is_refused_with_those_there_are(name):
    with pytest.raises(RefitError, match=f"device {name}. .* cuda and xpu, .* has: cpu"):
        allocate(1, torch.device(name))


def test_nothing_is_copied_if_one_device_is_unknown():
    weight = torch.zeros(1)
    with pytest.raises(RefitError, match="meta"):
        copy_all([(weight, torch.ones(1)), (torch.empty(1, device="meta"), torch.ones(1))])
    assert weight.item() == 0


@pytest.mark.gpu
def test_a_buffer_bypasses_expandable_segments():
    check = """
import torch
from kuberefit.accelerators import allocate
if torch.cuda.is_available():
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    free = torch.cuda.mem_get_info()[0]
    buffer = allocate(1 << 30, torch.device("cuda"))
    assert torch.cuda.memory_reserved() == 0
    assert torch.cuda.mem_get_info()[0] <= free - (1 << 30)
    del buffer
    assert torch.cuda.mem_get_info()[0] > free - (1 << 29)
"""
    subprocess.run([sys.executable, "-c", check], check=True)


class Driver:
    """Records calls in place of libcuda."""

    def __init__(self):
        self.calls = []
        self.code = 0

    def __getattr__(self, function):
        def call(*arguments):
            if function == "cuMemAlloc_v2":
                ctypes.cast(arguments[0], ctypes.POINTER(ctypes.c_uint64))[0] = 1 << 40
                arguments = arguments[1:]
            self.calls.append((function, *(getattr(a, "value", a) for a in arguments)))
            return self.code

        return call


@pytest.fixture
def faked(monkeypatch):
    driver, gpu = Driver(), cuda.Cuda(torch.device("cuda", 0))
    gpu._stream = SimpleNamespace(synchronize=lambda: None)
    monkeypatch.setattr(cuda, "_library", lambda: driver)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch, "as_tensor", lambda block, device: block)
    return driver, gpu


def test_cuda_frees_a_block_with_its_last_reference(faked):
    driver, gpu = faked
    block = gpu.allocate(5 << 30)
    assert block.__cuda_array_interface__["data"] == (1 << 40, False)
    assert driver.calls == [("cuMemAlloc_v2", 5 << 30)]
    del block
    gc.collect()
    assert driver.calls[1:] == [("cuMemFree_v2", 1 << 40)]


def test_cuda_out_of_memory_names_the_size(faked):
    driver, gpu = faked
    driver.code = 2
    with pytest.raises(RefitError, match="cuda:0 cannot spare 1,024 bytes"):
        gpu.allocate(1024)


@pytest.mark.parametrize(("code", "unpinned", "warned"), [(0, 1, 0), (712, 0, 0), (2, 0, 1)])
def test_cuda_unpins_only_what_it_pinned(faked, caplog, code, unpinned, warned):
    driver, gpu = faked
    driver.code = code
    with caplog.at_level(logging.WARNING):
        gpu.pin(1 << 44, 6 << 30)()
    assert driver.calls[0] == ("cuMemHostRegister_v2", 1 << 44, 6 << 30, 1)
    assert driver.calls[1:] == [("cuMemHostUnregister", 1 << 44)] * unpinned
    assert len(caplog.records) == warned
