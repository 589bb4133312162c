"""Builds the real Dockerfile with no registry.

A Debian root file system stands in for the Python base image, and pip finds wheels in a folder.
A second one, with a compiler, builds the wheel.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from tests.cluster import debian
from tests.support.programs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
VERSION = PROJECT["project"]["version"]
TARGETS = ("operator", "agent", "examples")
# The release that the tests upgrade from, and its commit.
OLD_VERSION, OLD_COMMIT = "0.2.0", "9c0c79b"
BASE = "localhost/base:test"
BUILDER = "localhost/builder:test"
PAUSE = "localhost/pause:test"
# Stands in for an engine's stock image. Its packages come from a volume.
STOCK = "localhost/stock:test"
# The images that are the base with one setting.
SMALL = {PAUSE: '--entrypoint=["sleep", "infinity"]', STOCK: "--env=PYTHONPATH=/packages"}

FOLDER = debian.WORK / "images"
# For each image that the Dockerfile starts from, its root file system and the packages in it.
ROOTS = {
    BASE: (FOLDER / "rootfs.tar", "python3-venv,libstdc++6"),
    BUILDER: (FOLDER / "builder-rootfs.tar", "python3-venv,python3-dev,gcc,libc6-dev"),
}
WHEELS = FOLDER / "wheels"
OLD_SOURCE = FOLDER / OLD_VERSION
# Each image's source, target and tag.
IMAGES = [
    *((ROOT, target, VERSION) for target in TARGETS),
    *((OLD_SOURCE, target, OLD_VERSION) for target in TARGETS),
]


def build() -> list[Path]:
    """Archives of each of SMALL and of IMAGES."""
    progress("Unpacking the container tools")
    debian.unpack()
    (FOLDER / "tmp").mkdir(parents=True, exist_ok=True)
    for rootfs, packages in ROOTS.values():
        progress(f"Making {rootfs.name}")
        _bootstrap(rootfs, packages)
    progress("Downloading wheels")
    check_out_the_old_release()
    _download_wheels()
    # buildah writes to /run, /var/lib and /etc, so it gets mounts of its own, and no network.
    unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    subprocess.run(
        [*unshare, sys.executable, "-m", __name__],
        cwd=ROOT,
        env=debian.environment() | {"TMPDIR": str(FOLDER / "tmp")},
        check=True,
    )
    small = [archive_of(name, "test") for name in ("pause", "stock")]
    return [*small, *(archive_of(target, tag) for _, target, tag in IMAGES)]


def progress(step: str) -> None:
    print(time.strftime("%T"), step, flush=True)


def archive_of(name: str, tag: str) -> Path:
    return FOLDER / f"{name}-{tag}.tar"


def check_out_the_old_release() -> None:
    if not OLD_SOURCE.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        files = subprocess.check_output(["git", "archive", OLD_COMMIT], cwd=ROOT)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            (partial := Path(folder) / "source").mkdir()
            subprocess.run(["tar", "--extract", "--directory", partial], input=files, check=True)
            partial.rename(OLD_SOURCE)


def _bootstrap(rootfs: Path, packages: str) -> None:
    if rootfs.exists():
        return
    partial = FOLDER / "partial.tar"
    options = ["--quiet", "--mode=root", "--variant=essential", f"--include={packages}"]
    options += [f"--dpkgopt=path-exclude=/usr/share/{x}/*" for x in ("doc", "man", "locale")]
    subprocess.run(
        ["unshare", "--mount", "mmdebstrap", *options, "bookworm", partial],
        env=os.environ | debian.environment() | {"TMPDIR": str(FOLDER / "tmp")},
        check=True,
    )
    partial.rename(rootfs)


def _download_wheels() -> None:
    """For Debian's Python, and with the torch release that these tests run on."""
    from importlib.metadata import version

    extras = PROJECT["project"]["optional-dependencies"]
    wanted = [
        f"torch=={version('torch').partition('+')[0]}",
        *PROJECT["build-system"]["requires"],
        *PROJECT["project"]["dependencies"],
        *tomllib.loads((OLD_SOURCE / "pyproject.toml").read_text())["project"]["dependencies"],
        *extras["operator"],
        *extras["agent"],
    ]
    done = WHEELS / ".downloaded"
    # The agent's image has xxhash for each Python that an engine's image may run.
    compiled = [(f"3.{minor}", "--no-deps", "xxhash") for minor in range(12, 15)]
    downloads = [("3.11", *wanted), *compiled]
    if done.exists() and done.read_text() == repr(downloads):
        return
    shutil.rmtree(WHEELS, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--quiet", "--dest", WHEELS]
    for arguments in downloads:
        subprocess.run([*pip, "--only-binary=:all:", "--python-version", *arguments], check=True)
    done.write_text(repr(downloads))


def _buildah(*arguments: str | Path) -> str:
    store = [f"--root={FOLDER / 'store'}", "--runroot=/run/buildah", "--storage-driver=overlay"]
    command = ["buildah", *store, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _shield_host() -> None:
    def mount(kind: str, target: str | Path, options: str = "rw") -> None:
        subprocess.run(["mount", "-t", kind, "-o", options, kind, target], check=True)

    mount("tmpfs", "/run")
    mount("tmpfs", "/var/lib")
    libraries = "/" / debian.LIBRARIES
    mount("overlay", libraries, f"lowerdir={libraries}:{debian.UNPACKED / debian.LIBRARIES}")
    os.mkdir("/run/etc")
    os.mkdir("/run/work")
    lower = f"/etc:{debian.UNPACKED / 'etc'}"
    mount("overlay", "/etc", f"lowerdir={lower},upperdir=/run/etc,workdir=/run/work")


def _build_bases() -> None:
    built = _buildah("images", "--format={{.Name}}:{{.Tag}}").split()
    variables = ["PATH=/usr/sbin:/usr/bin:/sbin:/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"]
    for image, (rootfs, _) in ROOTS.items():
        if image not in built:
            container = _buildah("from", "scratch")
            _buildah("add", container, rootfs, "/")
            _buildah("config", *(f"--env={each}" for each in variables), container)
            _buildah("commit", "--quiet", "--rm", container, image)
    for image, setting in SMALL.items():
        if image not in built:
            container = _buildah("from", BASE)
            _buildah("config", setting, container)
            _buildah("commit", "--quiet", "--rm", container, image)


def _export(image: str, archive: Path) -> None:
    identity = _buildah("inspect", "--type=image", "--format={{.FromImageID}}", image)
    exported = archive.with_suffix(".id")
    if not (exported.exists() and exported.read_text() == identity):
        archive.unlink(missing_ok=True)
        _buildah("push", "--quiet", image, f"docker-archive:{archive}:{image}")
        exported.write_text(identity)


def _build(source: Path, target: str, tag: str) -> str:
    image = f"localhost/kuberefit-{target}:{tag}"
    progress(f"Building {image}")
    options = [
        "--layers",
        "--pull-never",
        "--isolation=chroot",
        f"--volume={WHEELS}:/wheels:ro",
        f"--build-arg=BASE={BASE}",
        f"--build-arg=BUILDER={BUILDER}",
    ]
    _buildah("bud", *options, f"--target={target}", "-t", image, source)
    return image


if __name__ == "__main__":
    _shield_host()
    _build_bases()
    _export(PAUSE, archive_of("pause", "test"))
    _export(STOCK, archive_of("stock", "test"))
    # Pruning keeps only named stages, and a wheel that is built again outdates every image.
    _build(ROOT, "wheel", VERSION)
    _build(OLD_SOURCE, "wheel", OLD_VERSION)
    for source, target, tag in IMAGES:
        _export(_build(source, target, tag), archive_of(target, tag))
    _buildah("rmi", "--prune")
