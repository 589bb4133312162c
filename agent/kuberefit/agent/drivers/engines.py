"""The drivers by which a sidecar pauses an engine, has it install a version and resumes it."""

from kuberefit.agent.drivers.sglang import Sglang
from kuberefit.agent.drivers.trtllm import Trtllm
from kuberefit.agent.drivers.vllm import Vllm
from kuberefit.agent.jobs import Driver
from kuberefit.errors import RefitError


def make(engine: str, control: str) -> Driver:
    drivers: dict[str, type[Vllm | Sglang | Trtllm]] = {
        "vllm": Vllm,
        "sglang": Sglang,
        "trtllm": Trtllm,
    }
    if engine not in drivers:
        raise RefitError(f"There is no driver for {engine!r}, only for {', '.join(drivers)}.")
    return drivers[engine](control)
