"""A sparse change travels, is relayed, is staged and is installed as a patch."""

import logging
import subprocess
import sys

import pytest
import torch

from kuberefit.tiles import patch_log
from kuberefit.tiles.patch_log import KEPT_VERSIONS
from tests.refit.rig import WAIT, Steps, eventually, flip, weights

ROWS = 100_000
MODES = ["staged", "device", "direct"]


def warm(steps, *receivers):
    """Afterwards the trainer's tiles follow the readers' edges."""
    for _ in range(3):
        version = steps.take()
        reports = [receiver.update(version, WAIT) for receiver in receivers]
    return reports[0]


@pytest.mark.parametrize("transport", ["memory", "nixl", "sendrecv"])
@pytest.mark.parametrize(("mode", "sidecars"), [*((m, True) for m in MODES), ("staged", False)])
def test_default_arguments_move_and_install_only_what_changed(job, transport, mode, sidecars):
    where = [job.pod(name).address if sidecars else job.address for name in "te"]
    steps = Steps(job.trainer(3, ROWS, rendezvous=where[0], transport=transport))
    options = {"rendezvous": where[1], "transport": transport, "mode": mode, "group": "g"}
    ranks = [job.engine(rank, 2, ROWS, **options) for rank in range(2)]
    warm(steps, *(receiver for _, receiver in ranks))
    for share in (0.005, 0, 0.005):
        version = steps.take(share)
        for model, receiver in ranks:
            report = receiver.update(version, WAIT)
            assert model.holds(steps.full)
            assert (report.install_path, report.install_reason) == ("patch", "")
            # A changed float32 takes 6 bytes, and a sidecar pulls for both ranks.
            assert report.wire_bytes <= share * 1.6 * 2 * report.needed_bytes
            assert bool(report.wire_bytes) == bool(share)


@pytest.mark.parametrize("mode", MODES)
def test_the_cost_decides_for_each_tile(job, mode):
    steps, (model, receiver) = Steps(job.trainer(rows=ROWS)), job.engine(rows=ROWS, mode=mode)
    warm(steps, receiver)
    steps.full["by_rows"] += 1
    report = receiver.update(steps.take(), WAIT)
    assert model.holds(steps.full)
    assert report.install_path == "mixed" and "too much changed" in report.install_reason
    assert 1 < report.wire_bytes / steps.full["by_rows"].nbytes < 1.01


@pytest.mark.parametrize("retain", [1, 2, 3])
@pytest.mark.parametrize("mode", MODES)
def test_a_replica_that_skips_versions_catches_up_through_their_patches(job, mode, retain):
    pod, steps = job.pod("e", trigger=1), Steps(job.trainer(2, ROWS, retain=retain))
    model, receiver = job.engine(rows=ROWS, mode=mode, rendezvous=pod.address)
    receiver.update(steps.take(), WAIT)

    def skip_to(count):
        for _ in range(count):
            job.client.wait(version := steps.take(), WAIT, state="committed")
        pod.set_trigger(version)
        report = receiver.update(version, WAIT)
        assert model.holds(steps.full)
        return report

    caught_up = skip_to(KEPT_VERSIONS)
    assert caught_up.install_path == "patch"
    assert caught_up.wire_bytes < KEPT_VERSIONS * 0.008 * caught_up.needed_bytes
    too_late = skip_to(KEPT_VERSIONS + 2)
    assert too_late.wire_bytes >= 0.99 * too_late.needed_bytes
    assert skip_to(1).install_path == "patch"


@pytest.mark.parametrize("transport", ["nixl", "sendrecv"])
@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_a_replica_that_is_far_behind_takes_one_merged_patch(job, mode, transport):
    pod, steps = job.pod("e", trigger=1), Steps(job.trainer(2, ROWS, transport=transport))
    model, receiver = job.engine(rows=ROWS, mode=mode, rendezvous=pod.address, transport=transport)
    receiver.update(steps.take(), WAIT)

    def skip_to(count):
        for _ in range(count):
            steps.full["by_rows"][::200] += 1
            job.client.wait(version := steps.take(0.0001), WAIT, state="committed")
        pod.set_trigger(version)
        report = receiver.update(version, WAIT)
        assert model.holds(steps.full) and report.install_path == "patch"
        return report.wire_bytes

    one = skip_to(1)
    for _ in range(2):
        assert one < skip_to(KEPT_VERSIONS) < 1.5 * one


