"""`kuberefit rendezvous --spec`: a RefitJob's file steers a job that has no cluster."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import kuberefit
from kuberefit.cli.rendezvous import SPEC_SECONDS
from kuberefit.errors import RefitError
from kuberefit.net.credentials import Access
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.follower import SpecFollower
from kuberefit.rendezvous.spec import admit, parse
from kuberefit.rendezvous.steering import Steering
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.v1.rendezvous_pb2 import Hello
from tests.operator.ranks import Engine, ScriptedVllm, Trainer
from tests.refit.rig import WAIT, eventually
from tests.support.programs import ROOT

KUBEREFIT = [sys.executable, "-m", "kuberefit"]
HEAD = "apiVersion: kuberefit.dev/v1alpha1\nkind: RefitJob\nmetadata:\n  name: grpo\n"
CLEAN = HEAD + "spec:\n  suspend: true\n  inference:\n    engine: vllm\n    maxUnavailable: 25%\n"
AS_STORED = yaml.safe_load(CLEAN) | {"status": {"replicas": 2}}
SAVED = {
    "with a byte order mark": CLEAN.encode("utf-8-sig"),
    "by Notepad": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "with no last newline": CLEAN.rstrip().encode(),
    "with comments": CLEAN.replace("\n", "  # é, 中\n\n").encode(),
    "with other resources": f"---\nkind: Service\n---\n{CLEAN}---\n# empty\n".encode(),
    "with yes": CLEAN.replace("true", "yes").encode(),
    "with a field left blank": f"{CLEAN}  pinRevision:\n  agent: ~\n".encode(),
    "by kubectl": yaml.safe_dump({"kind": "List", "items": [AS_STORED]}).encode(),
    "as JSON": json.dumps(AS_STORED, indent="\t").encode(),
    "with tabs after values": CLEAN.replace(" true", "\ttrue\t# hold").replace("%", "%\t").encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_means_the_same(way):
    steering = parse(SAVED[way])
    assert steering == parse(CLEAN.encode())
    assert (steering.policy.suspend, steering.policy.max_unavailable) == (True, "25%")


@pytest.mark.parametrize(("line", "off"), [("", False), ("  encrypt: false\n", True)])
def test_weights_are_encrypted_unless_the_spec_says_otherwise(line, off):
    assert parse((CLEAN + line).encode()).policy.no_encrypt is off


def test_a_removal_waits_only_for_a_store_that_the_operator_runs_to_write():
    def waits(store):
        return Steering.parse(admit(AS_STORED) | {"store": store}).policy.writes_a_store

    assert waits({"claimName": "weights"}) and not waits({"url": "s3://b/p", "follow": True})
    assert not parse(f"{CLEAN}  store: {{claimName: weights}}\n".encode()).policy.writes_a_store


@pytest.mark.parametrize("path", [ROOT / "examples/refitjob.yaml", ROOT / "examples/vllm.yaml"])
def test_the_examples_are_good_files(path):
    assert parse(path.read_bytes()).policy.timeout_seconds


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "has 0"),
        ("- a", "has 0"),
        (f"{CLEAN}---\n{CLEAN}", "has 2"),
        (CLEAN.replace("  suspend", "\tsuspend"), "not valid YAML.*line 6"),
        (
            CLEAN.replace("suspend", "suspended"),
            "spec: unknown field 'suspended'; did you mean suspend",
        ),
        (CLEAN.replace("vllm", "vLLM"), "spec.inference.engine: 'vLLM' is not one of"),
        (CLEAN + "  suspend: false\n", "line 10 sets suspend again"),
        (CLEAN + "pinRevision: 3\n", "unknown field 'pinRevision'"),
        (CLEAN + "  pinRevision: 2030-01-01\n", "pinRevision.*integer"),
        (CLEAN + "  7: 7\n", "unknown field '7'"),
        (CLEAN.replace("v1alpha1", "v9"), "apiVersion must be kuberefit.dev/v1alpha1"),
        (HEAD + "spec: !!python/object/apply:os.getpid []", "not valid YAML"),
        (HEAD + "spec: " + "[" * 500_000, "not valid YAML"),
        (CLEAN.replace("true", "!!bool maybe"), "not valid YAML"),
        (CLEAN + "#" * (1 << 20), "over 1 MiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_file_is_refused_with_its_fault(content, complaint):
    with pytest.raises(RefitError, match=complaint):
        parse(content.encode())


def test_half_a_file_is_not_taken_for_an_edit(tmp_path):
    path, directory = tmp_path / "job.yaml", Directory(time.monotonic, time.time, managed=True)
    path.write_text(CLEAN)
    follower = SpecFollower(path)
    for content, suspended in [(HEAD, True), (CLEAN, True), (HEAD, True), (HEAD, False)]:
        path.write_text(content)
        follower.look()
        follower.steer(directory)
        assert directory.policy.suspend == suspended


def test_a_suspended_target_outlives_the_rendezvous_though_no_replica_holds_it(tmp_path):
    now = [0.0]
    path, directory = tmp_path / "job.yaml", Directory(lambda: now[0], time.time, managed=True)
    path.write_text(CLEAN)
    follower = SpecFollower(path)
    follower.steer(directory)
    commits = [Commit(run_id="r", version=at, revision=at) for at in (1, 2)]
    policy = Policy(hold_target=True, suspend=True, target_revision=1)
    directory.join(
        Hello(agent="trainer", commits=commits, policy=policy), lambda: None, Access.STEER
    )
    now[0] = 5
    follower.steer(directory)
    assert directory.policy.target_revision == 1


def test_it_does_not_start_on_a_bad_file(tmp_path):
    command = [*KUBEREFIT, "rendezvous", "--spec=job.yaml", "--address-file=address"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "job.yaml: No such file" in done.stderr
    assert "Traceback" not in done.stderr and not list(tmp_path.iterdir())


class Machine(ExitStack):
    """The two commands, as processes."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.write(inference={"engine": "vllm"})
        self.start_rendezvous()
        self.address = eventually(self._address)
        self.client = self.enter_context(kuberefit.Client(self.address))
        self._start("agent", f"--rendezvous={self.address}", f"--socket={folder}/s")
        eventually((folder / "s").exists)
        self.pod = SimpleNamespace(socket=f"unix://{folder}/s")

    def start_rendezvous(self):
        self.rendezvous = self._start("rendezvous", "--spec=job.yaml", "--address-file=address")

    def write(self, **spec):
        (self.folder / "job.yaml").write_text(HEAD + yaml.safe_dump({"spec": spec}))

    def edit(self, **spec):
        """The end of a complaint shows that the edit has been taken."""
        (self.folder / "job.yaml").write_text("spec: [")
        eventually(lambda: "last good spec" in (self.client.status().warning or ""))
        self.write(inference={"engine": "vllm"}, **spec)
        eventually(lambda: "last good spec" not in (self.client.status().warning or ""))

    def _address(self):
        return (self.folder / "address").exists() and (self.folder / "address").read_text().strip()

    def _start(self, *arguments):
        process = subprocess.Popen([*KUBEREFIT, *arguments], cwd=self.folder)
        self.callback(process.wait)
        self.callback(process.terminate)
        return process


