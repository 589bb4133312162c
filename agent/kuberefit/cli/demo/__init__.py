"""`kuberefit demo`: a real model trained and refitted on this machine."""

import importlib.util
from typing import Annotated

import typer

from kuberefit.store.checkpoints import read_config


def command(
    model: Annotated[
        str, typer.Option(help="A causal language model: a hub name or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Train on two FSDP2 ranks and refit a bf16 and an FP8 engine, with no cluster or GPU.

    Exits with an error if an engine's weights differ from the trainer's.

    Example: kuberefit demo --model openai-community/gpt2
    """
    for needed in ("transformers", "torch", "nixl"):
        if importlib.util.find_spec(needed) is None:
            raise ModuleNotFoundError(name=needed)
    read_config(model)

    from kuberefit.cli.demo import steps

    steps.run(model)
