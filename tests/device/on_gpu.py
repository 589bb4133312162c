"""`make test-gpu`: the benchmark and the device tests on a real GPU, with no network.

It installs into a temporary folder, and prints each line as it comes.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress

from tests.device.wheels import FOLDER, ROOT

SECONDS = 570
DESCRIBE = """
import torch, triton
print(torch.cuda.get_device_name(), "| torch", torch.__version__, "| Triton", triton.__version__)
"""
BENCH = ["-m", "kuberefit", "bench", "--device=cuda", "--megabytes=8000", "--rounds=3"]
TESTS = ["-m", "pytest", "--verbose", "--tb=short", "--timeout=120", "--maxfail=3"]
KERNELS = [f"tests/device/test_{name}.py" for name in ("kernels", "block_fp8", "maps")]
# Each one's arguments to Python, and the most seconds that it may take. The first tell the most.
STEPS = {
    "sparse": ([*BENCH, "--changed=0.5"], 200),
    "kernels": ([*TESTS, *KERNELS], 240),
    "dense": (BENCH, 200),
    "refits": ([*TESTS, "tests/device", *(f"--ignore={each}" for each in KERNELS)], SECONDS),
}
# After any of these warnings, a benchmark would time something else than it says.
FALL_BACKS = re.compile("do not run on|take sendrecv|through sendrecv|unpinned|through host memory")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(STEPS)}; by default, all")
    chosen = parser.parse_args().steps or STEPS
    if unknown := set(chosen) - set(STEPS):
        parser.error(f"there is no step {unknown.pop()}")
    if not (wheels := sorted(FOLDER.glob("*.whl"))):
        sys.exit(f"Run `make gpu-wheels` where there is a network, and bring {FOLDER.name} along.")
    deadline, outcomes = time.monotonic() + SECONDS, {}
    with tempfile.TemporaryDirectory() as site:
        variables = {"KUBEREFIT_TEST_DEVICE": "cuda", **os.environ, "PYTHONPATH": site}
        install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        install += [f"--find-links={FOLDER}", f"--target={site}", *wheels, ROOT]
        setup = {"install": (install, 120), "machine": (["-c", DESCRIBE], 60)}
        for name, (arguments, limit) in (setup | {name: STEPS[name] for name in chosen}).items():
            print(f"== {name}", flush=True)
            began = time.monotonic()
            outcomes[name] = run(arguments, min(limit, deadline - began), variables)
            print(f"== {name}: {outcomes[name]}, in {time.monotonic() - began:.0f} s", flush=True)
            if outcomes[name] != "passed" and name in setup:
                break
    print("==", ", ".join(f"{name} {outcome}" for name, outcome in outcomes.items()))
    sys.exit(set(outcomes.values()) != {"passed"})


def run(arguments, seconds, variables):
    """Run Python and show its output. A benchmark is ended as soon as it falls back."""

    def end(why):
        reasons.append(why)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    command, reasons = [sys.executable, "-u", *arguments], []
    output = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=variables, process_group=0, **output) as process:
        timer = threading.Timer(seconds, end, ["RAN OUT OF TIME"])
        timer.start()
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                if "bench" in arguments and FALL_BACKS.search(line):
                    end("FELL BACK")
            code = process.wait()
        finally:
            timer.cancel()
            end("")
    return reasons[0] or ("FAILED" if code else "passed")


if __name__ == "__main__":
    main()
