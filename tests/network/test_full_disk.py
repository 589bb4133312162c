"""A store on a real file system that fills. Mounting one needs root, as the tests beside it do."""

import os
import subprocess
import sys

import torch

import kuberefit
from tests.refit.rig import eventually

MEBIBYTE = 1 << 18  # In float32 elements.


def test_a_full_disk_costs_only_the_version_that_does_not_fit(tmp_path):
    script = 'mount -t tmpfs -o size=10m none "$1" && exec "$0" -m kuberefit store "$1"'
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, tmp_path]
    weights = {"w": torch.zeros(4 * MEBIBYTE)}
    with (
        kuberefit.Rendezvous() as rendezvous,
        kuberefit.Client(rendezvous.address) as client,
        kuberefit.Publisher(weights, rendezvous=rendezvous.address) as publisher,
        subprocess.Popen(
            command, env=os.environ | {"KUBEREFIT_RENDEZVOUS": rendezvous.address}
        ) as store,
    ):
        try:
            for version, expected in [(1, (1,)), (2, (1, 2))]:
                weights["w"].fill_(version)
                publisher.publish(version)
                eventually(lambda expected=expected: client.status().stored_revisions == expected)
            weights["w"].fill_(3)
            publisher.publish(3)
            assert "No space left on device" in eventually(lambda: client.status().warning)
            assert client.status().stored_revisions == (1, 2)

            weights["w"].fill_(2)[::1000] = 4
            publisher.publish(4)
            eventually(lambda: client.status().stored_revisions == (1, 2, 4))
            assert not client.status().warning
            publisher.close()
            model = torch.nn.ParameterDict({"w": torch.zeros(4 * MEBIBYTE)})
            with kuberefit.Receiver(model, rendezvous=rendezvous.address) as receiver:
                receiver.update(1, 60)
            assert (model["w"] == 1).all()
        finally:
            store.terminate()
