"""A trainer in a process of its own, a CUDA graph, and the benchmark."""

import ctypes
import itertools
import multiprocessing
from contextlib import closing

import numpy as np
import pytest
import torch

from kuberefit import Publisher
from kuberefit.cli.bench import suite
from kuberefit.cli.bench.rounds import local_ranks
from kuberefit.cli.bench.workload import Workload
from kuberefit.net.transports.nixl.agent import NixlAgent
from kuberefit.net.transports.selector import TransportSelector
from kuberefit.tiles.accelerators import gpu_at
from kuberefit.tiles.arena import Region
from kuberefit.tiles.device import DeviceArena, region_of
from kuberefit.tiles.host import HostArena
from kuberefit.v1.transport_pb2 import Endpoint
from tests.device.choice import SIMULATED, chosen_device
from tests.device.rig import AUTO, MODES, PLAIN, SNAPSHOTS, Trainer, engine, install, warm
from tests.device.simulated import machine
from tests.refit import hooks
from tests.refit.rig import WAIT, eventually

# A new process imports torch and interprets its kernels, with what CPU other tests leave it.
STEP_SECONDS = 4 * WAIT


class OwnProcess:
    """What a Trainer needs of a job."""

    def __init__(self, address):
        self.address = address

    def publisher(self, weights, **options):
        return Publisher(weights, rendezvous=self.address, **options)


def moved(name):
    """Take one of the simulated driver's counts of bytes, and begin it anew."""
    if not SIMULATED:
        return 0
    counter = machine.counter(name)
    count, counter.value = counter.value, 0
    return count


def train(address, snapshot, pipe):
    trainer = Trainer(OwnProcess(address), chosen_device(), snapshot=snapshot, **AUTO)
    while share := pipe.recv():
        version = trainer.step(share)
        pipe.send((version, {name: full.float().numpy() for name, full in trainer.full.items()}))
        trainer.wait()
        pipe.send(moved("emulated_bytes"))
    trainer.close()


def started(job, target, *arguments):
    """Return the way to hear from a new process, after telling it something."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(*arguments, theirs))
    process.start()
    job.callback(process.kill)

    def hear(*told):
        for each in told:
            ours.send(each)
        assert ours.poll(STEP_SECONDS)
        return ours.recv()

    return hear


def refit_from(trainer, model, receiver, share):
    version, full = trainer(share)
    report = install(receiver, version)
    assert model.holds({name: torch.tensor(array).bfloat16() for name, array in full.items()})
    assert trainer() == moved("emulated_bytes") == 0
    return report


@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_no_read_from_another_process_is_emulated_or_stays_mapped(job, device, snapshot, caplog):
    trainer = started(job, train, job.address, snapshot)
    for mode in MODES:
        model, receiver = engine(job, device, mode=mode, **AUTO)
        for share in (1, 0.01, 1):
            moved("emulated_bytes"), moved("ipc_bytes")
            report = refit_from(trainer, model, receiver, share)
        if mode != "staged" and snapshot is not True:
            assert report.transport == "nixl" and (moved("ipc_bytes") >= 5120 or not SIMULATED)
        # One byte is that on which UCX has tried IPC out.
        assert not SIMULATED or machine.counter("opened_bytes").value <= 1
        receiver.close()
    assert "Cannot read" not in caplog.text and "take sendrecv" not in caplog.text


def hold(regions, pipe):
    """Lend the same memory as new regions each time, as a trainer with no snapshot does."""
    gpu = gpu_at(chosen_device())
    lent = [region_of(gpu.allocate(64).untyped_storage()) for _ in range(regions)]
    on_host = np.ones(64, np.uint8)
    selector = TransportSelector("holder")
    selector.serve("auto")
    selector.expect_reader(selector.domains)
    selector.register(Region(on_host.ctypes.data, 64))
    while pipe.recv():
        for change, region in itertools.product((selector.deregister, selector.register), lent):
            change(region)
        pipe.send((selector.endpoint().SerializeToString(), lent[-1].address, on_host.ctypes.data))


class Reader:
    def __init__(self, job, device, regions):
        self.holder = started(job, hold, regions)
        self.selector = job.enter_context(closing(TransportSelector("reader")))
        self.on_gpu, self.on_host = DeviceArena(64, device), HostArena(64)
        for arena in (self.on_gpu, self.on_host):
            self.selector.register(*arena.regions)

    def read(self, into):
        """Return the transport that has brought a new version of the holder's like memory."""
        endpoint, on_gpu, on_host = self.holder(True)
        link = self.selector.link(Endpoint.FromString(endpoint), "auto")
        remote = on_gpu if into is self.on_gpu else on_host
        assert link.read(*np.array([[remote], [into.address], [64]])).wait(WAIT)
        return link.name


