import json
from pathlib import Path
from types import SimpleNamespace

import triton.language as tl
from vllm.v1.worker.gpu.sample import gumbel

from tests.real_engines import vllm_kernels
from tests.real_engines.engine_rank import parameter_digests

# Triton's interpreter has no libdevice, which sampling calls.
gumbel.tldevice = SimpleNamespace(log1p=lambda x: tl.log(1 + x))


class Worker(vllm_kernels.Worker):
    def write_digests(self, folder):
        found = parameter_digests(self.model_runner.get_model())
        Path(folder, f"digests-{self.rank}.json").write_text(json.dumps(found))
