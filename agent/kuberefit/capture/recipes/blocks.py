"""The values of a version that a recipe needs, held in memory as boxes of its tensors."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from kuberefit.capture.recipes.recipe import Installable
from kuberefit.errors import IncompleteRefit
from kuberefit.geometry.box import Box, BoxIndex, subtract


class Blocks:
    """Disjoint boxes for each source, each with the tensor that holds its values."""

    def __init__(self, by_name: Mapping[str, Sequence[tuple[Box, Tensor]]]) -> None:
        self._by_name = by_name
        self._indexes = {name: BoxIndex([box for box, _ in own]) for name, own in by_name.items()}

    def copies(self, recipe: Installable) -> list[tuple[Tensor, Tensor]]:
        """All the recipe's cached copies. Raises unless the blocks cover what it needs."""
        pairs = []
        for name, needs in recipe.needs.items():
            for need in needs:
                self._check_covered(name, need)
            own = self._by_name.get(name, ())
            pairs += [pair for box, data in own for pair in recipe.copies(name, box, data)]
        return pairs

    def fetch(self, name: str, box: Box, into: Tensor) -> None:
        for held, data in self._meeting(name, box):
            if (common := box.intersect(held)) is not None:
                into[common.within(box)].copy_(data[common.within(held)])

    def _meeting(self, name: str, box: Box) -> list[tuple[Box, Tensor]]:
        numbers = self._indexes[name].meeting(box) if name in self._indexes else []
        return [self._by_name[name][number] for number in numbers]

    def _check_covered(self, name: str, need: Box) -> None:
        held = [box for box, _ in self._meeting(name, need)]
        if sum(common.volume for box in held if (common := need.intersect(box))) < need.volume:
            raise IncompleteRefit(f"{name}{subtract([need], held)[0]} was not staged.")