def test_a_reader_does_not_grow_with_the_regions_that_its_holder_once_had(job, device):
    def heap():
        return libc.mallinfo2().used

    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = HeapInfo
    reader, sizes = Reader(job, device, 100), []
    for _ in range(200):
        assert reader.read(reader.on_gpu) == "nixl"
        sizes.append(heap())
    assert max(sizes[100:]) - max(sizes[:100]) < 1 << 20


class HeapInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in [*"abcdefg", "used", *"hi"])


@pytest.mark.simulated
def test_gpu_reads_that_ucx_would_emulate_fall_back_alone(job, device, caplog):
    reader = Reader(job, device, 1)
    assert reader.read(reader.on_host) == reader.read(reader.on_gpu) == "nixl"
    reader.selector.forget("holder")
    machine.settings.refuses_handles = True
    moved("emulated_bytes")
    for _ in range(2):
        assert (reader.read(reader.on_host), reader.read(reader.on_gpu)) == ("nixl", "sendrecv")
    assert moved("emulated_bytes") == 0 and caplog.text.count("only for this GPU memory") == 1


@pytest.mark.simulated
def test_starting_and_closing_nixl_leaves_the_recording_of_a_graph_alone(device):
    gpu_at(device).allocate(1)
    machine.settings.recording_graph = True
    NixlAgent("beside a graph", "", tcp=False).close()
    assert machine.counter("disturbed_recordings").value == 0


def test_a_device_snapshot_is_not_served_to_readers_on_the_host(job, device):
    trainer, _ = warm(job, device, snapshot="device", mode="staged")
    regions = hooks.own_mover(trainer.ranks[0])._selector._registry.table()
    assert not regions.has_devices


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_graph_that_is_recorded_meanwhile_replays_with_each_version(job, device, mode):
    trainer = Trainer(job, "cpu", shapes=PLAIN, **AUTO)
    model, receiver = engine(job, device, shapes=PLAIN, mode=mode, **AUTO)
    graph, doubled = torch.cuda.CUDAGraph(), model.rows * 2
    with torch.cuda.graph(graph):
        torch.mul(model.rows, 2, out=doubled)
        trainer.step()
        # The receiver's thread pins, allocates and compiles during the recording.
        eventually(lambda: hooks.agreement(receiver).ready)
    for share in (0.01, 0.01, 1):
        install(receiver, trainer.step(share))
        graph.replay()
        assert torch.equal(doubled.cpu(), trainer.full["rows"] * 2)


@pytest.mark.simulated
def test_the_benchmark_checks_and_times_every_method(device, monkeypatch):
    monkeypatch.setattr(suite.Refit, "warm_ups", lambda *_: 1)
    workload = Workload(layers=1, hidden=32, vocabulary=8, changed_percent=1, device=str(device))
    with local_ranks(workload, chosen_device) as ranks:
        results = suite.measure_on_gpu("auto", ranks, 1, lambda _: None)
    _, *rows = suite.ratios(results)
    assert len(rows) == 4 and all(float(cell) > 0 for row in rows for cell in row[1:])
    assert results["device snapshot, device"].transport == "nixl"
