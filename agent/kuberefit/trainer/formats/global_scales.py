"""Finds NVFP4's global scales: the checkpoint's own, for as long as the weights fit under them.

Weights that outgrow theirs get it times a power of two, which changes no ratio between scales.
Engines fuse weights such as gate and up under one global scale. So the weights of one parent module
that had the same one form a set, which goes by its largest magnitude on any rank.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from kuberefit.errors import UnsupportedReshard
from kuberefit.trainer.formats.blocks import Work, largest
from kuberefit.trainer.formats.contents import Weight
from kuberefit.trainer.formats.exchange import Cells, Maxima, Peers
from kuberefit.trainer.formats.rules import E2M1_MAX, E4M3_MAX

# Clipping 7 to 6 is no worse than rounding 5 to 4, so a checkpoint's scale stays until then.
CLIPPED = 7.0


class GlobalScales:
    """Holds a global scale for each set of weights. With `alone`, there is no other rank."""

    def __init__(self, weights: Sequence[Weight], alone: bool) -> None:
        firsts = {_set_of(weight): weight for weight in weights}
        self._numbers = {name: number for number, name in enumerate(firsts)}
        self._weights, self._alone = list(firsts.values()), alone
        self._calibrated = np.array([each.base is not None for each in self._weights], bool)
        self._reciprocal = np.array([each.scheme.reciprocal for each in self._weights], bool)
        self._stored = np.array([each.base or 1 for each in self._weights], np.float32)
        zero, one = np.zeros(1, np.int64), np.ones(1, np.int64)
        self.maxima = Maxima([(name, Cells(zero, zero, zero, one)) for name in firsts])
        # As the rule multiplies by them, and as the checkpoint stores them.
        self.factors, self.published = torch.ones(
            (2, len(firsts)), dtype=torch.float32, device="cpu"
        )

    def number(self, weight: Weight) -> int:
        return self._numbers[_set_of(weight)] if weight.scheme.global_scale else 0

    def update(self, work: Iterable[Work], peers: Peers | None) -> None:
        found = self.maxima.merged(largest(work, len(self._weights)), peers)
        maxima = found.view(torch.float32).double().nan_to_num(0, 0).numpy()
        factors = np.where(self._reciprocal, 1 / self._stored, self._stored)
        room = E4M3_MAX * np.where(self._calibrated, CLIPPED, E2M1_MAX)
        mantissas, powers = np.frexp(maxima * factors / room)
        powers = np.maximum(powers - (mantissas == 0.5), np.where(self._calibrated, 0, -60))
        if not (peers or self._alone):
            for number in np.flatnonzero((powers > 0) | ~self._calibrated)[:1]:
                raise UnsupportedReshard(
                    f"{self._weights[number].name} needs a new global scale, and the ranks cannot "
                    "agree on one, as they are not in one torch.distributed group. Put them in "
                    "one, or pass quantize= a checkpoint that was calibrated on these weights."
                )
        self.factors.numpy()[:] = np.ldexp(factors, -powers)
        self.published.numpy()[:] = np.ldexp(
            self._stored, np.where(self._reciprocal, powers, -powers)
        )


def _set_of(weight: Weight) -> str:
    return f"{'.'.join(weight.name.split('.')[:-2])} {weight.base}"
