"""`make test-gpu`: the device tests and the benchmark on a real GPU, with no network.

It installs into a temporary folder, and prints one report. Progress goes to stderr.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time

from tests.device.wheels import FOLDER, ROOT

DEADLINE = time.monotonic() + 570
DESCRIBE = """
import torch, triton
print(torch.cuda.get_device_name(), "| torch", torch.__version__, "| Triton", triton.__version__)
"""
BENCH = ["-m", "kuberefit", "bench", "--device=cuda", "--megabytes=8000", "--rounds=3"]
# Each one's arguments to Python, and the most seconds that it may take.
STEPS = {
    "Machine": (["-c", DESCRIBE], 60),
    "Tests": (["-m", "pytest", "-q", "--tb=short", "--timeout=120", "tests/device"], 300),
    "Benchmark, 0.5% changed": ([*BENCH, "--changed=0.5"], 200),
    "Benchmark, all changed": (BENCH, 200),
}


def main():
    wheels = sorted(FOLDER.glob("*.whl"))
    if not wheels:
        sys.exit(f"Run `make gpu-wheels` where there is a network, and bring {FOLDER.name} along.")
    with tempfile.TemporaryDirectory() as site:
        variables = {"KUBEREFIT_TEST_DEVICE": "cuda", **os.environ, "PYTHONPATH": site}
        install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        install += [f"--find-links={FOLDER}", f"--target={site}", *wheels, ROOT]
        sections = []
        for title, (arguments, limit) in {"Install": (install, 120), **STEPS}.items():
            print(f"{title}...", file=sys.stderr, flush=True)
            sections.append((title, *run(arguments, limit, variables)))
            if sections[-1][1] != "passed" and title in ("Install", "Machine"):
                break
    for title, outcome, seconds, output in sections:
        print(f"== {title}: {outcome}, in {seconds:.0f} s\n{output}")
    sys.exit(any(outcome != "passed" for _, outcome, _, _ in sections))


def run(arguments, limit, variables):
    began = time.monotonic()
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=max(min(limit, DEADLINE - began), 0))
            outcome = "FAILED" if process.returncode else "passed"
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGKILL)
            output, outcome = process.communicate()[0], "STOPPED"
    return outcome, time.monotonic() - began, output


if __name__ == "__main__":
    main()
