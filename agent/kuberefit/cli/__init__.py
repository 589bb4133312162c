"""The `kuberefit` program.

Each command is the function `command` in the module of its name. Those modules import anything
heavy inside the function, so that `--help` and the light commands start at once.
"""

import ctypes
import importlib
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import typer

from kuberefit.cli import library
from kuberefit.errors import RefitError
from kuberefit.net.address import TOKEN_IN_ADDRESS, redacted

COMMANDS = (
    *("demo", "plan", "bench", "status", "doctor", "push", "remove", "export"),
    *("store", "agent", "rendezvous", "operator"),
)
EXTRAS = {
    "huggingface_hub": "agent",
    "kopf": "operator",
    "kubernetes": "agent",
    "nixl": "agent",
    "safetensors": "agent",
    "torch": "agent",
    "transformers": "demo",
}


def main() -> None:
    _hide_tokens_from_ps()
    _refuse_misplaced_addresses()
    app = typer.Typer(
        help="Move weights from a sharded trainer into running inference engines.",
        epilog="Example: kuberefit demo",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in COMMANDS:
        app.command(name)(importlib.import_module(f"kuberefit.cli.{name}").command)
    app.command("library", hidden=True)(library.command)
    try:
        app()
    except RefitError as error:
        sys.exit(redacted(f"{type(error).__name__}: {error}"))
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        sys.exit(
            f"This command needs {error.name}. Install kuberefit's {EXTRAS[error.name]} extra."
        )


def _hide_tokens_from_ps() -> None:
    """Overwrite the tokens in the command line that other users can list. Python has a copy."""
    with suppress(OSError):
        line = Path("/proc/self/cmdline").read_bytes().decode("latin-1")
        # The 48th field says where that line lies in this process's memory. A sandbox may give 0.
        start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45])
        for found in TOKEN_IN_ADDRESS.finditer(line) if start else ():
            ctypes.memset(start + found.start(1), ord("*"), len(found[1]))


def _refuse_misplaced_addresses() -> None:
    """Exit if an address is given as anything else, since errors and file names would repeat it."""
    for before, argument in pairwise(sys.argv):
        in_place = before == "--rendezvous" or argument.startswith("--rendezvous=")
        if TOKEN_IN_ADDRESS.search(argument) and not in_place:
            print(
                "Error: An address goes in $KUBEREFIT_RENDEZVOUS, or after --rendezvous.",
                file=sys.stderr,
            )
            sys.exit(2)
