"""Copies this installation into a volume, from which an engine's container imports it.

The webhook runs this in the sidecar's image. An operator also serves jobs of earlier releases, so
the command and the folders that it makes must stay as they are:

    first/   for the engine's PYTHONPATH: kuberefit, and the hook that sitecustomize.py describes
    last/    a folder for each package that a rank needs and an image may lack
    shell/   `sh` with its libraries and its `loader`, to run in an image that may have no shell
"""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

import kuberefit

# What a rank with a sidecar imports, besides torch and NumPy. By module, its distribution.
NEEDED = {"google.protobuf": "protobuf", "packaging": "packaging", "xxhash": "xxhash"}


def command(folder: Annotated[Path, typer.Argument(help="The volume to fill.")]) -> None:
    """Copy the library for an engine's container. The webhook adds a container that runs this."""
    _copy_kuberefit(folder / "first")
    for module, name in NEEDED.items():
        _copy_distribution(name, folder / "last" / module)
    _copy_shell(folder / "shell")


def _copy_kuberefit(folder: Path) -> None:
    package = Path(kuberefit.__file__).parent
    for file in filter(Path.is_file, package.rglob("*")):
        _copy(file, folder / file.relative_to(package.parent))
    _copy(Path(__file__).with_name("sitecustomize.py"), folder / "sitecustomize.py")
    # Engines find their plugins through this.
    installed = metadata.distribution("kuberefit")
    record = folder / f"kuberefit-{installed.version}.dist-info"
    record.mkdir(exist_ok=True)
    heading = f"Metadata-Version: 2.1\nName: kuberefit\nVersion: {installed.version}\n"
    (record / "METADATA").write_text(heading)
    (record / "entry_points.txt").write_text(installed.read_text("entry_points.txt") or "")


def _copy_distribution(name: str, folder: Path) -> None:
    for file in metadata.files(name) or ():
        source = Path(file.locate())
        # The image has an extension's builds for other Pythons beside it.
        pattern = f"{file.name.partition('.')[0]}.*so" if file.suffix == ".so" else file.name
        for each in source.parent.glob(pattern):
            _copy(each, folder / file.parent / each.name)


def _copy_shell(folder: Path) -> None:
    listing = subprocess.run(["ldd", "/bin/sh"], capture_output=True, text=True, check=True).stdout
    files = {"sh": "/bin/sh"}
    # Each library is listed as "name => path", and the loader by its path alone.
    for name, path in re.findall(r"^\s*(?:(\S+) => )?(/\S+)", listing, re.MULTILINE):
        files[name or "loader"] = path
    for name, path in files.items():
        _copy(Path(path), folder / name)
        (folder / name).chmod(0o755)


def _copy(source: Path, target: Path) -> None:
    """Copy a file with its time, by which Python knows that its bytecode is current."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    times = source.stat()
    os.utime(target, ns=(times.st_atime_ns, times.st_mtime_ns))
