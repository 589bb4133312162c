"""Made-up weights, and quick training steps that change an exact share of them."""

from collections.abc import Iterable

import numpy as np
import torch

from kuberefit import accelerators

# In elements. Long enough that a processor cannot learn where the changes are.
_BLOCK = 1 << 22


def random_weights(shape: tuple[int, ...], device: str = "cpu") -> torch.Tensor:
    """bfloat16 of either sign, from 1/128 to 2 in size.

    That is over 15,000 representable values away from both zero and infinity. Steps go up or down
    at random by one or two of them, so they reach neither, and make no NaN.
    """
    count = torch.Size(shape).numel()
    words = torch.empty(-(-count // 4), dtype=torch.int64, device=device).random_()
    bits = words.view(torch.int16)[:count].bitwise_and_(~0x7C00).bitwise_or_(0x3C00)
    return bits.view(torch.bfloat16).view(shape)


class Steps:
    """Stands in for an optimizer: each step moves the low bits of `percent` of the elements.

    Drawing millions of distinct places takes longer than a refit. So they are drawn once for each
    length of block, and every step adds that pattern to every block at a new random rotation.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], percent: float, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._blocks = [
            block for tensor in tensors for block in tensor.view(-1).view(torch.int16).split(_BLOCK)
        ]
        lengths = sorted({len(block) for block in self._blocks})
        self._devices = {block.device for block in self._blocks}
        self._patterns = {n: self._pattern(n, percent).to(self._blocks[0].device) for n in lengths}

    def take(self) -> None:
        for block in self._blocks:
            first = int(self._random.integers(len(block)))
            block.add_(self._patterns[len(block)][first : first + len(block)])
        accelerators.synchronize(self._devices)

    def _pattern(self, length: int, percent: float) -> torch.Tensor:
        """Twice over, so that each rotation is a slice."""
        count = round(length * percent / 100)
        pattern = np.zeros(length, np.int16)
        places = self._random.choice(length, count, replace=False)
        pattern[places] = self._random.choice([-2, -1, 1, 2], count)
        return torch.from_numpy(pattern).repeat(2)
