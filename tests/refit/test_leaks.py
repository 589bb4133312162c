"""What the network, an inference pod and a machine's other users do not get."""

import os
import socket
import stat
import subprocess
import sys
import threading
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from kuberefit import Client, RefitError, Rendezvous, Unauthorized
from kuberefit.agent.sidecar import Sidecar
from kuberefit.client import FollowedAddress
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.store.files import Folder
from tests.refit.rig import WAIT, eventually

KUBEREFIT = [sys.executable, "-m", "kuberefit"]


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def agent(job, program, *options):
    path = job.folder / "s"
    process = program("agent", "--socket", path, "--rendezvous", job.address, *options)

    def listening():
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(path)) == 0

    eventually(listening)
    return process, path


def test_no_token_crosses_the_network_to_a_rendezvous_in_a_process(job):
    address, seen = Address.parse(job.address), bytearray()

    def forward(source, destination):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                seen.extend(data)
                destination.sendall(data)

    def relay():
        client = job.enter_context(listener.accept()[0])
        server = job.enter_context(socket.create_connection((address.host, address.port)))
        threading.Thread(target=forward, args=(server, client), daemon=True).start()
        forward(client, server)

    listener = job.enter_context(socket.create_server(("127.0.0.1", 0)))
    threading.Thread(target=relay, daemon=True).start()
    Client(replace(address, port=listener.getsockname()[1]).reveal()).close()
    assert seen.startswith(b"\x16\x03"), "not a TLS handshake"
    assert address.token.encode() not in seen


@pytest.mark.parametrize(
    ("role", "access"), [("inference", Access.READ), ("trainer", Access.PUBLISH)]
)
def test_a_sidecar_hands_on_only_the_token_of_its_role(job, program, role, access):
    _, path = agent(job, program, "--role", role)
    with closing(FollowedAddress(f"unix://{path}")) as handed_on:
        assert handed_on().token == Address.parse(job.address).limited_to(access).token


def test_an_inference_pod_takes_weights_and_cannot_publish_them(job, program):
    _, path = agent(job, program, "--role", "inference")
    through_it = {"rendezvous": f"unix://{path}", "transport": "auto"}
    trainer, (model, receiver) = job.trainer(transport="auto"), job.engine(**through_it)
    trainer.publish(1)
    receiver.update(1, WAIT)
    with pytest.raises(Unauthorized, match=r"may only read weights.*spec\.trainer\.selector"):
        job.trainer(seed=1, **through_it)
    assert model.holds(trainer.full) and len(job.client.status().trainers) == 1


def test_a_store_refuses_an_address_that_may_only_read(job):
    read = Address.parse(job.address).limited_to(Access.READ).reveal()
    command = [*KUBEREFIT, "store", job.folder / "store", "--rendezvous", read]
    done = subprocess.run(command, capture_output=True, text=True, timeout=WAIT)
    assert done.returncode == 1 and "address to publish" in done.stderr


@pytest.mark.parametrize(("options", "expected"), [([], 0o600), (["--share-socket"], 0o666)])
def test_a_socket_in_a_folder_that_existed_admits_others_only_when_asked(
    job, program, options, expected
):
    job.folder.chmod(0o755)
    assert mode(agent(job, program, *options)[1]) == expected


@pytest.mark.parametrize(("folder_mode", "refused"), [(0o777, True), (0o1777, False)])
def test_a_folder_in_which_others_could_replace_the_socket_is_refused(job, folder_mode, refused):
    job.folder.chmod(folder_mode)
    with pytest.raises(RefitError, match="could replace") if refused else nullcontext():
        Sidecar(job.pod("p").agent, job.folder / "s").close()


def test_a_rendezvous_keeps_its_files_private_also_where_some_existed(job, program):
    file, identity = job.folder / "address", job.folder / "address.identity"
    file.touch()
    identity.mkdir()
    program("rendezvous", "--address-file", file)
    eventually(file.read_text)
    addresses = [file.with_name(f"address{suffix}") for suffix in (".read", ".publish", "")]
    assert [Address.read(each).access for each in addresses] == list(Access)
    assert {mode(each) for each in (*addresses, *identity.iterdir())} == {0o600}
    assert mode(identity) == 0o700


@pytest.mark.parametrize(("top", "file", "folder"), [(0o755, 0o600, 0o700), (0o2775, 0o640, 0o750)])
def test_a_store_is_closed_to_others_and_to_the_group_unless_its_folder_is_the_groups(
    tmp_path, top, file, folder
):
    (tmp_path / "sets").mkdir()
    (tmp_path / "kuberefit-store.json").write_text('{"format": 1}')
    (tmp_path / "weights.partial").touch()
    tmp_path.chmod(top)
    (store := Folder(tmp_path)).lock()
    store.write("weights", [b"secret"])
    store.unlock()
    assert {mode(each) for each in tmp_path.iterdir() if each.is_file()} == {file}
    assert mode(tmp_path / "sets") == folder


def test_a_token_given_as_a_flag_does_not_stay_in_the_process_list(job, program):
    process, _ = agent(job, program)
    listed = Path(f"/proc/{process.pid}/cmdline").read_text()
    address = Address.parse(job.address)
    assert address.target in listed and address.token not in listed


ADDRESS = "kuberefit://s3cret@127.0.0.1:1"


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["agent", ADDRESS], {}),
        (["agent", f"--rendezvous-file={ADDRESS}"], {}),
        (["store", ADDRESS], {}),
        (["status", ADDRESS], {}),
        (["agent"], {"KUBEREFIT_RENDEZVOUS_FILE": ADDRESS}),
    ],
)
def test_no_command_repeats_an_address_that_is_in_the_wrong_place(tmp_path, arguments, variables):
    options = {"cwd": tmp_path, "env": os.environ | variables, "timeout": WAIT}
    done = subprocess.run([*KUBEREFIT, *arguments], capture_output=True, text=True, **options)
    assert done.returncode and done.stderr and "s3cret" not in done.stdout + done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "call",
    [
        lambda: Client(f"unix://{ADDRESS}"),
        lambda: Address.read(Path(ADDRESS)),
        lambda: Rendezvous(token=["s3cret"]),
    ],
)
def test_no_call_repeats_a_token_that_is_in_the_wrong_place(call, monkeypatch):
    monkeypatch.setattr("kuberefit.agent.connection.CONNECT_SECONDS", 0.3)
    with pytest.raises((RefitError, TypeError)) as raised:
        call()
    assert "s3cret" not in str(raised.value)


def test_an_address_file_with_no_end_is_refused_by_name(tmp_path):
    with (file := tmp_path / "job.address").open("wb") as opened:
        opened.truncate(1 << 40)
    with pytest.raises(RefitError, match=r"job\.address: it is over 64 KiB"):
        Address.read(file)
