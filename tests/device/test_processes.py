"""A trainer in a process of its own, a CUDA graph, and the benchmark."""

import multiprocessing

import pytest
import torch

from kuberefit import Publisher
from kuberefit.cli.bench import suite
from kuberefit.cli.bench.rounds import local_ranks
from kuberefit.cli.bench.workload import Workload
from tests.device.choice import chosen_device
from tests.device.rig import MODES, NIXL, PLAIN, Trainer, engine, install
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


def train(address, snapshot, pipe):
    trainer = Trainer(OwnProcess(address), chosen_device(), snapshot=snapshot, **NIXL)
    while share := pipe.recv():
        version = trainer.step(share)
        pipe.send((version, {name: full.float().numpy() for name, full in trainer.full.items()}))
        trainer.wait()
    trainer.close()


@pytest.mark.parametrize(("snapshot", "mode"), [("device", "device"), (False, "direct")])
def test_nixl_reads_from_another_processs_device_memory(job, device, snapshot, mode, caplog):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=train, args=(job.address, snapshot, theirs))
    process.start()
    job.callback(process.kill)
    model, receiver = engine(job, device, mode=mode, **NIXL)
    for share in (1, 0.01, 1):
        ours.send(share)
        assert ours.poll(STEP_SECONDS)
        version, full = ours.recv()
        assert install(receiver, version).transport == "nixl"
        assert model.holds({name: torch.tensor(array).bfloat16() for name, array in full.items()})
    # A read that failed would have gone on from the trainer's host snapshot.
    assert "Cannot read" not in caplog.text
    ours.send(0)
    process.join(WAIT)
    assert process.exitcode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_graph_that_is_recorded_meanwhile_replays_with_each_version(job, device, mode):
    trainer = Trainer(job, "cpu", shapes=PLAIN, **NIXL)
    model, receiver = engine(job, device, shapes=PLAIN, mode=mode, **NIXL)
    graph, doubled = torch.cuda.CUDAGraph(), model.rows * 2
    # NIXL has a thread of its own, which kuberefit cannot put in the relaxed mode.
    errors = "thread_local" if mode == "device" else "global"
    with torch.cuda.graph(graph, capture_error_mode=errors):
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
