"""Stands in for a stock image, which has no kuberefit, and for the kubelet that injects it."""

import os
import re
import subprocess
import sys
from pathlib import Path

from kuberefit_operator import library

# kuberefit, and those of its dependencies that vLLM does not ask for itself.
NOT_IN_VLLM = "kuberefit|xxhash|grpc|nixl"
# A bare engine has torch and NumPy, and none of the others.
NOT_IN_TORCH = (
    f"{NOT_IN_VLLM}|google|protobuf|packaging|cryptography|prometheus|yaml|jsonschema|rich|typer"
    "|kubernetes|safetensors|huggingface|transformers"
)


def link_packages(environment: Path, folder: Path, without: str) -> Path:
    """Fill a folder with links to an environment's packages, but for those whose names match."""
    folder.mkdir(parents=True)
    for each in environment.glob("lib/python*/site-packages/*"):
        if not re.match(f"(__editable___?\\.?)?({without})", each.name):
            (folder / each.name).symlink_to(each.resolve())
    return folder


def new_python(folder: Path) -> tuple[Path, Path]:
    """Return an interpreter with no packages, and the folder in which it looks for them."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin/python", next(folder.glob("lib/python*/site-packages"))


def fill_volume(volume: Path) -> Path:
    subprocess.run([sys.executable, "-m", "kuberefit", "library", volume], check=True)
    return volume


def injected(volume: Path, **image: str) -> dict[str, str]:
    """Run the webhook's recorder under an image's variables, and return the engine's variables."""

    def here(text):
        return text.replace(library.VOLUME["mountPath"], str(volume))

    variable, recorder = library.python_path({}, 0)
    command = map(here, [*recorder["command"], *recorder["args"]])
    subprocess.run(list(command), env=image, check=True)
    return {"PATH": os.defpath, **image, "PYTHONPATH": here(variable["value"])}
