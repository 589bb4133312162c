"""Staging gets a patch after the install, unless somebody needs the tile sooner."""

import pytest
import torch

from kuberefit.agent import jobs
from kuberefit.trainer import snapshots
from tests.refit import hooks
from tests.refit.rig import WAIT, Steps, eventually, flip
from tests.refit.test_patches import ROWS, warm


class Rig:
    """A trainer, and an engine with a sidecar that has staged a step and not installed it."""

    def __init__(self, job, model=None, **options):
        self.job, self.pod, self.steps = job, job.pod("e"), Steps(job.trainer(rows=ROWS))
        options["rendezvous"] = self.pod.address
        self.model, self.receiver = (
            (model, job.receiver(model, **options)) if model else job.engine(rows=ROWS, **options)
        )
        warm(self.steps, self.receiver)
        eventually(self.staging_is_whole)

    @property
    def tiles(self):
        return hooks.staged(self.pod.agent)

    def stage(self):
        self.job.client.wait(version := self.steps.take(), WAIT, state="staged")
        return version

    def staging_is_whole(self):
        tiles = self.tiles
        return (tiles.arena.digest(tiles.tiling.places) == tiles.target.digests).all()


def test_staging_is_written_only_after_the_install(job):
    rig = Rig(job)
    before = rig.tiles.arena.array().copy()
    version = rig.stage()
    assert (rig.tiles.arena.array() == before).all() and not rig.staging_is_whole()
    assert rig.receiver.update(version, WAIT).install_path == "patch"
    assert rig.model.holds(rig.steps.full)
    eventually(rig.staging_is_whole)


@pytest.mark.parametrize("loss", ["overwritten", "invalidated"])
def test_a_rank_that_needs_tiles_whole_after_all_asks_nobody(job, loss, monkeypatch):
    rig = Rig(job)
    monkeypatch.setattr(jobs.CatchUp, "run", lambda *_: None)
    version = rig.stage()
    assert rig.tiles.behind.any()
    for parameter in rig.model.parameters():
        parameter.zero_()
    if loss == "invalidated":
        rig.receiver.invalidate()
    assert rig.receiver.update(version, WAIT).install_path == "whole"
    assert rig.model.holds(rig.steps.full) and rig.pod.failures("CorruptTransfer") == 0
    # The agent then writes the same patches again.
    assert rig.receiver.update(rig.steps.take(), WAIT).install_path == "patch"
    rig.tiles.catch_up()
    assert rig.staging_is_whole()


def test_tiles_that_the_loader_casts_or_computes_never_fall_behind(job):
    model = torch.nn.ParameterDict({name: torch.zeros(ROWS, 16) for name in ("rows", "columns")})
    model["norm"] = torch.zeros(16).double()

    def load(pairs):
        for name, full in pairs:
            model[name.removeprefix("by_")].data.copy_(full * 2 if name == "by_rows" else full)

    rig = Rig(job, model, load=load)
    rig.steps.full["norm"][3] += 1
    version, tiling = rig.stage(), rig.tiles.tiling
    assert {tiling.catalog.names[n] for n in tiling.boxes.tensor[rig.tiles.behind]} == {
        "by_columns"
    }
    rig.receiver.update(version, WAIT)
    assert torch.equal(model["rows"], rig.steps.full["by_rows"] * 2)
    assert torch.equal(model["norm"], rig.steps.full["norm"].double())


def test_a_newcomer_gets_whole_tiles_from_staging_that_was_behind(job, caplog):
    rig = Rig(job)
    version = rig.stage()
    assert rig.tiles.behind.any()
    rig.steps.trainer.ranks[0]._rank.close(wait=False)
    model, receiver = job.engine(rows=ROWS)
    receiver.update(version, WAIT)
    assert model.holds(rig.steps.full) and "does not match" not in caplog.text


def test_a_follower_checks_a_relayed_patch_by_the_trainers_checksum(job):
    pods, steps = [job.pod(name) for name in "ab"], Steps(job.trainer(rows=ROWS))
    receivers = [job.engine(rows=ROWS, rendezvous=pod.address)[1] for pod in pods]
    warm(steps, *receivers)
    for pod in pods:
        eventually(lambda pod=pod: not hooks.staged(pod.agent).behind.any())
    job.client.wait(steps.take(), WAIT, state="staged", min_replicas=2)
    assert all(hooks.staged(pod.agent).behind.any() for pod in pods)


def test_a_patch_that_is_damaged_on_its_way_is_found_before_the_pause(job, wire):
    rig = Rig(job)

    def damage(holder, read):
        wire.after = lambda *_: None
        flip(read.local.addresses[-1] + read.sizes[-1] - 1)

    wire.after = damage
    version = rig.stage()
    wire.before = lambda *_: pytest.fail("It has pulled in the pause.")
    assert rig.receiver.update(version, WAIT).install_path == "mixed"
    assert rig.model.holds(rig.steps.full) and rig.pod.failures("CorruptTransfer") == 0


def test_a_patch_that_the_trainer_has_made_wrong_is_found_by_the_install(job, monkeypatch):
    def of_a_wrong_patch(patches, *rest):
        addresses, sizes = patches.take(patches.sizes > 0).for_kernels()
        flip(addresses[0] + sizes[0] - 1)
        return checksums_of(patches, *rest)

    rig, checksums_of = Rig(job), snapshots.checksums_of
    monkeypatch.setattr(snapshots, "checksums_of", of_a_wrong_patch)
    rig.receiver.update(rig.stage(), WAIT)
    assert rig.model.holds(rig.steps.full) and rig.pod.failures("CorruptTransfer") == 1
    eventually(rig.staging_is_whole)
