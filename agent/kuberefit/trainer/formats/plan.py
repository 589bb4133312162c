"""Lays out a rank's scales for one geometry of its shards, and finds them at each publish.

Scales are kept in one buffer for each device and rule. Codes are not kept at all: their pieces have
the trainer's own values, which the publish pass encodes as it reads. No tensor of the trainer's
is held between publishes.

The rank with a block's first element publishes its scale. The rank with a packed word's first
element publishes that word, and gets its other values in the exchange of the maxima.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit.errors import IncompleteRefit, NotFinite, UnsupportedReshard
from kuberefit.net.protocol import some
from kuberefit.tiles.boxes import Box
from kuberefit.trainer.formats import cuts
from kuberefit.trainer.formats.blocks import Encoding, Work, find_scales, packed, runs
from kuberefit.trainer.formats.contents import Contents, Weight
from kuberefit.trainer.formats.exchange import UNKNOWN, Cells, Maxima, Peers
from kuberefit.trainer.formats.global_scales import GlobalScales
from kuberefit.trainer.formats.host_scales import find_on_host
from kuberefit.trainer.formats.rules import BlockFp8, Nvfp4, Rule, bits
from kuberefit.trainer.sources.source import LocalShards, Piece

# The rule and the dtype for which the publish pass has a kernel, and finds the scales itself.
_FUSED = BlockFp8((128, 128)), torch.bfloat16
# Values are exchanged as their bits xor this, so that UNKNOWN stands for a NaN, and not for -0.
_VALUE_MASK = 0x7FC00001

_Buffer = tuple[torch.device, Rule]


class _Region(NamedTuple):
    """One of the trainer's pieces, as a rule sees it. A folded one can be several regions."""

    piece: int
    weight: Weight
    box: Box
    # If it is folded, its range of the piece's inputs.
    inputs: slice | None

    def values(self, pieces: Sequence[Piece]) -> Tensor:
        tensor = pieces[self.piece].tensor
        if self.inputs is None:
            return tensor
        return tensor.mT[..., self.inputs].unflatten(-1, self.box.shape[-2:])  # type: ignore[no-any-return]


class _Fragment(NamedTuple):
    """A region's part of the words that it cuts at one end."""

    region: int
    # Where the part lies in the region, and in `words`, which has those words whole.
    source: tuple[slice, ...]
    target: tuple[slice, ...]
    words: Tensor


class _Output(NamedTuple):
    """A piece to publish. Its tensor is its own, or else is that part of a region or a piece."""

    piece: Piece
    source: _Region | int | None = None
    part: tuple[slice, ...] = ()


