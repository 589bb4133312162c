"""A step reaches padded and shuffled weights as a patch, and damage to them is mended."""

import pytest
import torch

from kuberefit.inference.in_place import WhyWhole
from tests.refit.mapped_rig import KINDS, Shuffling, Weights
from tests.refit.rig import WAIT, flip

SHAPE = (3, 40, 256)
ELEMENTS = 3 * 40 * 128
# The bytes of "widened", which is cast, and of all the others.
CAST, UNCAST = 2 * ELEMENTS, 7 * ELEMENTS

each_mode = pytest.mark.parametrize("mode", ["staged", "direct"])


def warm(job, **options):
    weights, engine = Weights(job, SHAPE), Shuffling(job, SHAPE, **options)
    for _ in range(3):
        engine.update(weights)
    return weights, engine


@each_mode
def test_the_first_install_proves_the_maps_although_its_tiles_are_too_wide(job, mode):
    weights, engine = Weights(job, SHAPE), Shuffling(job, SHAPE, mode=mode)
    report = engine.update(weights)
    assert report.wire_bytes >= 2 * (CAST + UNCAST)
    assert engine.trusted == KINDS.keys()
    engine.update(weights)
    assert engine.reloaded == []


@each_mode
def test_a_sparse_step_is_patched_and_a_dense_one_is_written_whole(job, mode):
    weights, engine = warm(job, mode=mode)
    for share, patched in [(0.005, UNCAST), (1, 0), (0, UNCAST), (0.005, UNCAST)]:
        report = engine.update(weights, share)
        assert (report.patched_bytes, report.rewritten_bytes) == (patched, CAST + UNCAST - patched)
        assert engine.reloaded == []


@each_mode
def test_the_patches_of_skipped_versions_are_written_in_order(job, mode):
    weights, engine = warm(job, mode=mode, rendezvous=(pod := job.pod("e")).address)
    pod.set_trigger(3)
    # A log has room for only two steps of so small a model.
    for _ in range(2):
        job.client.wait(weights.step(0.002), WAIT, state="committed")
    pod.set_trigger(5)
    assert engine.take(weights).patched_bytes == UNCAST


@each_mode
@pytest.mark.parametrize("name", KINDS)
def test_a_wrong_map_is_never_used_and_the_status_names_its_module(job, mode, name):
    weights, engine = warm(job, mode=mode, wrong=[name, "rows"])
    report = engine.update(weights)
    assert engine.trusted == KINDS.keys() - {name, "rows"}
    assert "rows" in report.rewrite_reason and "own path" in report.rewrite_reason


@each_mode
@pytest.mark.parametrize("name", ["rows", "bytes", "nibbles"])
def test_damage_to_a_weight_is_mended_by_its_tile(job, mode, name):
    weights, engine = warm(job, mode=mode)
    engine.damage(name)
    report = engine.update(weights, 0)
    assert report.patched_bytes == UNCAST - ELEMENTS * KINDS[name][0].itemsize
    assert engine.reloaded == []
    assert engine.update(weights).patched_bytes == UNCAST


@each_mode
@pytest.mark.parametrize("share", [0.005, 1])
@pytest.mark.parametrize("name", ["bytes", "nibbles", "widened"])
def test_damage_to_padding_sends_that_module_down_the_engines_own_path(job, mode, name, share):
    weights, engine = warm(job, mode=mode)
    engine.damage(name, padding=True)
    engine.update(weights, share)
    assert engine.reloaded == [name]
    assert engine.update(weights).patched_bytes == UNCAST and engine.reloaded == []


@each_mode
def test_a_model_that_has_lost_its_weights_takes_the_full_route_once(job, mode):
    weights, engine = warm(job, mode=mode)
    for live in engine.live.values():
        live.zero_()
    engine.rank.invalidate()
    engine.update(weights)
    assert engine.reloaded == sorted(KINDS)
    assert engine.update(weights).patched_bytes == UNCAST and engine.reloaded == []


def test_damaged_staging_is_pulled_again_before_it_counts_as_installed(job):
    weights, engine = warm(job, rendezvous=(pod := job.pod("e")).address)
    for address in pod.staged_tiles:
        flip(address)
    engine.damage("nibbles")
    assert engine.update(weights, 0).wire_bytes >= 4 * ELEMENTS
    assert engine.update(weights).patched_bytes == UNCAST


@each_mode
def test_a_loader_that_transposes_into_one_matrix_is_patched_and_mended(job, mode):
    full = {name: torch.randn(600, 1024) for name in "qk"}
    model = torch.nn.ParameterDict({"qk": torch.zeros(1024, 1200)})

    def load(pairs):
        for name, tensor in pairs:
            model["qk"].data.chunk(2, 1)["qk".index(name)].copy_(tensor.T)

    publisher, receiver = job.publisher(full), job.receiver(model, load=load, mode=mode)
    reasons = []
    for version in range(1, 6):
        for tensor in full.values():
            tensor.view(-1)[version::211] += 1
        model["qk"].data[5, 700] += version == 4
        publisher.publish(version)
        reasons.append(receiver.update(version, WAIT).install_reason)
        assert torch.equal(model["qk"], torch.cat(list(full.values())).T)
    assert reasons[2:] == ["", WhyWhole.MENDED, ""]
