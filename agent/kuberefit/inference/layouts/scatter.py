"""Writes and compares through a layout map with torch, for the copies that the kernels cannot take.

Those are casts, copies from a part of a tile, and all copies to a device that has no kernels.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kuberefit.inference.capture.recipe import Copy
from kuberefit.inference.layouts.composition import compose, walking_order
from kuberefit.inference.layouts.maps import Mapped
from kuberefit.tiles import accelerators

# A copy is done in parts of at most this size, since an index takes up to 16 times as much.
PART_BYTES = 2 << 20


def copy_all(copies: Sequence[Copy]) -> None:
    """Do cached copies of either kind, after the work that the caller has queued."""
    accelerators.copy_all([(to, source) for to, source in copies if not isinstance(to, Mapped)])
    for to, source in copies:
        if isinstance(to, Mapped):
            with accelerators.working([to.live.device, source.device]):
                _scatter(to, source)


def matches(to: Mapped, source: Tensor) -> bool:
    """Tell whether the live tensor has what the copy would write."""
    with accelerators.working([to.live.device, source.device]):
        return all(
            torch.equal(_gather(to.live, places, shift), values)
            for places, shift, values in _parts(to, source)
        )


def _scatter(to: Mapped, source: Tensor) -> None:
    for places, shift, values in _parts(to, source):
        if shift:
            _pieces(to.live, shift)[places >> shift] = values
            continue
        # One half at a time, so that no byte is written twice at once.
        for half, kept in enumerate((0xF0, 0x0F)):
            own = places & 1 == half
            at = places[own] >> 1
            to.live[at] = to.live[at] & kept | values[own] << 4 * half


def _gather(live: Tensor, places: Tensor, shift: int) -> Tensor:
    if shift:
        return _pieces(live, shift)[places >> shift]
    return live[places >> 1] >> ((places & 1) * 4).to(torch.uint8) & 15


def _pieces(live: Tensor, shift: int) -> Tensor:
    size = 1 << shift - 1
    return live[: len(live) // size * size].view(-1, size)


def _parts(to: Mapped, source: Tensor) -> Iterator[tuple[Tensor, int, Tensor]]:
    """Yield the places of some pieces, their shift, and their bytes or their one nibble each."""
    if not source.numel():
        return
    order, device = walking_order(source), to.live.device
    if not (found := to.view.nbytes <= PART_BYTES and compose(to, source)):
        dim = next(dim for dim in order if source.shape[dim] > 1)
        for view, half in zip(to.view.chunk(2, dim), source.chunk(2, dim), strict=True):
            yield from _parts(to._replace(view=view), half)
        return
    tables, start = found
    data = torch.empty([source.shape[dim] for dim in order], dtype=to.view.dtype, device=device)
    data = data.copy_(source.permute(order)).view(-1).view(torch.uint8)
    if to.map.values:
        data = torch.tensor(list(to.map.values), dtype=torch.uint8).to(device)[data.int()]
    rows = start + tables.row_offsets(len(data) // tables.row_size)
    down, across = (torch.tensor(offsets).to(device) for offsets in (rows, tables.columns))
    places = (down[:, None] + across).view(-1)
    if tables.shift:
        yield places, tables.shift, _pieces(data, tables.shift)
    else:
        yield places, 0, torch.stack([data & 15, data >> 4], 1).view(-1)