class Plan:
    """Holds a rank's scales, and lists the pieces that it publishes.

    With `fuse`, the publish pass finds the scales of the FP8 blocks that are not cut.
    """

    def __init__(
        self, contents: Contents, pieces: Sequence[Piece], alone: bool, fuse: bool
    ) -> None:
        self.contents, self._geometry, self._alone = contents, _geometry(pieces), alone
        self._regions = [
            region
            for number, piece in enumerate(pieces)
            for weight in contents.weights.get(piece.name, ())
            for region in _regions(number, weight, piece.box)
        ]
        scaled = [each.weight for each in self._regions if each.weight.scheme.global_scale]
        self._globals = GlobalScales(scaled, alone)
        self._fuse = fuse
        self._outputs: list[_Output] = []
        self._encodings: list[Encoding] = []
        # The boxes whose scales are found here, with their regions' numbers.
        self._measured: list[tuple[int, Box]] = []
        self._fragments: list[_Fragment] = []
        self._buffers: dict[_Buffer, Tensor] = {}
        # Where the scales of cut blocks lie in each buffer.
        self._cut: dict[_Buffer, Tensor] = {}
        tables = self._place_scales(pieces, fuse)
        self.maxima = Maxima(tables + self._place_codes(fuse))
        self._add_others(pieces)
        order = contents.catalog.index
        self._outputs.sort(key=lambda output: order[output.piece.name])
        self.rounds = [self._globals.maxima] * contents.has_global_scales + [self.maxima]

    def fits(self, pieces: Sequence[Piece]) -> bool:
        return _geometry(pieces) == self._geometry

    def update(self, shards: LocalShards, peers: Peers | None) -> None:
        """Find the scales of the weights as they are now."""
        if self.maxima.cut and not (peers or self._alone):
            raise UnsupportedReshard(
                f"This rank has only a part of a block of {self.maxima.cut}. The ranks cannot "
                "exchange its maximum, as they are not in one torch.distributed group. Put them "
                "in one, or cut the shards at the format's blocks."
            )
        if peers:
            peers.begin(self.rounds)
        if self.contents.has_global_scales:
            work = (each for each in self._work(shards) if isinstance(each.encoding.rule, Nvfp4))
            self._globals.update(work, peers)
        for buffer in self._buffers.values():
            bits(buffer).zero_()
        find_scales(find_on_host(self._work(shards)) if self._fuse else self._work(shards))
        self._exchange(shards, peers)

    def check(self, version: int, require_finite: bool) -> None:
        """Raise for what the codes would hide: a NaN or an Inf, or a word with a gap."""
        if require_finite and any(
            bits(b).max() >= rule.nan for (_, rule), b in self._buffers.items()
        ):
            pairs = zip(self._regions, self._encodings, strict=True)
            names = {r.weight.name: None for r, e in pairs if bits(e.scales).max() >= e.rule.nan}
            raise NotFinite(
                f"Version {version} has NaN or Inf in {some(names)}, and was not published. The "
                "trainer may have diverged. To send such values, pass require_finite=False."
            )
        if bool((bits(self._words) ^ _VALUE_MASK == UNKNOWN).any()):
            name = next(
                self._regions[each.region].weight.name
                for each in self._fragments
                if (bits(each.words) ^ _VALUE_MASK == UNKNOWN).any()
            )
            raise IncompleteRefit(
                f"There is a gap between the shards of {name}, within a packed word. Check each "
                "rank's offsets, and world_size."
            )

    def pieces(self, shards: LocalShards) -> list[Piece]:
        given, found = shards.pieces, []
        for piece, source, part in self._outputs:
            if source is not None:
                tensor = given[source].tensor if isinstance(source, int) else source.values(given)
                piece = Piece(*piece[:2], tensor[part] if part else tensor, *piece[3:])
            found.append(piece)
        return found

    def _work(self, shards: LocalShards) -> Iterator[Work]:
        for number, box in self._measured:
            yield Work(self._regions[number].values(shards.pieces), self._encodings[number], box)

    def _exchange(self, shards: LocalShards, peers: Peers | None) -> None:
        """Merge the scales of cut blocks and the values of cut words, among pieces and ranks."""
        bits(self._words).fill_(UNKNOWN ^ _VALUE_MASK)
        for number, source, target, words in self._fragments:
            region = self._regions[number]
            words[target] = region.values(shards.pieces)[source].to(region.weight.wire)
        own = [bits(self._buffers[key])[places].cpu().int() for key, places in self._cut.items()]
        own.append(bits(self._words) ^ _VALUE_MASK)
        *scales, words = self.maxima.merged(torch.cat(own), peers).split(list(map(len, own)))
        for (key, places), merged in zip(self._cut.items(), scales, strict=True):
            buffer = bits(self._buffers[key])
            buffer[places] = merged.to(buffer)
        bits(self._words).copy_(words ^ _VALUE_MASK)
        for copy in self._word_copies:
            copy()

    def _place_scales(self, pieces: Sequence[Piece], fuse: bool) -> list[tuple[str, Cells]]:
        """Give each region its table of scales. Return the cut blocks, in the order of `_cut`."""
        sizes: Counter[_Buffer] = Counter()
        placed = []
        for region in self._regions:
            key = pieces[region.piece].tensor.device, region.weight.scheme.rule
            blocks = cuts.blocks_of(key[1], region.weight.shape, region.box)
            placed.append((key, sizes[key], blocks))
            sizes[key] += blocks.touched.volume
        for (device, rule), size in sizes.items():
            self._buffers[device, rule] = torch.empty(size, dtype=rule.scales_dtype, device=device)
        cut: dict[_Buffer, list[tuple[str, int, cuts.Blocks]]] = {}
        for number, (key, start, blocks) in enumerate(placed):
            _, weight, box, _ = self._regions[number]
            table = self._buffers[key][start : start + blocks.touched.volume].view(
                blocks.touched.shape
            )
            factor = self._globals.factors, self._globals.number(weight)
            self._encodings.append(Encoding(key[1], weight.wire, box, table, *factor))
            fused = fuse and (key[1], weight.wire) == _FUSED
            self._measured += ((number, each) for each in (blocks.margins if fused else [box]))
            if blocks.margins:
                cut.setdefault(key, []).append((weight.name, start, blocks))
            if (owned := blocks.owned).volume:
                scales = table[owned.within(blocks.touched)]
                if weight.scheme.folded:
                    owned, scales = Box(owned.offset[:-1], owned.shape[:-1]), scales[..., 0]
                self._outputs.append(
                    _Output(Piece(weight.name + weight.scheme.scales, owned, scales))
                )
        for key, each in cut.items():
            places = np.concatenate([start + blocks.places for _, start, blocks in each])
            self._cut[key] = torch.from_numpy(places).to(key[0])
        return [(name, blocks.cells) for each in cut.values() for name, _, blocks in each]

    def _place_codes(self, fuse: bool) -> list[tuple[str, Cells]]:
        """List the pieces of codes. Return the cut words, in the order of `_words`."""
        cut: list[tuple[int, Box, Box, Cells]] = []
        for number, (region, encoding) in enumerate(
            zip(self._regions, self._encodings, strict=True)
        ):
            (_, weight, whole, _), rule = region, encoding.rule
            name = weight.name + weight.scheme.codes
            for start, stop in runs(whole.offset[-1], whole.end[-1], rule.word):
                box = cuts.columns(whole, start, stop)
                if stop - start < rule.word:
                    cut.append((number, box, *cuts.words_of(rule.word, weight.shape, box)))
                elif fuse and (rule, weight.wire) == _FUSED:
                    self._outputs.append(
                        _Output(Piece(name, box, _NOTHING, encoding.scales), region)
                    )
                else:
                    own, part = (
                        (encoding, ())
                        if box == whole
                        else (encoding.within(box), box.within(whole))
                    )
                    self._outputs.append(
                        _Output(Piece(name, packed(rule, box), _NOTHING, None, own), region, part)
                    )
        sizes = [words.volume for _, _, words, _ in cut]
        self._words = torch.empty(sum(sizes), dtype=torch.float32, device="cpu")
        # Codes are made on the device of their scales, so these bring words to a GPU.
        self._word_copies: list[partial[Tensor]] = []
        for (number, box, words, _), flat in zip(
            cut, self._words.split(sizes) if cut else (), strict=True
        ):
            region, encoding, values = (
                self._regions[number],
                self._encodings[number],
                flat.view(words.shape),
            )
            self._fragments.append(
                _Fragment(number, box.within(region.box), box.within(words), values)
            )
            if box.offset == words.offset:
                if (there := values.to(encoding.scales.device)) is not values:
                    self._word_copies.append(partial(there.copy_, values))
                name, codes = (
                    region.weight.name + region.weight.scheme.codes,
                    packed(encoding.rule, words),
                )
                self._outputs.append(
                    _Output(Piece(name, codes, there, None, encoding.within(words)))
                )
        return [
            (f"{self._regions[number].weight.name}'s values", cells) for number, _, _, cells in cut
        ]

    def _add_others(self, pieces: Sequence[Piece]) -> None:
        """List the pieces that stay as they are, and the small tensors beside each weight."""
        contents = self.contents
        for number, (name, box, *_) in enumerate(pieces):
            if name in contents.plain:
                self._outputs.append(_Output(Piece(contents.plain[name], box, _NOTHING), number))
            if any(box.offset):
                continue
            small = dict(contents.constants.get(name, {}))
            for weight in contents.weights.get(name, ()):
                if ending := weight.scheme.global_scale:
                    shape = contents.catalog.tensors[weight.name + ending].shape
                    small[weight.name + ending] = self._globals.published[
                        self._globals.number(weight)
                    ].view(shape)
            self._outputs += (
                _Output(Piece(key, Box.whole(t.shape), t)) for key, t in small.items()
            )


_NOTHING = torch.empty(0, device="cpu")


def _geometry(pieces: Sequence[Piece]) -> list[tuple[str, Box, torch.device]]:
    return [(piece.name, piece.box, piece.tensor.device) for piece in pieces]


def _regions(number: int, weight: Weight, box: Box) -> Iterator[_Region]:
    if not weight.scheme.folded:
        yield _Region(number, weight, box, None)
        return
    (*lead, first, row), (*counts, inputs, rows), group = *box, weight.shape[-1]
    for start, stop in runs(first, first + inputs, group):
        size = stop - start
        shape = (*counts, rows, max(size // group, 1), min(size, group))
        folded = Box((*lead, row, *divmod(start, group)), shape)
        yield _Region(number, weight, folded, slice(start - first, stop - first))
