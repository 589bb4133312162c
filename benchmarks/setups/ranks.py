"""One rank of a real engine, which times its own installs. It runs in that engine's environment."""

import ctypes
import gc
import os
import time
from importlib import import_module

import numpy as np
import torch
from safetensors.torch import load_file

from kuberefit import kernels
from kuberefit.tiles.arena import THREADS
from tests.real_engines.ranks import serve

ENGINE = os.environ["KUBEREFIT_BENCH_ENGINE"]
Rank = getattr(import_module(f"tests.real_engines.{ENGINE}_rank"), f"{ENGINE.title()}Rank")
TILE_BYTES = 2 << 20


def _seconds(call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


class TimedRank(Rank):
    def timed_update(self, version: int) -> float:
        return _seconds(lambda: self.update(version))

    def digest_pass(self, nbytes: int) -> float:
        """Time a digest, on the threads of an install, of as much memory as the weights take.

        That is the bytes that the rank needs, or more if the engine pads them. It is in no cache,
        and comes from torch as the weights do, since NumPy would ask for huge pages.
        """
        nbytes = max(nbytes, sum(parameter.nbytes for parameter in self.model.parameters()))
        if len(vars(self).get("_memory", ())) != nbytes:
            self._memory = torch.ones(nbytes, dtype=torch.uint8)
        starts = np.arange(0, nbytes, TILE_BYTES)
        sizes = np.minimum(nbytes - starts, TILE_BYTES)
        tiles = kernels.Tiles.dense(self._memory.data_ptr() + starts, sizes, np.ones_like(sizes))
        return _seconds(lambda: kernels.digest(tiles, THREADS))

    def plain_copy(self) -> float:
        """Time a copy of the rank's parameters, one by one, into memory that is mapped already."""
        pairs = [(p.data.clone(), p.data) for p in self.model.parameters()]
        return _seconds(lambda: [to.copy_(parameter) for to, parameter in pairs])

    def map_bytes(self) -> int:
        return self.engine._ranks[""]._installer.map_bytes + self.engine.shadow_bytes

    def own_reload(self, folder: str) -> float:
        """Time the engine's own reload of whole tensors, which are in memory."""
        tensors = [(n, t.clone()) for n, t in load_file(f"{folder}/model.safetensors").items()]

        def reload() -> None:
            with torch.no_grad(), self.engine.reloading():
                self.engine.loader(self.model)(tensors)

        return _seconds(reload)

    def forget(self) -> None:
        """Give the memory back. A model is in reference cycles, and malloc keeps what is freed."""
        self.stop()
        self.model, self._memory = None, ()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)


if __name__ == "__main__":
    serve(TimedRank)
