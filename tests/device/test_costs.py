"""What crosses PCIe and when, and what is pinned and allocated, as the simulated GPU counts it."""

import gc
import logging
import os
from collections import Counter
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch

from kuberefit import RefitError
from kuberefit.inference import live
from kuberefit.inference.in_place import WhyWhole
from kuberefit.kernels import device as device_kernels
from kuberefit.kernels.device.mapped import mapped_passes_on
from kuberefit.net.transports.nixl import agent as nixl_agent
from kuberefit.tiles import accelerators, pinning
from kuberefit.tiles.uploader import SCRATCH_BYTES
from kuberefit.trainer import download
from tests.device.rig import AUTO, MODES, NIXL, PLAIN, Trainer, engine, install, refit, warm
from tests.device.simulated import driver, machine, network
from tests.refit import hooks
from tests.refit.rig import WAIT, Gate, eventually, flip

pytestmark = pytest.mark.simulated

# Beside these tiles, the kernels' tables are small.
LARGER = {"rows": (32, 1024), "columns": (16, 1024)}
NBYTES = 2 * 48 * 1024


@contextmanager
def counting():
    before, during = machine.counts.copy(), Counter()
    yield during
    during.update(machine.counts - before)


def staged_next(job, trainer, rank, share):
    version = trainer.step(share)
    eventually(lambda: hooks.agreement(rank[1]).handed.version == version)
    return version


@pytest.mark.parametrize("mode", MODES)
def test_only_patches_cross_pcie_and_none_of_them_in_the_pause(job, device, mode):
    trainer, rank = warm(job, device, mode=mode, shapes=LARGER, retain=1)
    with counting() as before:
        version = staged_next(job, trainer, rank, 0.01)
    with counting() as pause:
        report = install(rank[1], version)

    assert rank[0].holds(trainer.full) and report.patched_bytes == NBYTES
    assert report.wire_bytes < before["to host"] < NBYTES / 20
    assert pause["to device"] == 0


@pytest.mark.parametrize("retain", [1, 2])
def test_a_host_snapshot_crosses_once_and_as_it_is_sent(job, device, retain):
    trainer, rank = warm(job, device, snapshot=True, shapes=LARGER, retain=retain)
    with counting() as counts:
        version = staged_next(job, trainer, rank, 0.01)
    assert NBYTES <= counts["to host"] < 1.01 * NBYTES
    assert install(rank[1], version).patched_bytes == NBYTES and rank[0].holds(trainer.full)


def test_the_trainer_does_not_wait_for_the_hosts_comparison(job, device, monkeypatch):
    trainer, rank = warm(job, device, snapshot=True)
    gate, compare = Gate(job), download.Comparison._compare
    monkeypatch.setattr(download.Comparison, "_compare", lambda *each: gate() or compare(*each))
    version = trainer.step()
    assert gate.reached.wait(WAIT)
    trainer.shards[0]["rows"].tensor.zero_()
    gate.opened.set()
    assert install(rank[1], version).patched_bytes == 5120 and rank[0].holds(trainer.full)


def test_a_version_that_is_damaged_on_its_way_to_the_host_is_refused(job, device, monkeypatch):
    def damaged(comparison, rows, addresses, digests):
        flip(addresses[0])
        add(comparison, rows, addresses, digests)

    (trainer, rank), add = warm(job, device, snapshot=True), download.Comparison.add
    with (
        monkeypatch.context() as patch,
        pytest.raises(RefitError, match="from the GPU to the host"),
    ):
        patch.setattr(download.Comparison, "add", damaged)
        trainer.step()
        trainer.wait()
    refit(trainer, [rank])


@pytest.mark.parametrize("on_gpu", ["trainer", "engine", "neither"])
def test_a_step_of_eight_percent_goes_by_patches_if_it_has_to_cross_pcie(job, device, on_gpu):
    trainer = Trainer(job, device if on_gpu == "trainer" else "cpu", shapes=LARGER, **NIXL)
    rank = engine(job, device if on_gpu == "engine" else "cpu", shapes=LARGER, **NIXL)
    refit(trainer, [rank])
    eventually(lambda: hooks.readers_edges(trainer.ranks[0]).on_gpu == (on_gpu == "engine"))
    assert refit(trainer, [rank], 0.08).patched_bytes == (0 if on_gpu == "neither" else NBYTES)


def test_weight_sets_that_take_turns_share_the_buffers_of_their_gpu(job, device):
    def add(name):
        options = {"shapes": PLAIN, "name": name, **NIXL}
        pairs.append((Trainer(job, device, **options), engine(job, device, **options)))
        for trainer, rank in 2 * pairs:
            refit(trainer, [rank])
        return driver.taken()

    pairs = []
    assert add("a") == add("b")


