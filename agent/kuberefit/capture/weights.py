"""What a loader is handed: the tensors as pairs and by name, each made when it is asked for."""

from collections.abc import Callable, Container, Iterable, Iterator, MutableMapping
from typing import Any

from torch import Tensor

Load = Callable[[Any], object]


class Weights(MutableMapping[str, Tensor]):
    """A mapping that iterates as pairs if `paired`, so that one object serves most loaders.

    A tensor of `kept` stays the same from one look-up to the next, as it would in a dict.
    """

    def __init__(
        self,
        names: Iterable[str],
        make: Callable[[str], Tensor],
        paired: bool,
        kept: Container[str] = (),
    ) -> None:
        self._tensors: dict[str, Tensor | None] = dict.fromkeys(names)
        self._make = make
        self._paired = paired
        self._kept = kept
        # The names that `next` has yet to give. A generator of pairs would make a reference cycle,
        # and the tensors would then stay until the cycle collector runs.
        self._coming: Iterator[str] | None = None
        # The name last handed out, or None once they all have been.
        self.last: str | None = None

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        if tensor is None:
            tensor = self._make(name)
            if name in self._kept:
                self._tensors[name] = tensor
        self.last = name
        return tensor

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self._tensors[name] = tensor

    def __delitem__(self, name: str) -> None:
        del self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[Any]:
        return self._stream() if self._paired else iter(self._tensors)

    def __next__(self) -> tuple[str, Tensor]:
        self._coming = self._coming or iter(list(self._tensors))
        self.last = name = next(self._coming, None)
        if name is None:
            raise StopIteration
        return self._pair(name)

    def keys(self) -> Any:
        return self._tensors.keys()

    def values(self) -> Any:
        return (tensor for _, tensor in self._stream())

    def items(self) -> Any:
        return self._stream()

    def copy(self) -> dict[str, Tensor]:
        return dict(self._stream())

    def _stream(self) -> Iterator[tuple[str, Tensor]]:
        for name in list(self._tensors):
            yield self._pair(name)
        self.last = None

    def _pair(self, name: str) -> tuple[str, Tensor]:
        tensor = self._tensors[name]
        self.last = name
        return name, self._make(name) if tensor is None else tensor
