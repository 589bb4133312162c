import os

import torch

from tests.device import simulated

_NAME = os.environ.get("KUBEREFIT_TEST_DEVICE", "sim")
SIMULATED = _NAME in ("sim", "ptx")


def chosen_device():
    return simulated.install(_NAME == "ptx") if SIMULATED else torch.device(_NAME, 0)
