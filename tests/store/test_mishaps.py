"""A store whose files others touch, whose reads fail for a while, or which is stopped."""

import errno
import os
import shutil
import time
import tracemalloc

import pytest

from kuberefit import RefitTimeout
from kuberefit.store import files, service
from kuberefit.store.files import Folder
from kuberefit.store.keeper import Keeper
from kuberefit.store.objects import BadStore, Damaged, Objects
from kuberefit.store.writing import Upload
from tests.refit.rig import WAIT, Gate, eventually, weights
from tests.store.rig import Disk, RunningStore, arrays, file_in, flip, same
from tests.store.test_service import Training, engine, fill, no_room, stored


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture(autouse=True)
def quick_audits(monkeypatch):
    monkeypatch.setattr(service, "AUDIT_SECONDS", 0.05)


@pytest.fixture
def unreadable(monkeypatch):
    """Files give an I/O error for as long as the ends of their names are in this set."""
    names = set()

    def failing(path, *arguments, **options):
        if str(path).endswith(tuple(names)):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return open(path, *arguments, **options)

    monkeypatch.setattr(files, "open", failing, raising=False)
    return names


def warning(job):
    return job.client.status().warning or ""


def test_a_pinned_revision_that_cannot_be_read_for_a_while_is_served_afterwards(
    job, path, unreadable
):
    expected = fill(job, path, 2)
    job.set_policy(hold_target=True, target_revision=1, pin_revision=1)
    RunningStore(job, path)
    eventually(lambda: stored(job))
    unreadable.update([".whole", ".changes"])
    model, receiver = engine(job)
    eventually(lambda: "now: Input/output error" in warning(job))
    unreadable.clear()
    eventually(receiver.update)
    assert model.holds(expected[1])
    eventually(lambda: not warning(job))


@pytest.mark.parametrize("name", ["00000001.0.whole", "00000002.record"])
def test_a_file_that_cannot_be_read_at_the_start_is_tried_again(job, path, unreadable, name):
    fill(job, path, 2)
    unreadable.add(name)
    RunningStore(job, path)
    eventually(lambda: name in warning(job))
    assert 2 not in stored(job)
    unreadable.clear()
    eventually(lambda: stored(job) == (1, 2) and not warning(job))


def test_a_file_that_stays_unreadable_keeps_no_later_version_out(disk, unreadable):
    disk.add(1)
    unreadable.add("00000001.0.whole")
    (disk := Disk(disk.root)).add(2)
    assert disk.revisions == [2] and disk.is_right()


@pytest.mark.parametrize("name", ["1.0.whole", "1.record", "*.tiling"])
def test_a_damaged_pin_is_never_deleted_and_a_backup_brings_it_back(job, path, name):
    expected = fill(job, path, 2)
    victim = file_in(path, name)
    backup = victim.read_bytes()
    flip(victim)
    job.set_policy(hold_target=True, target_revision=1, pin_revision=1)
    RunningStore(job, path, revisions=1)
    eventually(lambda: warning(job))
    training = Training(job, size=3)
    last = [training.step() for _ in range(4)][-1]
    eventually(lambda: stored(job) == (last,))
    victim.write_bytes(backup)
    eventually(lambda: 1 in stored(job))
    model, receiver = engine(job)
    eventually(receiver.update)
    assert model.holds(expected[1])


@pytest.mark.parametrize("removed", ["sets/default", "."])
def test_what_is_removed_is_no_longer_listed_and_the_store_goes_on(job, path, removed):
    RunningStore(job, path)
    training = Training(job)
    training.step(), training.step()
    (path / removed).resolve().rename(path.with_name("trash"))
    eventually(lambda: 1 not in stored(job))
    revision = training.step()
    found = Disk(path).reopened().read(revision)
    assert same(found, {name: each.numpy() for name, each in training.weights[revision].items()})
    with pytest.raises(BadStore, match="Another store"):
        Folder(path).lock()


def test_a_disk_that_damages_every_copy_is_not_kept_busy(job, path, monkeypatch):
    write, writes = Folder.write, []

    def damaging(self, name, *arguments):
        stamp = write(self, name, *arguments)
        if name.endswith(".0.whole"):
            flip(path / name)
            writes.append(name)
        return stamp

    monkeypatch.setattr(Folder, "write", damaging)
    RunningStore(job, path, revisions=1)
    Training(job).steps.take()
    eventually(lambda: len(writes) == 2 and "is damaged" in warning(job))
    time.sleep(1.5)
    assert len(writes) == 2