@pytest.mark.parametrize("mode", MODES)
def test_an_engine_that_lets_staged_versions_pass_installs_all_their_patches(job, mode):
    steps, (model, receiver) = Steps(job.trainer(rows=ROWS)), job.engine(rows=ROWS, mode=mode)
    warm(steps, receiver)
    for _ in range(4):
        job.client.wait(version := steps.take(), WAIT, state="staged")
    assert receiver.update(version, WAIT).install_path == "patch"
    assert model.holds(steps.full)


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_trainers_send_one_copy_of_a_patch_however_many_replicas_there_are(job, wire, mode):
    pod, sent = job.pod("t"), []
    steps = Steps(job.trainer(2, ROWS, rendezvous=pod.address))
    engines = [job.engine(rows=ROWS, mode=mode) for _ in range(4)]
    warm(steps, *(receiver for _, receiver in engines))
    steps.trainer.wait(steps.version, min_replicas=4)
    wire.after = lambda holder, read: sent.append((holder, int(read.sizes.sum())))
    version = steps.take()
    reports = [receiver.update(version, WAIT) for _, receiver in engines]
    assert all(model.holds(steps.full) for model, _ in engines)
    (patch,) = {report.wire_bytes for report in reports}
    assert patch < 0.01 * reports[0].needed_bytes
    assert sum(nbytes for holder, nbytes in sent if holder == pod.agent.id) == patch


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("share", [0, 0.005])
def test_an_engine_that_was_written_behind_our_back_is_exact_after_its_next_update(
    job, mode, share
):
    steps, (model, receiver) = Steps(job.trainer(2, ROWS)), job.engine(rows=ROWS, mode=mode)
    warm(steps, receiver)
    for parameter in model.parameters():
        parameter.zero_()
    report = receiver.update(steps.take(share), WAIT)
    assert model.holds(steps.full)
    assert report.install_path == "whole" and "had changed" in report.install_reason
    assert receiver.update(steps.take(share), WAIT).install_path == "patch"
    flip(model.by_columns[ROWS // 3, 5].data_ptr())
    assert receiver.update(steps.take(share), WAIT).install_path == "mixed"
    assert model.holds(steps.full)


def test_tiles_that_the_engine_always_rewrites_are_not_patched_in_vain(job, monkeypatch):
    monkeypatch.setattr("kuberefit.inference.in_place.RETRY_INSTALLS", 8)
    steps, (model, receiver) = Steps(job.trainer(rows=1000)), job.engine(rows=1000)
    warm(steps, receiver)
    paths = []
    for rewrites in [True] * 2 + [False] * 4:
        if rewrites:
            model.by_rows.neg_()
        paths.append(receiver.update(steps.take(), WAIT).install_path)
        assert model.holds(steps.full)
    assert paths == ["mixed"] * 4 + ["patch"] * 2


@pytest.mark.parametrize("mode", MODES)
def test_what_the_loader_casts_or_computes_takes_the_whole_path_and_says_why(job, mode):
    model = torch.nn.ParameterDict({"rows": torch.zeros(1000, 16), "norm": torch.zeros(16)})
    model["columns"] = torch.zeros(1000, 16).double()

    def load(pairs):
        for name, full in pairs:
            target = model[name.removeprefix("by_")].data
            target.copy_(full * 2 if name == "norm" else full)

    steps = Steps(job.trainer(rows=1000))
    report = warm(steps, job.receiver(model, load=load, mode=mode))
    assert (report.install_path, report.install_reason) == (
        "mixed",
        "the loader casts the weights, or takes only parts of their tiles",
    )
    assert torch.equal(model["rows"], steps.full["by_rows"])
    assert torch.equal(model["columns"], steps.full["by_columns"].double())
    assert torch.equal(model["norm"], steps.full["norm"] * 2)


@pytest.mark.parametrize("mode", ["staged", "device"])
@pytest.mark.parametrize("convert", [torch.Tensor.double, lambda full: full * 2])
def test_staging_that_only_the_whole_path_reads_is_verified_too(job, mode, convert):
    model = torch.nn.ParameterDict({"w": convert(torch.zeros(12, 16))})
    pod, trainer = job.pod("e"), job.trainer()

    def load(pairs):
        model["w"].data.copy_(convert(dict(pairs)["by_rows"]))

    receiver = job.receiver(model, load=load, mode=mode, rendezvous=pod.address)
    for version in (1, 2):
        trainer.publish(version, weights(1))
        job.client.wait(version, WAIT, state="staged")
        receiver.update(version, WAIT)
        assert torch.equal(model["w"], convert(weights(1)["by_rows"]))
        flip(pod.staged_tiles[0])


@pytest.mark.parametrize("mode", MODES)
def test_a_new_readers_edges_cost_the_others_no_allocation_and_no_pull(job, mode):
    pod, steps = job.pod("e"), Steps(job.trainer(2, ROWS))
    model, receiver = job.engine(rows=ROWS, mode=mode, rendezvous=pod.address)
    warm(steps, receiver)
    before = mode != "direct" and (pod.staging_arena, len(pod.staged_tiles))
    newcomers = [job.engine(rank, 4, ROWS, group="g") for rank in range(4)]
    for _ in range(3):
        report = receiver.update(version := steps.take(), WAIT)
        assert model.holds(steps.full) and report.install_path == "patch"
        assert report.wire_bytes < 0.01 * report.needed_bytes
        for other, newcomer in newcomers:
            newcomer.update(version, WAIT)
            assert other.holds(steps.full)
    if before:
        assert pod.staging_arena is before[0] and len(pod.staged_tiles) > before[1]


def test_a_jobs_second_refit_keeps_the_staging_of_its_first(job):
    pods = [job.pod(f"e{rank}", replica="x") for rank in range(2)]
    steps = Steps(job.trainer(3, ROWS))
    ranks = [job.engine(n, 2, ROWS, group="g", rendezvous=p.address) for n, p in enumerate(pods)]
    arenas = set()
    for version in (1, 2, 3):
        eventually(lambda version=version: version == 1 or steps.trainer.view.edges)
        steps.take()
        for pod, (model, receiver) in zip(pods, ranks, strict=True):
            report = receiver.update(version, WAIT)
            assert model.holds(steps.full)
            assert version == 1 or report.wire_bytes < 0.02 * report.needed_bytes
            arenas.add(pod.staging_arena)
    assert len(arenas) == 2


def test_patches_never_take_more_than_their_share_of_memory(job):
    pod = job.pod("t")
    steps = Steps(job.trainer(rows=ROWS, delta=True, rendezvous=pod.address))
    model, receiver = job.engine(rows=ROWS)
    whole = warm(steps, receiver).needed_bytes
    for _ in range(KEPT_VERSIONS + 2):
        assert receiver.update(steps.take(0.1), WAIT).wire_bytes < 0.2 * whole
        assert model.holds(steps.full)
        assert 0.15 * whole < steps.trainer.patch_memory <= patch_log.MAX_SHARE * whole


def test_a_rollback_and_the_way_forward_again_are_exact(job):
    steps, (model, receiver) = Steps(job.trainer(rows=1000, retain=3)), job.engine(rows=1000)
    versions = {}
    for _ in range(3):
        receiver.update(version := steps.take(), WAIT)
        versions[version] = {name: tensor.clone() for name, tensor in steps.full.items()}
    for version in (1, 3, 2):
        receiver.update(version, WAIT)
        assert model.holds(versions[version])


def test_a_restarted_sidecar_is_given_the_trainers_patches_again(job):
    engine, pod = job.pod("e", trigger=1), job.pod("t")
    steps = Steps(job.trainer(rows=ROWS, rendezvous=pod.address))
    model, receiver = job.engine(rows=ROWS, rendezvous=engine.address)
    receiver.update(steps.take(), WAIT)
    pod.close()
    for _ in range(3):
        version = steps.take()
    pod.start()
    engine.set_trigger(job.client.wait(version, WAIT, state="committed").revision)
    assert receiver.update(version, WAIT).install_path == "patch"
    assert model.holds(steps.full)


def test_without_deltas_the_report_says_so(job):
    steps = Steps(job.trainer(delta=False))
    report = warm(steps, job.engine()[1])
    assert (report.install_path, report.install_reason) == ("whole", "the trainer has delta=False")


def test_values_that_are_not_finite_travel_exactly_and_are_warned_of_once(job, caplog):
    steps = Steps(job.trainer(rows=1000, require_finite=False))
    model, receiver = job.engine(rows=1000)
    steps.full["by_rows"][3, :2] = torch.tensor([torch.nan, -0.0])
    with caplog.at_level(logging.WARNING):
        warm(steps, receiver)
    assert torch.equal(model.by_rows.view(torch.int32), steps.full["by_rows"].view(torch.int32))
    assert caplog.messages == ["Version 1 has NaN or Inf in by_rows."]


@pytest.mark.parametrize("transport", ["nixl", "sendrecv"])
def test_a_sidecar_serves_and_stages_patches_without_torch(job, transport):
    socket = job.folder / "s"
    code = "import sys; sys.modules['torch'] = None; from kuberefit.cli import main; main()"
    flags = ["--socket", socket, "--rendezvous", job.address, "--pod", "p"]
    with subprocess.Popen([sys.executable, "-c", code, "agent", *flags]) as sidecar:
        try:
            eventually(socket.exists)
            options = {"rendezvous": f"unix://{socket}", "transport": transport}
            steps = Steps(job.trainer(rows=1000, **options))
            (model, receiver), (_, other) = (
                job.engine(rows=1000, **options),
                job.engine(rows=1000, transport=transport),
            )
            report = warm(steps, receiver, other)
            assert model.holds(steps.full)
            assert (report.install_path, report.transport) == ("patch", transport)
        finally:
            sidecar.terminate()
