"""The user's own function as a format. It is traced on placeholders, as `convert` is."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from kuberefit.errors import NotFinite, UnsupportedReshard
from kuberefit.net.protocol import some
from kuberefit.trainer.sources.tracing import Convert


class FormatFunction:
    """Gets the tensors as they would be sent. What it makes is sent with no further cast."""

    def __init__(self, function: Convert, require_finite: bool = True) -> None:
        self._function, self._require_finite = function, require_finite
        # The names that its last call has made, and not just passed on.
        self.made: frozenset[str] = frozenset()

    def apply(
        self, tensors: Mapping[str, Tensor], wire: Callable[[str, torch.dtype], torch.dtype]
    ) -> dict[str, Tensor]:
        cast = {name: tensor.to(wire(name, tensor.dtype)) for name, tensor in tensors.items()}
        try:
            results = dict(self._function(dict(cast)))
        except UnsupportedReshard as error:
            raise UnsupportedReshard(
                f"The function given as quantize= runs as convert= does. {error}"
            ) from None
        except Exception as error:
            raise UnsupportedReshard(f"quantize failed on placeholders: {error!r}") from error
        self.made = frozenset(name for name in results if results[name] is not cast.get(name))
        return {name: (results if name in self.made else tensors)[name] for name in results}

    def check(self, inputs: Iterable[tuple[str, Tensor]]) -> None:
        """Refuse a NaN or an Inf in what it has read, since integer codes would not show it."""
        if not self._require_finite:
            return
        floating = ((n, t) for n, t in inputs if t.is_floating_point() and t.itemsize > 1)
        ends = [(name, torch.stack(torch.aminmax(tensor))) for name, tensor in floating]
        if names := {name: None for name, each in ends if not each.isfinite().all()}:
            raise NotFinite(
                f"The weights have NaN or Inf in {some(names)}, and were not published. The "
                "trainer may have diverged. To send such values, pass require_finite=False."
            )