def test_a_sidecar_installs_by_itself_and_the_file_suspends_and_pins():
    with tempfile.TemporaryDirectory() as folder, Machine(Path(folder)) as machine:
        client, trainer = machine.client, Trainer(machine.pod)
        machine.callback(trainer.publisher.close)
        vllm = machine.enter_context(closing(ScriptedVllm(machine.pod)))
        embedded = machine.enter_context(closing(Engine(SimpleNamespace(socket=machine.address))))

        def serve(version):
            eventually(lambda: vllm.holds(version) and embedded.holds(version))

        def stay_at(version):
            time.sleep(4 * SPEC_SECONDS)
            assert vllm.holds(version) and embedded.holds(version)

        client.wait(trainer.publish(), WAIT, min_replicas=2)
        serve(1)
        assert vllm.calls == [("pause", "Keep", False), ("resume",)]

        machine.edit(suspend=True)
        client.wait(trainer.publish(), WAIT, state="committed")
        stay_at(1)
        with pytest.raises(kuberefit.RefitTimeout, match="suspend or pinRevision"):
            client.wait(2, 0.1)
        (machine.folder / "job.yaml").unlink()
        eventually(lambda: "No such file" in (client.status().warning or ""))
        stay_at(1)

        machine.write(inference={"engine": "vllm"}, suspend=True)
        machine.rendezvous.kill(), machine.rendezvous.wait()
        machine.start_rendezvous()

        def have_rejoined():
            with suppress(kuberefit.Unreachable):
                return len(client.status().replicas) == 2

        eventually(have_rejoined)
        assert client.wait(1, WAIT, min_replicas=2).version == 1
        stay_at(1)

        machine.edit()
        serve(2)
        machine.edit(pinRevision=1)
        serve(1)
        machine.edit(pinRevision=9)
        eventually(lambda: "Retained revisions: 1, 2" in (client.status().warning or ""))
        stay_at(1)
        machine.edit()
        client.wait(trainer.publish(), WAIT, min_replicas=2)
        serve(3)
