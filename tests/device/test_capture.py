"""A capture reads its tables and constants from the GPU, on a thread of its own."""

import pytest
import torch

from tests.device.rig import AUTO, MODES, Engine, Trainer, install
from tests.device.simulated import machine
from tests.device.test_costs import staged_next

SHAPES = {"shuffled": (16, 96), "padded": (7, 8), "computed": (12,), "scale": (1,)}


class Indexing(Engine):
    def __init__(self, device, order):
        super().__init__(device, shapes=SHAPES | {"padded": (8, 8)})
        self.order = order.to(device)

    def load_weights(self, pairs):
        for name, full in pairs:
            own = getattr(self, name)
            if name == "shuffled":
                own.copy_(full.to(own.device)[self.order])
            elif name == "padded":
                own.zero_()[:7].copy_(full)
            elif name == "computed":
                own.copy_(full.to(own.device) * torch.full((12,), 2.0).to(own.device))
            else:
                assert full.to(own.device) < 100
                own.copy_(full)

    def bits(self):
        return [each.cpu().view(torch.uint8).tolist() for each in self.parameters()]


def assert_refit(trainer, model, receiver, order, graph):
    machine.settings.recording_graph = graph
    version = staged_next(None, trainer, (model, receiver), 0.01)
    machine.settings.recording_graph = False
    refit = install(receiver, version)
    (right := Indexing("cpu", order)).load_weights(trainer.full.items())
    assert model.bits() == right.bits()
    return refit


@pytest.mark.parametrize("mode", MODES)
def test_a_loader_with_a_table_on_the_gpu_takes_patches_and_follows_the_table(job, device, mode):
    trainer, order = Trainer(job, "cpu", shapes=SHAPES, **AUTO), torch.arange(16) * 5 % 16
    model = Indexing(device, order)
    receiver = job.receiver(model, mode=mode, **AUTO)
    for _ in range(3):
        refit = assert_refit(trainer, model, receiver, order, graph=True)
    assert refit.patched_bytes >= model.shuffled.nbytes

    model.order.copy_(order := order.roll(3))
    assert_refit(trainer, model, receiver, order, graph=False)