@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda at: os.truncate(at, 8 << 30), "it has over 1073741824 bytes"),
        (lambda at: os.truncate(at, 64 << 20), "it does not match its checksum"),
        (lambda at: at.unlink() or os.mkfifo(at), "it is not a file"),
        (lambda at: shutil.copy(*at.parent.glob("*.tiling"), at), "it is not what its name says"),
    ],
)
def test_an_odd_record_is_named_and_takes_no_memory(disk, harm, fault):
    disk.add(1), disk.add(2)
    harm(file_in(disk.root, "2.record"))
    tracemalloc.start()
    disk = disk.reopened()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert disk.revisions == [1] and peak < 8 << 20
    assert f"00000002.record is damaged: {fault}" in str(disk.history.lost.popitem()[1])


def test_a_tiling_under_anothers_name_is_named(disk):
    disk.add(1), disk.add(2, ranks=2)
    first, second = disk.files("tiling")
    shutil.copy(first, second)
    errors = disk.reopened().history.lost.values()
    assert {(type(each), each.name.endswith(second.name)) for each in errors} == {(Damaged, True)}


def test_a_version_reads_no_record_of_the_revisions_before_it(disk, monkeypatch):
    for number in range(1, 9):
        disk.add(number)
    monkeypatch.setattr(Objects, "read_message", None)
    disk.add(9)
    assert same(disk.read(9), arrays(9))


def test_a_store_that_is_stopped_first_takes_the_newest_version(job, path):
    running = RunningStore(job, path)
    engine(job, rendezvous=job.pod("slow", trigger=0).address)
    training = Training(job)
    training.steps.take()
    eventually(lambda: "" in running.store.holders and running.store.holders[""].yielding)
    running.close()
    assert Disk(path).revisions == [1] and not running.store.missed


def test_a_store_that_is_stopped_finishes_the_pull_in_hand(job, path, monkeypatch):
    gate, pull = Gate(job), Keeper._pull
    monkeypatch.setattr(Keeper, "_pull", lambda *arguments: gate() or pull(*arguments))
    store = RunningStore(job, path).store
    Training(job).steps.take()
    assert gate.reached.wait(WAIT)
    store.close(interrupted=lambda: bool(gate.opened.set()))
    assert Disk(path).revisions == [1]


def test_a_store_that_stops_without_the_newest_version_says_so(job, path, monkeypatch):
    monkeypatch.setattr(Upload, "run", no_room)
    running, training = RunningStore(job, path), Training(job)
    training.steps.take()
    eventually(lambda: warning(job))
    running.close()
    assert "lacks version 1 of the weight set default" in running.store.missed
    assert "No space left" in running.store.missed


def test_the_command_exits_with_1_if_it_stops_without_the_newest_version(job, path, program):
    store = program("store", path, "--rendezvous", job.address)
    eventually((path / "head").exists)
    (path / "sets").touch()
    Training(job).steps.take()
    eventually(lambda: "Not a directory" in warning(job))
    store.terminate()
    assert store.wait(WAIT) == 1


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_another_jobs_folder_is_left_alone_until_a_user_hands_it_over(job, path):
    expected = fill(job, path, 2)
    for _ in range(2):  # The folder takes the first job's name, and then is that job's own.
        job.restart_rendezvous()
        job.set_policy(job="theirs")
        with RunningStore(job, path):
            eventually(lambda: stored(job) == (1, 2) and (path / "job").exists())
    job.restart_rendezvous()
    job.set_policy(job="ours")
    theirs = contents(path)
    RunningStore(job, path, revisions=1)
    job.publisher(weights(1), name="ours", transport="auto").publish(1)
    job.client.wait(1, WAIT, state="committed", name="ours")
    model, receiver = engine(job)
    eventually(lambda: "the job theirs, and this one is ours" in warning(job))
    assert warning(job).endswith(f"delete {path / 'job'}.")
    with pytest.raises(RefitTimeout):
        receiver.update(2, 0.3)
    assert model.untouched and not stored(job) and contents(path) == theirs

    (path / "job").unlink()
    eventually(receiver.update)
    assert model.holds(expected[2]) and (path / "job").read_text() == "ours\n"
