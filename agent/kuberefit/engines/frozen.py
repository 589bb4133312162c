"""Guards the parameters that KUBEREFIT_FROZEN leaves as the engine has loaded them.

An engine's reload expects every parameter anew. It may clear one first, or repack what it has
repacked already, and no later install could bring a frozen one back.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from kuberefit.engines.twin import own_parameters
from kuberefit.inference.capture.names import matches
from kuberefit.inference.capture.trace import is_plain

# A repacking moves nearly every element, so a few show it.
_SAMPLES = 256


def matching(names: Iterable[str], globs: Sequence[str]) -> list[str]:
    return sorted(name for name in names if matches(name, globs))


def cannot_keep(names: str) -> str:
    return (
        f"KUBEREFIT_FROZEN leaves out {names}, which this engine's reload does not keep: it "
        "quantises or repacks them, or loads their layer as a whole. Publish them too."
    )


class FrozenSamples:
    """Has a few values of each frozen parameter, to show whether a reload has changed it."""

    def __init__(self, model: nn.Module, globs: Sequence[str]) -> None:
        self._places = {
            f"{path}.{key}".lstrip("."): (module, key)
            for path, module in (model.named_modules() if globs else ())
            for key, parameter in own_parameters(module).items()
            if is_plain(parameter) and parameter.numel() and not parameter.is_meta
        }
        self._samples = {name: self._sample(name) for name in matching(self._places, globs)}

    def changed(self, names: Iterable[str]) -> list[str]:
        """List those of `names` that have changed. One that a reload has kept, the next keeps."""
        known = [name for name in names if name in self._samples]
        changed = [n for n in known if not torch.equal(self._sample(n), self._samples[n])]
        for name in set(known) - set(changed):
            del self._samples[name]
        return changed

    def _sample(self, name: str) -> Tensor:
        module, key = self._places[name]
        flat: Tensor = getattr(module, key).data.reshape(-1)
        picked = flat[:: max(len(flat) // _SAMPLES, 1) | 1]
        return picked.clone(memory_format=torch.contiguous_format).view(torch.uint8).cpu()
