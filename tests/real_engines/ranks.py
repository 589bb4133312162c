"""Processes in another environment whose methods a test calls on all ranks at once."""

import os
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 400
NEWEST = {"vllm": "0.35.0", "sglang": "1.0.1"}

ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT}:{ROOT / 'agent'}:{Path(__file__).with_name('kernels')}",
    # A stock engine must give its users no warning of stale buffers.
    "PYTHONWARNINGS": "error:Refits leave",
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_CI_ENV": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}


def release(engine):
    """The one that this run of the tests is about."""
    return os.environ.get(f"KUBEREFIT_TEST_{engine.upper()}") or NEWEST[engine]


def python(engine):
    return str(ROOT / ".tools" / f"{engine}-{release(engine)}" / "bin" / "python")


class Ranks:
    def __init__(self, interpreter, module, size, folder, **environment):
        """A `module` with no package is one of this folder's."""
        self._pipes, self._processes = [], []
        module = module if "." in module else f"{__package__}.{module}"
        for rank in range(size):
            ours, theirs = Pipe()
            arguments = [theirs.fileno(), rank, size, f"file://{folder}/{module}.store"]
            self._pipes.append(ours)
            self._processes.append(
                subprocess.Popen(
                    [interpreter, "-m", module, *map(str, arguments)],
                    env=os.environ | ENVIRONMENT | environment,
                    pass_fds=[theirs.fileno()],
                )
            )
            theirs.close()

    def __getattr__(self, method):
        def call(*args, **kwargs):
            for pipe in self._pipes:
                pipe.send((method, args, kwargs))
            answers = [
                pipe.recv() if pipe.poll(PATIENCE) else ("No answer", 0) for pipe in self._pipes
            ]
            for error, _ in answers:
                if error:
                    raise RuntimeError(error)
            return [result for _, result in answers]

        return call

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()


def serve(make):
    descriptor, rank, size = map(int, sys.argv[1:4])
    pipe = Connection(descriptor)
    target = make(rank, size, sys.argv[4])
    while True:
        method, args, kwargs = pipe.recv()
        try:
            pipe.send(("", getattr(target, method)(*args, **kwargs)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
