"""The product assumes no more of its Python than conda's has, and declares what it imports."""

import ast
import os
import site
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kuberefit.errors import OutOfSharedMemory
from kuberefit.tiles import host
from tests.refit.rig import WAIT
from tests.support.programs import ROOT, program

# Their attributes depend on the C library that Python was built against.
BUILT_IN = ("errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "ssl", "time")
# These are imported only inside a program that has brought them: an engine, a framework, or one
# that hands over a model of theirs. Triton comes with the builds of torch for a GPU.
HOSTS = {"fastapi", "peft", "ray", "sglang", "skyrl", "starlette", "tensorrt_llm", "triton", "trl"}
HOSTS |= {"requests", "verl", "vllm"}

PATCH = """
import os, sys, torch, kuberefit

assert not hasattr(os, "memfd_create")
trainer, engine = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)
with (
    kuberefit.Publisher(trainer, rendezvous=sys.argv[1]) as publisher,
    kuberefit.Receiver(engine, rendezvous=sys.argv[2]) as receiver,
):
    for version in range(1, 4):
        trainer.weight.data[version, 0] += 1
        publisher.publish(version)
        report = receiver.update(version, 60)
assert torch.equal(engine.weight, trainer.weight) and report.wire_bytes < 100
"""


def nodes(kind):
    for path in (*ROOT.glob("agent/**/*.py"), *ROOT.glob("operator/**/*.py")):
        yield from (
            each for each in ast.walk(ast.parse(path.read_text())) if isinstance(each, kind)
        )


def test_condas_python_sends_a_patch_through_sidecars(job):
    path = os.pathsep.join([str(ROOT / "agent"), *site.getsitepackages()])
    command = [program("python"), "-c", PATCH, job.pod("t").address, job.pod("e").address]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=3 * WAIT)


def test_the_source_names_nothing_that_condas_python_lacks():
    used = {
        (each.value.id, each.attr)
        for each in nodes(ast.Attribute)
        if isinstance(each.value, ast.Name) and each.value.id in BUILT_IN
    }
    ours = sorted(pair for pair in used if hasattr(__import__(pair[0]), pair[1]))
    check = f"print([pair for pair in {ours} if not hasattr(__import__(pair[0]), pair[1])])"
    assert ("os", "open") in ours
    assert subprocess.check_output([program("python"), "-c", check], text=True) == "[]\n"


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = project["dependencies"], *project["optional-dependencies"].values()
    declared = {canonicalize_name(Requirement(each).name) for one in lists for each in one}
    modules = {alias.name for each in nodes(ast.Import) for alias in each.names}
    modules |= {each.module for each in nodes(ast.ImportFrom)}
    others = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - HOSTS
    providers = packages_distributions()
    assert "numpy" in others
    for name in others - {"kuberefit", "kuberefit_operator"}:
        assert declared & set(map(canonicalize_name, providers.get(name, ()))), name


def test_only_an_arena_that_was_open_to_peers_keeps_its_addresses_when_it_goes():
    private, served = host.HostArena(1 << 20), host.HostArena(1 << 20)
    (region,) = served.regions
    starts = [arena.address - host.HEADER for arena in (private, served)]
    del private, served, region
    held = [start for _, start, _ in host._blanks]
    assert [start in held for start in starts] == [False, True]


def test_a_buffer_for_patches_that_cannot_be_mapped_leaves_no_file_open(monkeypatch):
    made = []
    monkeypatch.setattr(host._libc, "mmap", lambda *arguments: made.append(arguments[4]) or -1)
    with pytest.raises(OutOfSharedMemory, match="Cannot map"):
        host.HostArena.for_patches(1 << 20, shared=True)
    assert "kuberefit-patches" not in os.path.realpath(f"/proc/self/fd/{made[0]}")