@pytest.mark.parametrize("transport", ["nixl", "sendrecv"])
@pytest.mark.parametrize("mode", ["device", "direct"])
@pytest.mark.parametrize("snapshot", ["device", False])
def test_whole_tiles_go_from_device_to_device(job, device, snapshot, mode, transport):
    machine.settings.shared_gpu = False
    options = {"shapes": LARGER, "transport": transport}
    pod = job.pod("t").address
    trainer = Trainer(job, device, snapshot=snapshot, delta=False, rendezvous=pod, **options)
    model, receiver = engine(job, device, mode=mode, rendezvous=job.pod("e").address, **options)
    # The first install is compared with the real loader, which takes its tensors on the host.
    refit(trainer, [(model, receiver)])
    with counting() as counts:
        report = install(receiver, trainer.publish())

    assert model.holds(trainer.full) and report.transport == transport
    assert NBYTES <= counts["device to device"] < NBYTES + 100
    # The kernels' keys may be new to the device. The sidecar's snapshot is no part of the way.
    assert counts["to device"] < NBYTES / 2
    assert counts["to host"] < NBYTES * (1.2 if snapshot else 0.2)


def test_two_ranks_on_one_gpu_make_no_nccl_group(job, device):
    trainer = Trainer(job, device, shapes=PLAIN, snapshot=False, transport="sendrecv")
    refit(trainer, [engine(job, device, shapes=PLAIN, mode="device", transport="sendrecv")])
    assert not machine.counts["device to device"]


def test_where_nccl_makes_no_group_tiles_go_through_the_host(job, device, monkeypatch, caplog):
    machine.settings.shared_gpu = False
    monkeypatch.setattr(network.Nccl, "ncclCommInitRankConfig", lambda *_: 2)
    trainer = Trainer(job, device, shapes=PLAIN, snapshot=False, transport="sendrecv")
    for mode in ("device", "direct"):
        rank = engine(job, device, shapes=PLAIN, mode=mode, transport="sendrecv")
        refit(trainer, [rank])
        rank[1].close()
    assert caplog.text.count("NCCL made no group") == 2


def test_a_group_that_is_slow_to_form_is_waited_for(job, device, monkeypatch, caplog):
    monkeypatch.setattr("kuberefit.net.traffic.STALL_SECONDS", 0.3)
    machine.settings.shared_gpu, machine.settings.nccl_seconds = False, 1
    trainer = Trainer(job, device, shapes=PLAIN, snapshot=False, transport="sendrecv")
    refit(trainer, [engine(job, device, shapes=PLAIN, mode="direct", transport="sendrecv")])
    assert machine.counts["device to device"] > 5120 and "Cannot read" not in caplog.text


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("snapshot", [True, "device"])
def test_a_warm_refit_pins_and_allocates_nothing(job, device, snapshot, mode):
    trainer, rank = warm(job, device, snapshot, mode)
    refit(trainer, [rank], 1)
    with counting() as counts:
        for share in (0.01, 1, 0.01):
            refit(trainer, [rank], share)
    assert (counts["pinned"], counts["allocated"]) == (0, 0)


def test_a_rank_pins_only_its_own_part_in_small_pieces_and_once(job, device, monkeypatch):
    monkeypatch.setattr(pinning, "GRAIN", 4096)
    monkeypatch.setattr(pinning, "PIECE_GRAINS", 2)
    shapes, pod = {"rows": (32, 1024)}, job.pod("e")
    trainer = Trainer(job, "cpu", 2, shapes, delta=False, **NIXL)
    options = {"group": "g", "rendezvous": pod.address, **NIXL}
    ranks = [engine(job, device, rank, 2, shapes, **options) for rank in range(2)]
    before = set(machine.pinned)
    for _ in range(3):
        refit(trainer, ranks)

    assert [size for at, size in machine.pinned.items() if at not in before] == [8192] * 8
    assert machine.counts["pinned"] == pod.staging_arena.nbytes


@pytest.mark.parametrize(("mode", "scratches"), [("staged", 1), ("direct", 2), ("device", 1)])
def test_device_memory_stays_within_its_bound_and_is_given_back(job, device, mode, scratches):
    gc.collect()
    nixl_agent._anchor(str(device))
    before = driver.taken()
    trainer = Trainer(job, "cpu", shapes=PLAIN, **NIXL)
    rank = engine(job, device, shapes=PLAIN, mode=mode, **NIXL)
    for _ in range(3):
        refit(trainer, [rank])
    staging = 5120 if mode == "device" else 0
    assert driver.taken() - before == scratches * SCRATCH_BYTES + live.MIN_AHEAD_BYTES + staging
    rank[1].close()
    gc.collect()
    assert driver.taken() == before


