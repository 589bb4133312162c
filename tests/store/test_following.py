"""Jobs that share nothing but a store, in a folder and in a bucket of a real S3 server."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.numpy
import torch

from kuberefit import RefitError, RefitTimeout
from kuberefit.cli.status_text import render
from kuberefit.net.address import Address
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.store import bucket, export, head, keeper, membership, service, writing
from kuberefit.store.files import Folder
from kuberefit.store.head import NotTheWriter, Writer
from kuberefit.store.objects import PIECE_BYTES, Away, BadStore, Conflict, Damaged, Missing
from kuberefit.store.readers import Reporter
from kuberefit.store.storage import Storage, objects_at
from kuberefit.store.writing import Upload
from kuberefit.v1.fleet_pb2 import Replica
from kuberefit.v1.store_pb2 import KeptRevisions, ReaderReport
from tests.chaos.cable import Cable, Valve
from tests.engines.host import Host, Tenant
from tests.refit.rig import WAIT, Engine, Gate, Job, eventually, weights
from tests.store.rig import Disk, RunningStore, arrays, same
from tests.store.test_checkpoints import follow
from tests.store.test_service import ROWS, Training, engine, stored
from tests.support.buckets import Garage

MODEL_BYTES = 2 * ROWS * 16 * 4
in_a_bucket = pytest.mark.parametrize("place", ["bucket"], indirect=True)
in_a_folder = pytest.mark.parametrize("place", ["folder"], indirect=True)
anywhere = pytest.mark.parametrize("place", ["folder", "bucket"], indirect=True)


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(head, "BEAT_SECONDS", 0.3)
    monkeypatch.setattr(service, "AUDIT_SECONDS", 0.2)
    monkeypatch.setattr(service, "BUCKET_AUDIT_SECONDS", 0.2)
    monkeypatch.setattr(service, "AUDIT_SHARE", 0.5)
    monkeypatch.setattr(keeper, "STORE_BACKOFF", keeper.PULL_BACKOFF)


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(head, "LEASE_SECONDS", 2.0)


@pytest.fixture
def place(request, tmp_path):
    """Gives a new handle on one store. In a bucket, it takes a role and a port."""
    if request.param == "folder":
        return lambda *_, **__: Folder(tmp_path / "store")
    s3 = request.getfixturevalue("s3")
    url = s3.url()
    return lambda *arguments, **options: s3.bucket(url, *arguments, **options)


@pytest.fixture
def abroad(job):
    """Another job, with a rendezvous of its own."""
    with tempfile.TemporaryDirectory() as folder, Job(Path(folder)) as other:
        other.set_policy(job="abroad")
        yield other


def serving(abroad, name="e", **options):
    """An engine that installs whatever comes."""
    model = Engine(rows=ROWS)
    follow(abroad, model, group=name, **options)
    return model


def names(job):
    return [replica.name for replica in job.client.status().replicas]


def warning(job):
    return job.client.status().warning or ""


def counting(monkeypatch, objects):
    """The names and sizes of all that is read of weights through that handle."""
    reads, read = [], objects.read_into
    monkeypatch.setattr(
        objects, "read_into", lambda *a: reads.append((a[0], len(a[2]))) or read(*a)
    )
    return reads


@anywhere
def test_steps_reach_another_job_as_patches_and_the_trainer_waits_for_it(
    job, abroad, place, monkeypatch
):
    RunningStore(job, place())
    RunningStore(abroad, theirs := place(), follow=True)
    models = [serving(abroad, name) for name in "ab"]
    eventually(lambda: names(job) == ["abroad/a", "abroad/b"])
    training, reads = Training(job), counting(monkeypatch, theirs)
    for version in (1, 2, 3, 4):
        del reads[:]
        outcome = training.trainer.wait(training.steps.take(), min_replicas=2)
        assert outcome.serving == ("abroad/a", "abroad/b")
        assert all(model.holds(training.steps.full) for model in models)
        assert abroad.client.status().revision == outcome.revision == version
    for report in outcome.reports.values():
        assert report.install_path == "patch" and report.wire_bytes < 0.01 * MODEL_BYTES
    (changes,) = {name for name, _ in reads}
    assert sum(nbytes for _, nbytes in reads) == theirs.files_in("sets/default")[changes].nbytes
    assert job.replica("abroad/a").version == 4 and job.replica("abroad/a").remote


@in_a_folder
def test_the_trainer_cuts_its_tiles_where_engines_abroad_split_them(job, abroad, place):
    RunningStore(job, place())
    RunningStore(abroad, place(), follow=True)
    follow(abroad, half := Engine(1, 2, ROWS), group="half")
    eventually(lambda: names(job))
    training = Training(job)
    training.trainer.wait(training.steps.take())
    eventually(lambda: training.trainer.view.edges)
    for _ in range(4):
        report = training.trainer.wait(training.steps.take()).reports["abroad/half"]
    assert half.holds(training.steps.full) and report.install_path == "patch"


@in_a_folder
def test_a_tensor_that_an_engine_abroad_holds_wider_goes_uncast(job, abroad, place):
    RunningStore(job, place())
    RunningStore(abroad, place(), follow=True)
    masters, model = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    model.weight.data = model.weight.data.bfloat16()
    receiver = abroad.receiver(model, transport="auto")
    job.publisher(masters, dtype=torch.bfloat16, transport="auto").publish(1)
    receiver.update(1, WAIT)
    assert model.bias.equal(masters.bias) and model.weight.equal(masters.weight.bfloat16())


@in_a_bucket
def test_a_follower_that_may_only_read_takes_every_set_and_is_never_waited_for(job, abroad, place):
    RunningStore(job, place())
    RunningStore(abroad, place("reader"), follow=True)
    model, other = serving(abroad), Engine()
    training = Training(job)
    training.step(), training.step()
    job.publisher(weights(5), name="a/b", transport="auto").publish(5)
    abroad.receiver(other, name="a/b", transport="auto").update(5, WAIT)
    eventually(lambda: model.holds(training.weights[2]))
    assert other.holds(weights(5)) and not names(job) and not warning(abroad)
    assert not place().files_in("readers")


@anywhere
def test_a_follower_that_is_far_behind_merges_what_it_missed(job, abroad, place, monkeypatch):
    RunningStore(job, place(), revisions=2)
    running = RunningStore(abroad, theirs := place(), follow=True)
    training, (model, receiver) = Training(job), engine(abroad)
    receiver.update(training.step(), WAIT)
    gate, look = Gate(job), running.store._look
    monkeypatch.setattr(running.store, "_look", lambda: gate() or look())
    assert gate.reached.wait(WAIT)
    for _ in range(12):  # The same elements change in every step.
        training.steps._random.manual_seed(1)
        last = training.step()
    last, reads = training.step(), counting(monkeypatch, theirs)
    gate.opened.set()
    report = receiver.update(last, WAIT)
    assert model.holds(training.weights[last]) and report.install_path == "patch"
    assert report.wire_bytes < 0.01 * MODEL_BYTES
    assert {name.rpartition(".")[2] for name, _ in reads} == {"changes"}


@anywhere
def test_a_follower_has_its_own_pin_which_the_writer_spares(job, abroad, place):
    writer = RunningStore(job, place(), revisions=2).store
    running, model = RunningStore(abroad, place(), follow=True), serving(abroad)
    training, (own, receiver) = Training(job), engine(job)
    for _ in range(2):
        training.step(engines=[receiver])
    eventually(lambda: model.holds(training.weights[2]))
    abroad.set_policy(job="abroad", hold_target=True, pin_revision=1, target_revision=1)
    eventually(lambda: model.holds(training.weights[1]))
    eventually(
        lambda: names(job)[-1:] == ["abroad/e"] and "pinned" in job.replica("abroad/e").waiting_for
    )
    eventually(lambda: writer.readers.pinned("sets/default"))
    for _ in range(4):
        last = training.step(engines=[receiver])
        assert "abroad/e" not in training.trainer.wait(last).serving
    assert stored(job) == (1, 5, 6) and own.holds(training.weights[6])

    running.store.membership._lose(None)  # Its rendezvous is away.
    assert running.store.holders[""].pinned
    running.close()
    RunningStore(abroad, place(), follow=True)
    late = serving(abroad, "late", mode="direct")
    eventually(lambda: late.holds(training.weights[1]) and stored(abroad) == (1, 5, 6))
    abroad.set_policy(job="abroad")
    eventually(lambda: model.holds(training.weights[6]) and late.holds(training.weights[6]))


@in_a_folder
def test_a_refusal_abroad_reaches_the_trainer(job, abroad, place):
    RunningStore(job, place())
    RunningStore(abroad, place(), follow=True)
    abroad.receiver(Engine(rows=ROWS + 2), group="e", transport="auto")
    eventually(lambda: names(job))
    training = Training(job)
    with pytest.raises(RefitError, match=r"Replica abroad/e: .*by_"):
        training.trainer.wait(training.steps.take())


@in_a_folder
def test_with_only_remote_engines_no_version_is_skipped_that_somebody_waits_for(
    job, abroad, place, monkeypatch
):
    RunningStore(job, place())
    RunningStore(abroad, place(), follow=True)
    serving(abroad)
    training = Training(job, size=1)
    training.step()
    gate, run = Gate(job), Upload.run
    monkeypatch.setattr(Upload, "run", lambda upload: gate() or run(upload))
    training.steps.take()
    assert gate.reached.wait(WAIT)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(job.client.wait, training.steps.take(), WAIT)
        eventually(lambda: training.trainer.view.awaited == [3])
        for _ in range(4):
            training.steps.take()
        gate.opened.set()
        assert waiting.result().serving == ("abroad/e",)
    eventually(lambda: job.replica("abroad/e").version == 7)
    assert stored(job)[:3] == (1, 2, 3) and len(stored(job)) < 7


@in_a_folder
def test_a_follower_goes_on_when_the_store_is_begun_anew_with_lower_revisions(job, abroad, place):
    RunningStore(abroad, place(), follow=True)
    eventually(lambda: "has no store yet" in warning(abroad))
    model = serving(abroad)
    for steps, seed in ((3, 0), (2, 1)):
        with RunningStore(job, place()):
            training = Training(job)
            training.steps.full = weights(1, ROWS, seed)
            for _ in range(steps):
                last = training.step()
                eventually(lambda at=training.weights[last]: model.holds(at))
            training.trainer.close()
        shutil.rmtree(place().url)
        job.restart_rendezvous()
        time.sleep(1)  # A writer's epoch counts in seconds.
    assert last == 2 and abroad.client.status().revision > 3


@anywhere
@pytest.mark.parametrize("kind", ["changes", "record", "head"])
def test_damage_is_never_served_and_a_follower_catches_up_by_itself(
    job, abroad, place, kind, monkeypatch
):
    RunningStore(job, objects := place())
    running = RunningStore(abroad, place("reader"), follow=True)
    training, (model, receiver) = Training(job), engine(abroad)
    receiver.update(training.step(), WAIT)
    # The follower looks only after the damage, and the writer only after the follower.
    gates, look, audit = (Gate(job), Gate(job)), running.store._look, keeper.Keeper.audit
    monkeypatch.setattr(running.store, "_look", lambda: gates[0]() or look())
    assert gates[0].reached.wait(WAIT)
    training.step()
    monkeypatch.setattr(keeper.Keeper, "audit", lambda self: gates[1]() or audit(self))
    monkeypatch.setattr(head, "BEAT_SECONDS", 1000.0)
    assert gates[1].reached.wait(WAIT)
    name = max((n for n in objects.files_in("sets/default") if n.endswith(kind)), default="head")
    data = bytearray(objects.read(name, 1 << 20))
    data[len(data) // 2] ^= 1
    objects.write(name, [bytes(data)])
    gates[0].opened.set()
    eventually(lambda: f"{name} is damaged" in warning(abroad))
    assert receiver.update() is None and model.holds(training.weights[1])
    monkeypatch.setattr(head, "BEAT_SECONDS", 0.3)
    gates[1].opened.set()
    receiver.update(2, WAIT)
    assert model.holds(training.weights[2])
    eventually(lambda: not warning(abroad))


def failing(monkeypatch, objects, method, suffix):
    """The next such call for a file with that suffix finds the bucket away."""
    real, failed = getattr(objects, method), []

    def call(name, *rest):
        if name.endswith(suffix) and not failed:
            failed.append(name)
            raise Away("No answer came.")
        return real(name, *rest)

    monkeypatch.setattr(objects, method, call)
    return failed


@in_a_folder
@pytest.mark.parametrize("method", ["read", "write"])
def test_a_repair_is_made_though_a_request_of_it_fails(place, monkeypatch, method):
    disk = Disk(objects := place())
    for number in (1, 2, 3):
        disk.add(number)
    objects.write(disk.record(2).name, [b"other bytes"])
    failing(monkeypatch, objects, method, "2.record")
    with pytest.raises(Away):
        disk.keeper.audit()
    disk.keeper.audit()
    assert disk.reopened().revisions == [1, 2, 3]


@in_a_folder
def test_a_reader_finds_the_whole_chain_though_it_lists_early_or_a_request_fails(
    place, monkeypatch
):
    (disk := Disk(place(), count=1)).add(1)
    head = KeptRevisions(numbers=disk.history.kept, revisions=[1])
    disk.add(2)
    (reader := Disk(objects := place())).history.open(head)
    reader.history.keep(disk.history.kept)
    assert reader.revisions == [2]
    for number in (3, 4, 5):
        disk.add(number)
    failing(monkeypatch, objects, "read", "3.record")
    with pytest.raises(Away):
        reader.history.keep(disk.history.kept)
    reader.history.keep(disk.history.kept)
    assert reader.revisions == [5] and reader.is_right()


@in_a_folder
def test_a_follower_outlasts_a_spoilt_download_and_a_head_made_from_a_listing(
    job, abroad, place, monkeypatch
):
    writer = RunningStore(job, place())
    RunningStore(abroad, theirs := place(), follow=True)
    training, (model, receiver) = Training(job), engine(abroad)
    receiver.update(training.step(), WAIT)
    reads, read = [], theirs.read_into
    monkeypatch.setattr(theirs, "read_into", lambda *a: read(*a) if reads else reads.append(a))
    receiver.update(training.step(), WAIT)
    assert reads and model.holds(training.weights[2])
    writer.close()
    place().delete(["head"])
    RunningStore(job, place())
    eventually(lambda: stored(job) == (1, 2))
    time.sleep(5 * service.TICK_SECONDS)
    assert stored(abroad) == (1, 2)


@in_a_folder
@pytest.mark.parametrize("method", ["read_tagged", "read_into"])
def test_nobody_waits_long_for_a_follower_that_cannot_read(
    job, abroad, place, monkeypatch, method, short_leases
):
    RunningStore(job, place())
    RunningStore(abroad, theirs := place(), follow=True)
    serving(abroad)
    Training(job).step()
    eventually(lambda: names(job) and job.replica("abroad/e").version == 1)
    monkeypatch.setattr(theirs, method, Mock(side_effect=Away("No answer came.")))
    (adapter := job.publisher(weights(5), name="a", transport="auto")).publish(5)
    assert adapter.wait(5, WAIT, min_replicas=0).serving == ()


@in_a_folder
def test_a_report_of_a_later_release_leaves_the_status_readable(job, place):
    RunningStore(job, place())
    report = ReaderReport(job="x" * 10**6, sets=[""], replicas=[Replica(name="e", state=42)])
    report.edges[""].compressed = b"no edges"
    with closing(Reporter(place(), lambda: report)):
        (replica,) = eventually(lambda: job.client.status().replicas)
    assert replica.state == "waiting" and len(replica.name) < 2000


@in_a_bucket
def test_a_writer_that_is_never_idle_still_deletes(place, monkeypatch):
    monkeypatch.setattr(keeper, "GRACE_SECONDS", 0)
    disk = Disk(place(), count=1)
    for number in range(1, 6):
        disk.add(number, {"dense": np.full(4096, number, np.float32)}, maintain=False)
    assert sum(name.endswith(".whole") for name in place().files_in("sets/default")) == 1


class Throttling(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b"<Error><Code>SlowDown</Code></Error>"
        self.send_response(503)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_POST = do_HEAD = do_GET

    def log_message(self, *_):
        pass


@in_a_bucket
@pytest.mark.parametrize(("fault", "cause"), [("silent", "TimedOut"), ("throttled", "SlowDown")])
def test_a_bucket_that_fails_stops_no_local_refit_and_all_catch_up_after_it(
    job, abroad, place, s3, fault, cause, monkeypatch, short_leases
):
    for name in ("BRIEF_SECONDS", "PIECE_SECONDS"):
        monkeypatch.setattr(bucket, name, 1.5)
    job.callback((cable := Cable(s3.port, Valve())).close)
    RunningStore(job, place(port=cable.port))
    RunningStore(abroad, place(port=cable.port), follow=True)
    model, training, (own, receiver) = serving(abroad), Training(job), engine(job)
    training.step(engines=[receiver])
    eventually(lambda: model.holds(training.weights[1]) and "abroad/e" in names(job))
    if fault == "silent":
        cable.valve.cut()
    else:
        server = job.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Throttling))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        job.callback(server.shutdown)
        cable.lead_to(server.server_port)
    for _ in range(3):
        receiver.update(version := training.steps.take(), WAIT)
        assert training.trainer.wait(version).serving == (names(job)[0],)
    assert own.holds(training.steps.full) and model.holds(training.weights[1])
    eventually(lambda: cause in warning(job) and cause in warning(abroad))
    assert abroad.replica("e").ready
    cable.valve.open()
    cable.lead_to(s3.port)
    eventually(lambda: model.holds(training.steps.full))
    eventually(lambda: not warning(job) and not warning(abroad) and "abroad/e" in names(job))


@in_a_folder
def test_a_long_transfer_shows_in_the_status(job, place, monkeypatch):
    monkeypatch.setattr(membership, "PROGRESS_SECONDS", 0)
    gate, write = Gate(job), Folder.write
    holds = lambda name: name.endswith(".1.whole") and gate()  # noqa: E731
    monkeypatch.setattr(Folder, "write", lambda *a: holds(a[1]) or write(*a))
    RunningStore(job, place())
    Training(job).steps.take()
    with RendezvousClient(Address.parse(job.address)) as client:
        eventually(
            lambda: "The store is writing version 1: 50% of 256.1 kB." in render(client.fleet())
        )
        gate.opened.set()
        eventually(lambda: stored(job) and not client.fleet().stores[0].transfer.activity)


@in_a_bucket
def test_a_second_writer_is_refused_until_the_first_has_let_go_or_fallen_silent(
    job, abroad, place, short_leases
):
    abroad.set_policy()
    first = RunningStore(job, place())
    Training(job).step()
    second = RunningStore(abroad, place()).store
    eventually(lambda: not second.running)
    assert "Another store is running on s3://" in second.missed
    first.close()
    (silent := Writer(Storage(place()))).claim(pause=pytest.fail)
    (successor := Writer(Storage(place()))).claim()
    with pytest.raises(NotTheWriter):
        silent.commit("", {1: 1})
    assert successor.head.epoch > silent.head.epoch and Disk(place()).revisions == [1]


@in_a_bucket
def test_a_commit_whose_answer_is_lost_is_made_again(place, monkeypatch):
    (disk := Disk(objects := place())).add(1)
    swap = objects.swap

    def unanswered(*arguments):
        monkeypatch.undo()
        swap(*arguments)
        raise Away("No answer came.")

    monkeypatch.setattr(objects, "swap", unanswered)
    with pytest.raises(BadStore, match="No answer"):
        disk.add(2)
    disk.add(3)
    assert disk.reopened().revisions == [1, 2, 3] and disk.reopened().is_right()


@in_a_bucket
def test_a_buckets_files_outlast_their_revisions_by_a_grace_and_for_a_reader(place, monkeypatch):
    monkeypatch.setattr(writing, "RENEWAL_RECORDS", 2)
    (disk := Disk(place(), count=1)).add(1)
    reader = Disk(place("reader"))
    for number in range(2, 7):
        disk.add(number)
    assert same(reader.read(1), arrays(1))
    monkeypatch.setattr(keeper, "GRACE_SECONDS", 0)
    readers = disk.keeper._store.readers
    with closing(Reporter(place(), lambda: ReaderReport(reading=True))):
        eventually(lambda: readers.look() or (readers.has_news() and readers.reading))
        disk.add(7)
        assert same(reader.read(1), arrays(1))
    readers.look(), readers.has_news()
    disk.add(8)
    with pytest.raises(Missing):
        reader.read(1)
    assert disk.reopened().revisions == [8] and len(place().files_in("sets/default")) < 12


@in_a_bucket
def test_large_files_go_in_parts_and_faults_get_their_names(place):
    objects, data = place(), os.urandom(2 * PIECE_BYTES + 5)
    assert objects.write("large", [data[:7], memoryview(data)[7:]]).nbytes == len(data)
    objects.read_into("large", 3, memory := memoryview(bytearray(len(data) - 3)))
    assert memory == data[3:]
    for offset in (len(data) - 1, len(data) + 1):
        with pytest.raises(Damaged, match="large is damaged: it is cut short"):
            objects.read_into("large", offset, memory[:2])
    with pytest.raises(Damaged, match="has over 9 bytes"):
        objects.read("large", 9)
    with pytest.raises(ZeroDivisionError):
        objects.write("broken", (data * (1 // n) for n in (1, 1, 0)))
    with pytest.raises(Missing):
        objects.read("broken", 9)
    tag = objects.swap("small", b"1", None)
    objects.swap("small", b"2", tag)
    for stale in (None, tag):
        with pytest.raises(Conflict):
            objects.swap("small", b"3", stale)
    with pytest.raises(Away, match=r"Cannot write in s3://.*AccessDenied") as refused:
        place("reader").write("small", [b"4"])
    assert len(str(refused.value)) < 200


def command(environment, *arguments):
    line = [sys.executable, "-m", "kuberefit", *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": WAIT}
    return subprocess.run(line, env=os.environ | environment, **options)


def test_the_commands_take_a_url_and_their_keys_from_the_environment(s3, tmp_path):
    (disk := Disk(s3.bucket(url := s3.url()))).add(1)
    disk.add(2)
    done = command(s3.environment("reader"), "export", url, tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert same(safetensors.numpy.load_file(tmp_path / "out/model.safetensors"), arrays(2))
    wrong = s3.environment() | {"AWS_SECRET_ACCESS_KEY": "s3cret"}
    done = command(wrong, "export", url, tmp_path / "again")
    assert done.returncode == 1 and "SignatureDoesNotMatch" in done.stderr
    assert "s3cret" not in done.stderr and len(done.stderr.splitlines()) == 1
    with pytest.raises(BadStore, match="is not a store"):
        export.export(s3.bucket(s3.url()), tmp_path / "none", "", None, print)


def test_a_server_that_ignores_conditions_is_refused_for_writing(job):
    with Garage() as garage:
        url = garage.start().url()
        done = command(garage.environment(), "store", url, "--rendezvous", job.address)
        assert done.returncode == 1 and "ignores the conditions of a write" in done.stderr
        assert not garage.bucket(url).files_in("")


@pytest.mark.parametrize(
    "url", ["ftp://a/b", "s3://", "s3://key:s3cret@a/b", "az://a/b?sig=s3cret"]
)
def test_an_odd_url_is_refused_and_not_repeated(url):
    with pytest.raises(BadStore, match="A store is a folder, or a URL") as refused:
        objects_at(url)
    assert "s3cret" not in str(refused.value)


def adapters_in(place):
    """The folders of the sets beside the default that the head names, and that have files."""
    storage = Storage(objects := place())
    named = head.parse_head(storage, objects.read_tagged(head.HEAD, head.MAX_HEAD_BYTES)).sets
    filled = {name for name in objects.folders_in("sets") if objects.files_in(f"sets/{name}")}
    return len(named), len(filled)


def stored_tenant(job, name):
    job.callback((tenant := Tenant(job.address, name)).close)
    tenant.publish()
    eventually(lambda: getattr(job.client.status().weight_sets.get(name), "stored_revisions", ()))
    return tenant


@anywhere
def test_a_removal_reaches_the_store_and_the_jobs_that_follow_it(job, abroad, place, monkeypatch):
    monkeypatch.setattr(keeper, "GRACE_SECONDS", 0.5)
    writer = RunningStore(job, place()).store
    follower = RunningStore(abroad, place(), follow=True).store
    host = abroad.enter_context(Host(abroad.address, abroad.folder))
    leaving, staying = (stored_tenant(job, name) for name in "xy")
    eventually(lambda: host.serves(leaving) and host.serves(staying))
    with pytest.raises(RefitError, match="Remove it from the job that writes there"):
        abroad.client.remove("x")
    job.client.remove("x", WAIT)
    assert adapters_in(place)[0] == 1
    eventually(lambda: host.slots.loaded.keys() == {"y"} and adapters_in(place) == (1, 1))
    eventually(lambda: "x" not in writer.holders.keys() | follower.holders.keys())
    for each in (job, abroad):
        eventually(lambda each=each: each.client.status().weight_sets.keys() == {"y"})
    successor = stored_tenant(job, "x")
    eventually(lambda: host.serves(successor))


@in_a_folder
def test_stores_that_were_away_at_a_removal_catch_up(job, abroad, place):
    host = abroad.enter_context(Host(abroad.address, abroad.folder))
    with RunningStore(job, place()), RunningStore(abroad, place(), follow=True):
        tenant = stored_tenant(job, "x")
        eventually(lambda: host.serves(tenant))
    job.client.remove("x", WAIT)
    RunningStore(job, place())
    eventually(lambda: adapters_in(place) == (0, 0))
    eventually(lambda: not place().folders_in("sets") and not job.client.status().weight_sets)
    RunningStore(abroad, place(), follow=True)
    eventually(lambda: not host.slots.loaded)


@in_a_folder
def test_a_removal_leaves_a_following_jobs_own_set_of_that_name(job, abroad, place):
    RunningStore(job, place())
    RunningStore(abroad, place(), follow=True)
    host = abroad.enter_context(Host(abroad.address, abroad.folder))
    for name in "xy":
        stored_tenant(job, name)
    eventually(lambda: host.slots.loaded.keys() == {"x", "y"})
    job.client.remove("x", WAIT)
    eventually(lambda: "x" not in abroad.client.status().weight_sets)
    (own := Tenant(abroad.address, "x")).refit().close()
    abroad.restart_rendezvous()
    eventually(lambda: abroad.client.status().weight_sets.keys() == {"x", "y"})
    job.client.remove("y", WAIT)
    eventually(lambda: "y" not in abroad.client.status().weight_sets)
    assert host.serves(own) and abroad.client.status().weight_sets.keys() == {"x"}


@in_a_folder
def test_a_removal_waits_for_the_store_that_the_spec_has(job, place):
    job.set_policy(writes_a_store=True)
    with RunningStore(job, place()):
        stored_tenant(job, "x")
    with pytest.raises(RefitTimeout, match="the store, which has yet to start"):
        job.client.remove("x", 0.5)
    with ThreadPoolExecutor() as pool:
        removal = pool.submit(lambda: job.client.remove("x", WAIT) or adapters_in(place))
        RunningStore(job, place())
        assert removal.result()[0] == 0


@in_a_bucket
def test_the_next_writer_deletes_the_files_that_a_removal_has_left(job, abroad, place, monkeypatch):
    with RunningStore(job, place()):
        stored_tenant(job, "x")
        job.client.remove("x", WAIT)
    assert adapters_in(place) == (0, 1)
    monkeypatch.setattr(keeper, "GRACE_SECONDS", 0)
    RunningStore(abroad, place())
    eventually(lambda: adapters_in(place) == (0, 0))
    assert not abroad.client.status().weight_sets
