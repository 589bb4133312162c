"""A store whose files others touch, whose reads fail for a while, or which is stopped."""

import errno
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest

from kuberefit import RefitTimeout
from kuberefit.store import chains, files, history, service
from kuberefit.store.files import Damaged, Folder
from kuberefit.store.history import History
from kuberefit.store.keeper import Keeper
from kuberefit.tiles.arena import PatchPlaces
from tests.refit.rig import WAIT, Gate, eventually, weights
from tests.store.rig import Disk, RunningStore, arrays, flip, same
from tests.store.test_service import Training, engine, fill, full, stored


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture(autouse=True)
def quick_audits(monkeypatch):
    monkeypatch.setattr(service, "AUDIT_SECONDS", 0.05)


@pytest.fixture
def unreadable(monkeypatch):
    """The names of the files that give an I/O error, for as long as they are in this set."""
    names = set()

    def failing(path, *arguments, **options):
        if os.path.basename(path) in names:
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
    unreadable.add("00000001.whole")
    model, receiver = engine(job)
    eventually(lambda: "00000001.whole now: Input/output error" in warning(job))
    assert stored(job) == (1, 2)
    unreadable.clear()
    eventually(receiver.update)
    assert model.holds(expected[1])
    eventually(lambda: not warning(job))


@pytest.mark.parametrize("name", ["00000001.whole", "00000002.record"])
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
    unreadable.add("00000001.whole")
    disk.add(2)
    assert disk.revisions == [2] and disk.is_right()


@pytest.mark.parametrize("name", ["00000001.whole", "00000001.record", "*.tiling"])
def test_a_damaged_pin_is_never_deleted_and_a_backup_brings_it_back(job, path, name):
    expected = fill(job, path, 2)
    (victim,) = (path / "sets/default").glob(name)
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
    found = Disk(Folder(path).of_set("")).reopened().read(revision)
    assert same(found, {name: each.numpy() for name, each in training.weights[revision].items()})
    with pytest.raises(files.BadStore, match="Another store"), Folder.owned(path):
        pass


def test_a_disk_that_damages_every_copy_is_neither_filled_nor_kept_busy(job, path, monkeypatch):
    write, writes = chains.write_whole, []

    def damaging(file, version):
        write(file, version)
        flip(Path(file))
        writes.append(file)

    monkeypatch.setattr(chains, "write_whole", damaging)
    monkeypatch.setattr(History, "audit", History.check)
    kept = RunningStore(job, path, revisions=1).store._keepers
    Training(job).steps.take()
    eventually(lambda: "" in kept and kept[""]._rewrites.count >= 4)
    assert len(list(path.glob("sets/*/*.whole"))) <= 3 < len(writes)
    kept[""]._rewrites.at, count = float("inf"), len(writes)
    eventually(lambda: not stored(job))
    assert not kept[""]._due(0) and len(writes) <= count + 1


@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda at: os.truncate(at, 8 << 30), "it has over 1073741824 bytes"),
        (lambda at: os.truncate(at, 64 << 20), "it does not match its checksum"),
        (lambda at: at.unlink() or os.mkfifo(at), "it is not a file"),
        (lambda at: shutil.copy(*at.parent.glob("*.tiling"), at), "it is not a record"),
    ],
)
def test_an_odd_record_is_named_and_takes_no_memory(disk, harm, fault):
    disk.add(1), disk.add(2)
    harm(disk.path / "00000002.record")
    tracemalloc.start()
    disk = disk.reopened()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert disk.revisions == [1] and peak < 8 << 20
    assert f"00000002.record is damaged: {fault}" in str(disk.history.lost[2])


def test_a_tiling_under_anothers_name_is_named(disk):
    disk.add(1), disk.add(2, ranks=2)
    first, second = disk.files("tiling")
    shutil.copy(first, second)
    (error,) = set(disk.reopened().history.lost.values())
    assert isinstance(error, Damaged) and f"{second} is damaged" in str(error)


def test_a_version_reads_no_record_of_the_revisions_before_it(disk, monkeypatch):
    for number in range(1, 9):
        disk.add(number)
    monkeypatch.setattr(history, "read_message", None)
    disk.add(9)
    disk.history.prune(8)
    assert same(disk.read(9), arrays(9))


def test_a_store_that_is_stopped_first_takes_the_newest_version(job, path):
    running = RunningStore(job, path)
    engine(job, rendezvous=job.pod("slow", trigger=0).address)
    training = Training(job)
    training.steps.take()
    eventually(lambda: "" in running.store._keepers and running.store._keepers[""].yielding)
    running.close()
    assert Disk(path / "sets/default").revisions == [1] and not running.store.missed


def test_a_store_that_is_stopped_finishes_the_pull_in_hand(job, path, monkeypatch):
    gate, pull = Gate(job), Keeper._pull
    monkeypatch.setattr(Keeper, "_pull", lambda *arguments: gate() or pull(*arguments))
    store = RunningStore(job, path).store
    Training(job).steps.take()
    assert gate.reached.wait(WAIT)
    store.close(interrupted=lambda: bool(gate.opened.set()))
    assert Disk(path / "sets/default").revisions == [1]


def test_a_store_that_stops_without_the_newest_version_says_so(job, path, monkeypatch):
    monkeypatch.setattr(History, "add", full)
    running, training = RunningStore(job, path), Training(job)
    training.steps.take()
    eventually(lambda: warning(job))
    running.close()
    assert "lacks version 1 of the weight set default" in running.store.missed
    assert "No space left" in running.store.missed


def test_the_command_exits_with_1_if_it_stops_without_the_newest_version(job, path, program):
    with Folder.owned(path):
        (path / "sets").touch()
    store = program("store", path, "--rendezvous", job.address)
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


def test_patches_are_stored_only_on_the_revision_that_they_lead_from(disk, monkeypatch):
    disk.add(1), disk.add(2)
    add = History.add

    def with_patches_from_the_first(self, version):
        unchanged = PatchPlaces.none(len(version.digests), 0)
        add(self, version._replace(patches=unchanged, since=("a", 1)))

    monkeypatch.setattr(History, "add", with_patches_from_the_first)
    disk.add(3, arrays(1))
    assert same(disk.read(3), arrays(1))