@pytest.mark.parametrize("room", [0, 1200])
def test_patches_that_find_no_room_cross_in_the_pause(job, device, monkeypatch, room):
    monkeypatch.setattr(live, "MIN_AHEAD_BYTES", room)
    monkeypatch.setattr(live, "MAX_AHEAD_BYTES", room)
    trainer = Trainer(job, "cpu", shapes=LARGER, **NIXL)
    rank = engine(job, device, shapes=LARGER, **NIXL)
    for _ in range(2):
        refit(trainer, [rank])
    version = staged_next(job, trainer, rank, 0.008)
    with counting() as pause:
        report = install(rank[1], version)
    assert rank[0].holds(trainer.full) and report.patched_bytes == NBYTES
    assert report.wire_bytes - room < pause["to device"] < NBYTES / 20


@pytest.mark.parametrize(("snapshot", "mode"), [(True, "staged"), *(("device", m) for m in MODES)])
def test_many_waves_pass_through_the_scratch_arena(job, device, monkeypatch, snapshot, mode):
    monkeypatch.setattr("kuberefit.tiles.uploader.BATCH_BYTES", 128)
    monkeypatch.setattr("kuberefit.trainer.publish_pass.LAUNCH_BYTES", 128)
    monkeypatch.setattr("kuberefit.trainer.publish_pass.SCRATCH_BYTES", 128)
    trainer = Trainer(job, device, 2, snapshot=snapshot, **NIXL)
    rank = engine(job, device, mode=mode, **NIXL)
    dense, sparse = (refit(trainer, [rank], share) for share in (1, 0.02))
    assert dense.patched_bytes == 0 and sparse.patched_bytes >= 5120


def test_a_device_with_no_room_for_staging_says_so_and_keeps_its_weights(job, device):
    machine.settings.room = driver.taken() + SCRATCH_BYTES + 1000
    trainer = Trainer(job, "cpu", shapes=PLAIN, **NIXL)
    model, receiver = engine(job, device, shapes=PLAIN, mode="device", **NIXL)
    with pytest.raises(RefitError, match="cannot spare 5,120 bytes"):
        receiver.update(trainer.publish(), WAIT)
    assert model.rows.cpu().eq(-7).all()

    machine.settings.room *= 2
    refit(trainer, [(model, receiver)])


@pytest.mark.parametrize("snapshot", [True, False])
def test_a_trainer_with_no_room_is_refused_a_copy_but_can_publish(job, device, snapshot, caplog):
    gc.collect()
    machine.settings.room = driver.taken() + 100
    refused = Trainer(job, device, shapes=PLAIN, snapshot="device", **NIXL)
    with pytest.raises(RefitError, match="cannot spare 5,120 bytes"):
        refused.publish()
    refused.close()
    trainer = Trainer(job, device, shapes=PLAIN, snapshot=snapshot, **NIXL)
    refit(trainer, [engine(job, "cpu", shapes=PLAIN, **NIXL)])
    assert "Tiles will pass through host memory" in caplog.text


def test_a_trainer_can_free_what_it_has_lent_once_it_has_waited(job, device):
    trainer, _ = warm(job, device, snapshot=False, mode="device")
    address = trainer.shards[0]["rows"].tensor.data_ptr()
    regions = hooks.own_mover(trainer.ranks[0])._selector._registry.table().regions
    assert address not in [region.address for region in regions.values()]


def test_expandable_segments_are_never_registered(job, device):
    machine.settings.expandable_segments = True
    warm(job, device, snapshot=False, mode="direct")
    assert machine.counts["device to device"] == 2 * 5120


@pytest.mark.parametrize("mode", MODES)
def test_no_thread_of_ours_fails_the_recording_of_a_graph(job, device, mode):
    trainer = Trainer(job, "cpu", **AUTO)
    rank = engine(job, device, mode=mode, **AUTO)
    for share in (1, 0.01):
        machine.settings.recording_graph = True
        version = staged_next(job, trainer, rank, share)
        machine.settings.recording_graph = False
        install(rank[1], version)
    assert rank[0].holds(trainer.full) and not machine.faults


