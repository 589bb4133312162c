"""The `kuberefit` program.

Each command is the function `command` in the module of its name. Those modules import anything
heavy inside the function, so that `--help` and the light commands start at once.
"""

import importlib
import sys

import typer

from kuberefit.errors import RefitError

COMMANDS = (
    *("demo", "plan", "bench", "status", "doctor", "push", "export"),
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
    try:
        app()
    except RefitError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        sys.exit(
            f"This command needs {error.name}. Install kuberefit's {EXTRAS[error.name]} extra."
        )
