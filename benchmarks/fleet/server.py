"""`kuberefit rendezvous` in a process of its own, with a timer on its loop that reports stalls.

It is run by its path, so that it imports nothing that the command does not.
"""

import asyncio
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from kuberefit.net.address import Address

PROBE_SECONDS = 0.02


class Server:
    """What can be measured of the process from outside."""

    def __init__(self, pid: int, folder: Path) -> None:
        self._proc, self._folder = Path(f"/proc/{pid}"), folder

    @property
    def address(self) -> Address:
        return Address.parse((self._folder / "address").read_text())

    @property
    def cpu_seconds(self) -> float:
        ticks = (self._proc / "stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    @property
    def peak_mib(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", (self._proc / "status").read_text())[0]) / 1024

    @property
    def longest_stall(self) -> float:
        return max(map(float, (self._folder / "stalls").read_text().split()), default=0.0)


@contextmanager
def serving() -> Iterator[Server]:
    with TemporaryDirectory() as name, (Path(name) / "stalls").open("w") as stalls:
        address = Path(name) / "address"
        command = [sys.executable, "-P", __file__, "rendezvous", "--managed", "--address-file"]
        with subprocess.Popen([*command, address], stdout=stalls) as process:
            try:
                while not address.exists():
                    if process.poll() is not None:
                        raise RuntimeError("The rendezvous did not start.")
                    time.sleep(0.05)
                yield Server(process.pid, Path(name))
            finally:
                process.terminate()


def _run_command() -> None:
    from kuberefit.cli import main
    from kuberefit.rendezvous.service import Service

    async def report_stalls() -> None:
        longest = 0.0
        while True:
            due = time.monotonic() + PROBE_SECONDS
            await asyncio.sleep(PROBE_SECONDS)
            if (late := time.monotonic() - due) > longest:
                print(longest := late, flush=True)

    async def run_timers(service: Service) -> None:
        await asyncio.gather(timers(service), report_stalls())

    timers, Service.run_timers = Service.run_timers, run_timers
    main()


if __name__ == "__main__":
    _run_command()