@pytest.mark.parametrize(
    ("snapshot", "mode", "failing"),
    [(True, "staged", "install"), ("device", "device", "digest"), (False, "direct", "compare")],
)
def test_without_triton_refits_are_whole_and_exact(
    job, device, monkeypatch, caplog, snapshot, mode, failing
):
    works = driver.Simulated.launch

    def launch(kernel, *tensors, **constants):
        if kernel.fn.__name__ == failing:
            raise RuntimeError("It does not compile.")
        works(kernel, *tensors, **constants)

    monkeypatch.setattr(driver.Simulated, "launch", staticmethod(launch))
    for cached in (device_kernels.passes_on, mapped_passes_on):
        cached.cache_clear()
        job.callback(cached.cache_clear)
    trainer = Trainer(job, device, snapshot=snapshot, **NIXL)
    rank = engine(job, device, mode=mode, **NIXL)
    with caplog.at_level(logging.WARNING):
        reports = [refit(trainer, [rank], share) for share in (1, 0.01)]
    assert reports[1].rewrite_reason == WhyWhole.NO_KERNELS
    assert "It does not compile" in caplog.text


def test_a_trainer_that_offloads_frees_its_copy_and_goes_on_with_patches(job, device, monkeypatch):
    monkeypatch.setattr("kuberefit.tiles.device.LINGER_SECONDS", 0)
    trainer, rank = warm(job, device)
    copy = hooks.gpu_copy(trainer.ranks[0]).address
    for place in (torch.device("cpu"), device):
        for name, shard in trainer.shards[0].items():
            trainer.shards[0][name] = type(shard)(shard.tensor.to(place), shard.offset, shard.shape)
        refit(trainer, [rank])
        assert refit(trainer, [rank]).rewritten_bytes == 0
        eventually(lambda: gc.collect() >= 0 and copy not in machine.allocations)


def test_staging_that_a_new_plan_replaces_outlasts_a_peers_read(job, device, monkeypatch):
    monkeypatch.setattr("kuberefit.tiles.device.LINGER_SECONDS", 3)
    trainer = Trainer(job, "cpu", shapes=PLAIN, **NIXL)
    ranks = [engine(job, device, n, 2, PLAIN, mode="device", group="g", **NIXL) for n in range(2)]
    refit(trainer, ranks)
    first = hooks.gpu_staging(ranks[0][1]).address
    trainer.step()
    eventually(lambda: hooks.gpu_staging(ranks[0][1]).address != first)
    gc.collect()
    assert first in machine.allocations
    eventually(lambda: gc.collect() >= 0 and first not in machine.allocations)


def test_a_passing_lack_of_memory_does_not_rule_the_kernels_out(job, device, monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    device_kernels.passes_on.cache_clear()
    trainer = Trainer(job, device, shapes=PLAIN, snapshot="device", **NIXL)
    with monkeypatch.context() as patch, pytest.raises(RefitError, match="cannot spare"):
        patch.setattr(driver.Simulated, "launch", staticmethod(launch))
        trainer.publish()
    trainer.publish()
    assert hooks.gpu_copy(trainer.ranks[0]).nbytes


def test_triton_gets_another_cache_if_it_cannot_write_its_own(device, tmp_path):
    from triton import knobs

    (file := tmp_path / "file").touch()
    device_kernels.passes_on.cache_clear()
    with knobs.cache.scope():
        knobs.cache.dir = str(file / "cache")
        assert device_kernels.passes_on(device)
        os.rmdir(knobs.cache.dir)


def test_an_amd_gpu_takes_patches_on_the_default_path(job, device, monkeypatch):
    class Amd(accelerators.Rocm):
        launch = staticmethod(driver.Simulated.launch)

    monkeypatch.setitem(accelerators.KINDS, device.type, Amd)
    monkeypatch.setattr(accelerators, "_library", None)
    for cached in (accelerators._gpu, device_kernels.passes_on, mapped_passes_on):
        cached.cache_clear()
        job.callback(cached.cache_clear)
    trainer, rank = warm(job, device, snapshot=True)
    assert refit(trainer, [rank]).patched_bytes == 5120


@pytest.mark.parametrize("mode", MODES)
def test_a_sparse_pause_is_one_launch_and_two_waits(job, device, mode, monkeypatch):
    trainer = Trainer(job, "cpu", shapes=LARGER, **AUTO)
    rank = engine(job, device, shapes=LARGER, mode=mode, **AUTO)
    for _ in range(2):
        refit(trainer, [rank])
    version, launch = staged_next(job, trainer, rank, 0.01), Mock(wraps=driver.Simulated.launch)
    monkeypatch.setattr(driver.Simulated, "launch", staticmethod(launch))
    with counting() as pause:
        assert install(rank[1], version).patched_bytes == NBYTES
    assert (launch.call_count, pause["waits"], pause["to device"]) == (1, 2, 0)
    assert rank[0].holds(trainer.full)
