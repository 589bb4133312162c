"""Through a map, a refit on the device is a patch."""

import pytest

from kuberefit import RefitError
from kuberefit.kernels.device.mapped import mapped_passes_on
from kuberefit.tiles import pinning
from tests.device.rig import MODES, NIXL
from tests.device.simulated import driver
from tests.refit.mapped_rig import KINDS, Shuffling, Weights
from tests.refit.rig import WAIT, flip

SHAPE = (2, 8, 128)
UNCAST = 7 * 2 * 8 * 64


@pytest.mark.parametrize("mode", MODES)
def test_shuffled_weights_are_patched_written_whole_and_mended(job, device, mode):
    weights = Weights(job, SHAPE, **NIXL)
    engine = Shuffling(job, SHAPE, device, mode=mode, **NIXL)
    engine.update(weights)
    assert engine.trusted == KINDS.keys()
    engine.update(weights)
    assert engine.update(weights).patched_bytes == UNCAST
    assert engine.update(weights, 1).patched_bytes == 0

    engine.damage("nibbles")
    assert engine.update(weights, 0).patched_bytes == UNCAST * 3 // 7
    assert engine.reloaded == []
    engine.damage("rows")
    assert engine.update(weights).patched_bytes == UNCAST * 5 // 7
    engine.damage("bytes", padding=True)
    engine.update(weights)
    assert engine.reloaded == ["bytes"]


def test_a_module_is_loaded_on_the_gpu_from_many_pinned_pieces_and_checked(
    job, device, monkeypatch
):
    monkeypatch.setattr(pinning, "GRAIN", 4096)
    monkeypatch.setattr(pinning, "PIECE_GRAINS", 1)
    pod, weights = job.pod("e"), Weights(job, SHAPE, **NIXL)
    engine = Shuffling(job, SHAPE, device, wrong=KINDS, rendezvous=pod.address, **NIXL)
    engine.update(weights)
    job.client.wait(weights.step(1), WAIT, state="staged")
    flip(pod.staged_tiles[0])
    engine.take(weights)
    assert engine.reloaded == sorted(KINDS) and pod.failures("CorruptTransfer") == 1


def sabotage(monkeypatch, name):
    """Has that kernel through a map do nothing."""

    works = driver.Simulated.launch

    def launch(kernel, *tensors, **constants):
        if kernel.fn.__name__ != name or "BITS" not in constants:
            works(kernel, *tensors, **constants)

    monkeypatch.setattr(driver.Simulated, "launch", staticmethod(launch))


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["digest", "apply", "write"])
def test_a_kernel_that_is_wrong_is_not_used(job, device, monkeypatch, caplog, name):
    sabotage(monkeypatch, name)
    mapped_passes_on.cache_clear()
    job.callback(mapped_passes_on.cache_clear)
    weights, engine = Weights(job, SHAPE, **NIXL), Shuffling(job, SHAPE, device, **NIXL)
    reports = [engine.update(weights) for _ in range(3)]
    assert reports[-1].patched_bytes == 0 and engine.reloaded == []
    assert "kernels for layout maps do not run" in caplog.text


@pytest.mark.simulated
def test_a_whole_tile_that_does_not_arrive_fails_the_install(job, device, monkeypatch):
    weights, engine = Weights(job, SHAPE, **NIXL), Shuffling(job, SHAPE, device, **NIXL)
    for _ in range(2):
        engine.update(weights)
    sabotage(monkeypatch, "write")
    with pytest.raises(RefitError):
        engine.update(weights, 1)
