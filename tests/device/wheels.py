"""Gathers the wheels that `make test-gpu` needs beyond torch and Triton, for an x86-64 machine."""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".gpu-wheels"
LIMIT = 55 << 20
FOR_TESTS = ["hypothesis", "pytest", "pytest-timeout", "safetensors"]
# No step on the GPU runs a store.
ONLY_FOR_STORES = ("obstore", "zstandard")
PLATFORMS = ["manylinux2014", "manylinux_2_27", "manylinux_2_28", "manylinux_2_34"]
# Most of NIXL's wheel: its kernels for experts, and the plugins other than UCX with their needs.
UNUSED_IN_NIXL = re.compile(
    r"^nixl_ep|\.scripts/|libplugin_(?!UCX\.)|/lib(aws|azure|xml2|s2n|gusli|ucx_perftest)"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", required=True)
    parser.add_argument("--cuda", required=True)
    options = parser.parse_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += [f"--python-version={options.python_version}", f"--dest={FOLDER}"]
    download += [f"--platform={name}_x86_64" for name in PLATFORMS]

    shutil.rmtree(FOLDER, ignore_errors=True)
    needs = [*project["project"]["dependencies"], *project["build-system"]["requires"], *FOR_TESTS]
    needs = [each for each in needs if not each.startswith(ONLY_FOR_STORES)]
    subprocess.run([*download, *needs], check=True)
    # Their own requirements are torch, and the build for the other CUDA.
    subprocess.run([*download, "--no-deps", "nixl", f"nixl-cu{options.cuda}"], check=True)
    slim(next(FOLDER.glob("nixl_cu*.whl")))

    size = sum(wheel.stat().st_size for wheel in FOLDER.iterdir())
    print(f"{FOLDER.name} has {size / 2**20:.1f} MiB.")
    if size > LIMIT:
        sys.exit(f"That is over the limit of {LIMIT >> 20} MiB.")


def slim(path):
    whole = path.rename(path.with_suffix(".zip"))
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not UNUSED_IN_NIXL.search(entry.filename):
                target.writestr(entry, source.read(entry), zipfile.ZIP_DEFLATED, 9)
    whole.unlink()


if __name__ == "__main__":
    main()
