"""`kuberefit bench`: times refits on this machine, beside the usual methods and bare copies."""

import json
import signal
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer


class TransportChoice(StrEnum):
    """The choices of --transport."""

    AUTO = "auto"
    NIXL = "nixl"
    SENDRECV = "sendrecv"


class Device(StrEnum):
    """The choices of --device."""

    CPU = "cpu"
    CUDA = "cuda"
    XPU = "xpu"


def _percent(value: float) -> float:
    # typer's own min and max let NaN through.
    if not 0 <= value <= 100:
        raise typer.BadParameter(f"{value} is not a percentage from 0 to 100.")
    return value


def command(
    megabytes: Annotated[int, typer.Option(min=1, max=10**7, help="The model's size.")] = 618,
    changed: Annotated[
        float,
        typer.Option(
            metavar="PERCENT", callback=_percent, help="The share of elements that a step changes."
        ),
    ] = 100,
    rounds: Annotated[int, typer.Option(min=1, help="Refits to take the median of.")] = 5,
    transport: Annotated[
        TransportChoice, typer.Option(help="For kuberefit's reads.")
    ] = TransportChoice.AUTO,
    device: Annotated[Device, typer.Option(help="Where the weights are.")] = Device.CPU,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Measure refits in this machine's host memory or on its first GPU, beside the baselines.

    Two trainer ranks change a Llama-shaped model, and an engine of two tensor-parallel ranks takes
    each version. The engine's weights are checked after every method.

    Example: kuberefit bench --megabytes 100 --changed 0.5 --json
    """
    from rich.console import Console
    from rich.table import Table

    # So that its sidecars and files go with it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Console(stderr=True).status("Starting four ranks") as status:
        from kuberefit.cli.bench import rounds as timing
        from kuberefit.cli.bench import suite
        from kuberefit.cli.bench.workload import Workload

        on_gpu = device is not Device.CPU
        workload = Workload.of(megabytes, changed, f"{device}:0" if on_gpu else "cpu")
        if on_gpu:
            suite.check_device(workload.device)
        suite.require_room(workload)
        with timing.local_ranks(workload) as ranks:
            if on_gpu:
                results = suite.measure_on_gpu(transport.value, ranks, rounds, status.update)
            else:
                chosen = suite.methods(transport.value)
                results = timing.take_turns(chosen, ranks, rounds, status.update)
    if as_json:
        methods = {name: asdict(sample) for name, sample in results.items()}
        report = {
            "model_bytes": workload.nbytes,
            "changed_percent": changed,
            "rounds": rounds,
            "methods": methods,
        }
        print(json.dumps(report, indent=2))
        return
    print(f"{workload.nbytes / 1e6:,.0f} MB, {changed:g}% changed, medians of {rounds}.")
    print("Total runs until the last engine rank has the weights. Only kuberefit verifies them.")
    ratios = [suite.ratios(results)] if on_gpu else []
    for headings, *rows in [*suite.tables(results), *ratios]:
        table = Table(*headings, box=None, pad_edge=False)
        for column in table.columns[1:]:
            column.justify = "right"
        for row in rows:
            table.add_row(*row)
        Console().print("", table)
