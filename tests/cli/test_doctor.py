import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from kuberefit import Rendezvous, client
from kuberefit.cli.doctor.checks import (
    Level,
    between_hosts,
    buffer_folder,
    engines,
    locked_memory,
    nixl,
    shared_memory,
    way_to,
)
from kuberefit.engines.releases import SUPPORTED
from kuberefit.net.transports.nixl import library
from tests.transport.machines import IPC_LOCK, add_device

ROOT = Path(__file__).resolve().parents[2]


def doctor(*arguments, **environment):
    """The exit code, and each check's level and text."""
    command = [sys.executable, "-m", "kuberefit", "doctor", *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    entries = re.findall(r"^(\w+) +(.{14}) (.*(?:\n .*)*)", result.stdout, re.MULTILINE)
    checks = {name.strip(): (level, " ".join(text.split())) for level, name, text in entries}
    return result.returncode, checks


def test_a_healthy_place_passes_and_the_token_stays_secret():
    with Rendezvous(token="s3cret-token") as rendezvous:
        code, checks = doctor(KUBEREFIT_RENDEZVOUS=rendezvous.address)
    assert code == 0 and len(checks) == 10
    assert checks["Kernels"][0] == "ok" and checks["Kernels"][1].startswith("C")
    for name in ("NIXL", "sendrecv"):
        assert checks[name][0] == "ok" and "GB/s" in checks[name][1]
    assert "takes nixl" in checks["Same host"][1]
    assert checks["Rendezvous"][0] == "ok" and "s3cret" not in str(checks)


def test_each_fault_is_named_with_its_remedy():
    with Rendezvous(token="right") as rendezvous:
        code, checks = doctor(
            "--rendezvous",
            rendezvous.address.replace("right", "wrong"),
            UCX_TLS="no_such_transport",
            PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:64, expandable_segments:True",
        )
    assert code == 1
    assert checks["NIXL"][0] == "warning" and "UCX_TLS" in checks["NIXL"][1]
    assert checks["sendrecv"][0] == "ok" and "takes sendrecv" in checks["Same host"][1]
    assert "PYTORCH_CUDA_ALLOC_CONF turns on" in checks["Allocator"][1]
    assert checks["Rendezvous"][0] == "failed" and "token" in checks["Rendezvous"][1]


def test_a_ucx_that_could_connect_within_the_host_only_by_tcp_is_explained():
    _, checks = doctor(UCX_TLS="tcp,cma")
    assert checks["NIXL"][0] == "ok"
    assert checks["Same host"][0] == "warning" and "shared memory" in checks["Same host"][1]


def test_a_rendezvous_that_is_missing_malformed_or_down(monkeypatch):
    assert way_to(None).level == Level.WARNING
    malformed = way_to("http://s3cret@localhost")
    assert malformed.level == Level.FAILED and "s3cret" not in malformed.text
    monkeypatch.setattr(client, "CONNECT_SECONDS", 0)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        down = way_to(f"kuberefit://token@127.0.0.1:{unused.getsockname()[1]}")
    assert down.level == Level.FAILED and "unreachable" in down.text and "running" in down.remedy


@pytest.mark.parametrize(
    ("device", "problem", "remedy"),
    [
        ({"given": False}, "may not open mlx5_0", "device plugin"),
        ({"state": "1: DOWN"}, "No port of mlx5_0 is active", "ibstat"),
        ({"layer": "Ethernet"}, "RoCE has no address", "Multus"),
        ({"driver": "efa"}, "does not support EFA", "sendrecv"),
        ({}, "UCX does not start on mlx5_0", "UCX_NET_DEVICES"),
    ],
)
def test_rdma_devices_that_cannot_be_used_are_explained(tmp_path, device, problem, remedy):
    finding = between_hosts(add_device(tmp_path, **device))
    assert finding.level == Level.WARNING and "auto takes sendrecv" in finding.text
    assert problem in finding.text and remedy in finding.remedy


def test_no_rdma_device_is_fine_and_so_is_one_that_starts(tmp_path, monkeypatch):
    assert between_hosts(tmp_path).level == nixl().level == Level.OK
    monkeypatch.setattr(library, "start", lambda *_, **__: None)
    finding = between_hosts(add_device(tmp_path))
    assert finding.level == Level.OK and "starts on mlx5_0" in finding.text


@pytest.mark.parametrize(
    ("limit", "capabilities", "rdma", "level"),
    [
        (8 << 20, 0, True, Level.WARNING),
        (8 << 20, 0, False, Level.OK),
        (8 << 20, IPC_LOCK, True, Level.OK),
        (resource.RLIM_INFINITY, 0, True, Level.OK),
    ],
)
def test_the_locked_memory_limit_matters_with_rdma(
    tmp_path, monkeypatch, limit, capabilities, rdma, level
):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    add_device(tmp_path, given=rdma, capabilities=capabilities)
    assert locked_memory(tmp_path).level == level


def test_the_sidecars_folder_must_exist_and_have_room(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folder = buffer_folder(f"unix://{name}/agent.sock")
        assert folder == Path(name)
        usage = shutil.disk_usage(folder)
        for total, level in [(64 << 20, Level.WARNING), (64 << 30, Level.OK)]:
            sized = usage._replace(total=total, free=total)
            monkeypatch.setattr(shutil, "disk_usage", lambda _, sized=sized: sized)
            assert shared_memory(folder).level == level
    assert shared_memory(folder).level == Level.FAILED


@pytest.mark.parametrize(
    ("name", "release", "level"),
    [
        ("vllm", "0.35.2", Level.OK),
        ("vllm", "0.24.0", Level.OK),
        ("sglang", "0.5.12.post1", Level.OK),
        ("vllm", "0.3.5", Level.WARNING),
        ("sglang", "1.01.0", Level.WARNING),
        ("tensorrt_llm", "1.3.0", Level.WARNING),
    ],
)
def test_an_engine_release_that_is_not_tested_is_pointed_out(
    tmp_path, monkeypatch, name, release, level
):
    (tmp_path / f"{name}-{release}.dist-info").mkdir()
    fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n"
    (tmp_path / f"{name}-{release}.dist-info/METADATA").write_text(fields)
    monkeypatch.syspath_prepend(tmp_path)
    finding = engines()
    assert finding.level == level and release in finding.text


def test_the_releases_called_tested_are_those_that_the_tests_install():
    targets = (ROOT / "tests/real_engines/targets.mk").read_text()
    for name, (oldest, newest) in SUPPORTED.items():
        tested = re.search(rf"addprefix test-{name}-,(.*?)\)", targets)[1].split()
        assert tested[0].startswith(newest) and tested[-1].startswith(oldest)
