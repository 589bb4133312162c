"""An engine that pads and shuffles its weights, and a recipe that knows its maps."""

from functools import partial, reduce

import numpy as np
import torch

from kuberefit.inference.capture import capture
from kuberefit.inference.capture.recipe import Routed
from kuberefit.inference.layouts.maps import Mapped
from kuberefit.inference.rank import EngineRank
from kuberefit.tiles.boxes import Box
from tests.refit.rig import WAIT
from tests.support.maps import noise, random_map, rearranged

# For each tensor: the dtype, the nibbles that stay together, whether it is padded and recoded.
KINDS = {
    "rows": (torch.bfloat16, 32, False, False),
    "bytes": (torch.uint8, 2, True, True),
    "nibbles": (torch.int32, 1, True, False),
    "widened": (torch.bfloat16, 8, True, False),
}


class Weights:
    """Publishes versions, each with a share of the last one's elements changed."""

    def __init__(self, job, shape, **options):
        self._random, self.version = np.random.default_rng(0), 0
        self.full = {name: self._draw(name, shape) for name in KINDS}
        self.publisher = job.publisher(self.full, **options)

    def _draw(self, name, shape):
        dtype = KINDS[name][0]
        codes = noise(self._random, shape, torch.uint8 if dtype.is_floating_point else dtype)
        return codes.to(dtype)

    def step(self, share=0.005):
        for name, full in self.full.items():
            changed = torch.from_numpy(self._random.random(full.shape) < share)
            full.copy_(torch.where(changed, self._draw(name, full.shape), full))
        self.version += 1
        self.publisher.publish(self.version)
        return self.version


class Shuffling(Routed):
    """Takes the first half of each tensor's columns. A module that is not trusted is fetched."""

    unused = unplaced = ()

    def __init__(self, job, shape, device="cpu", wrong=(), **options):
        random = np.random.default_rng(1)
        self._box = Box((0,) * len(shape), (*shape[:-1], shape[-1] // 2))
        self._twin = torch.nn.ParameterDict()
        self.maps, self.live, self._believed = {}, {}, {}
        for name, (dtype, *how) in KINDS.items():
            like = torch.zeros(self._box.shape, dtype=torch.float32 if name == "widened" else dtype)
            self._twin[name] = torch.nn.Parameter(like, requires_grad=False)
            self.maps[name], nbytes = random_map(random, like.shape, like.itemsize, *how)
            self.live[name] = torch.zeros(nbytes, dtype=torch.uint8).to(device)
            layout = self._believed[name] = self.maps[name]
            if name in wrong:
                self._believed[name] = type(layout)(
                    (layout.axes[0][::-1], *layout.axes[1:]), layout.values
                )
        self.trusted, self.reloaded, self._warm = set(), [], {}
        options = {"rendezvous": job.address, "transport": "memory"} | options
        self.rank = EngineRank(self._capture, devices=lambda: {torch.device(device)}, **options)
        job.callback(self.rank.close)

    def update(self, weights, share=0.005):
        weights.step(share)
        return self.take(weights)

    def take(self, weights):
        report = self.rank.update(weights.version, WAIT)
        for name, full in weights.full.items():
            own = full[..., : self._box.shape[-1]].to(self._twin[name].dtype)
            assert torch.equal(self.live[name].cpu(), self._repacked(name, own)), name
        return report

    def damage(self, name, padding=False):
        """Flips a bit of one weight, or of the padding."""
        live, used = self.live[name].cpu(), reduce(np.add.outer, self.maps[name].axes).ravel()
        place = int(np.setdiff1d(np.arange(2 * len(live)), used)[0] if padding else used[99])
        live[place // 2] ^= 1 << place % 2 * 4
        self.live[name].copy_(live)

    def _repacked(self, name, parameter):
        return rearranged(parameter, self.maps[name], len(self.live[name]))

    def _capture(self, catalog):
        def load(pairs):
            for name, full in pairs:
                self._twin[name].data.copy_(full[..., : self._box.shape[-1]])

        self._recipe = capture(self._twin, load, catalog)
        self.needs, self.needed_bytes = self._recipe.needs, self._recipe.needed_bytes
        return self

    def stale(self):
        return False

    spot_check_stale = check = stale

    def prove(self, fetch):
        pass

    def copies(self, name, box, data):
        return []

    def install(self, copy, fetch, trusted=frozenset()):
        self.reloaded = sorted(KINDS.keys() - trusted)
        copy()
        self.why_fetched = f"{', '.join(self.reloaded)} took the engine's own path"
        for name in self.reloaded:
            live = self.live[name]
            parameter = torch.empty(self._box.shape, dtype=KINDS[name][0], device=live.device)
            fetch(name, self._box, parameter)
            live.copy_(self._repacked(name, parameter.cpu().to(self._twin[name].dtype)))

    def route(self, intact):
        trusted = frozenset(self.trusted)
        return (
            self._warm.setdefault(trusted, _Mapping(self, trusted)) if intact and trusted else self
        )

    def to_verify(self):
        return _Mapping(self, self.reloaded) if self.reloaded else None

    def verified(self, matched, differing):
        self.trusted = (self.trusted | matched) - differing

    def damaged(self, owners):
        self.reloaded += owners

    def through_maps(self, name, box, data):
        like = torch.empty_like(self._twin[name], device="meta")
        destination = partial(Mapped, map=self._believed[name], live=self.live[name], owner=name)
        return [
            (destination(like.as_strided(to.shape, to.stride(), to.storage_offset())), source)
            for to, source in self._recipe.copies(name, box, data)
        ]


class _Mapping:
    def __init__(self, engine, names):
        self.needs = {name: engine.needs[name] for name in names}
        self.copies = lambda name, *part: engine.through_maps(name, *part) if name in names else []
        self.prove, self.install = engine.prove, partial(engine.install, trusted=names)
