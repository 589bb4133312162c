"""What a store's files hold, after kills, a full disk and damage too."""

import errno
import itertools
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kuberefit.store import storage, writing
from kuberefit.store.files import MARKER, Folder
from kuberefit.store.objects import BadStore, Damaged
from kuberefit.store.storage import Storage
from tests.store.rig import Disk, arrays, file_in, flip, same

MODEL_BYTES = sum(array.nbytes for array in arrays(1).values())


@pytest.fixture
def quick_renewals(monkeypatch):
    monkeypatch.setattr(writing, "RENEWAL_RECORDS", 4)


def test_the_last_revisions_take_little_more_than_one_copy_however_they_are_cut(tmp_path):
    disk, sizes = Disk(tmp_path, count=10), []
    for number in range(1, 101):
        disk.add(number, ranks=1 + number // 7 % 3, columns=[5, 9][: number // 4 % 3])
        sizes.append(disk.nbytes)
    assert np.mean(sizes) < 1.8 * MODEL_BYTES and not list(disk.path.glob("*-00000001.*"))
    for each in (disk, disk.reopened()):
        assert each.revisions == list(range(91, 101)) and each.is_right()
    assert {path.stem for path in disk.files("tiling")} == disk.history.cuts.keys()


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0.01, 0.1, 1]), st.integers(1, 3), st.booleans()), max_size=9
    ),
    st.integers(1, 6),
    st.randoms(),
)
def test_any_series_of_steps_reads_back_exactly_in_any_order(tmp_path_factory, steps, count, order):
    disk, random = Disk(tmp_path_factory.mktemp("disk"), count=count), np.random.default_rng(0)
    tensors, versions = arrays(1), {}
    for number, (share, ranks, cut) in enumerate(steps, 1):
        for name, array in list(tensors.items()):
            changed = random.random(array.shape) < share * random.integers(2)
            tensors[name] = np.where(changed, array + 1, array).astype(array.dtype)
        versions[number] = dict(tensors)
        disk.add(number, tensors=tensors, ranks=ranks, columns=[8] * cut)
    disk, copy = disk.reopened(), None
    assert disk.revisions == list(versions)[-count:]
    for number in order.sample(2 * disk.revisions, 2 * len(disk.revisions)):
        assert same(disk.read(number, copy), versions[number])
        copy = disk.last_read


def test_a_copy_reaches_an_older_or_a_far_later_revision_by_the_changes_alone(disk, monkeypatch):
    for number in range(1, 9):
        disk.add(number)
    disk.read(2)
    read, names = Folder.read_into, set()
    monkeypatch.setattr(Folder, "read_into", lambda *a: names.add(a[1]) or read(*a))
    for number in (8, 1):
        assert same(disk.read(number, disk.last_read), arrays(number))
        patches = disk.last_read.tiles.log.steps[-1]
        assert 0 < patches.used < 0.1 * MODEL_BYTES
    assert {name.rpartition(".")[2] for name in names} == {"changes"}


def test_a_revision_interns_no_name_which_python_would_keep_for_good(
    tmp_path, monkeypatch, quick_renewals
):
    (disk := Disk(tmp_path, count=2)).add(1)
    interned = set()
    monkeypatch.setattr(sys, "intern", lambda name: interned.add(name) or name)
    for number in range(2, 12):
        disk.add(number)
    assert not [name for name in interned if "000000" in name]
    assert len(disk.files("changes")) < 8


def test_a_dense_step_or_another_model_is_stored_whole(tmp_path):
    disk, dense = Disk(tmp_path, count=2), {n: np.asarray(a + 1) for n, a in arrays(1).items()}
    dense["../embed"] = dense["../embed"] * np.float32(1.1)
    versions = [arrays(1), dense, {"other": np.arange(9.0)}]
    for number, tensors in enumerate(versions, 1):
        disk.add(number, tensors=tensors)
    assert not disk.files("changes") and disk.nbytes < 1.1 * MODEL_BYTES
    assert same(disk.read(2), dense) and same(disk.read(3), versions[2])


def test_a_pinned_revision_stays_and_costs_one_more_copy(tmp_path):
    disk = Disk(tmp_path, count=3)
    disk.policy.target_revision = 2
    for number in range(1, 100):
        disk.add(number)
    assert disk.revisions == [2, 97, 98, 99] and disk.reopened().is_right()
    assert 2 * MODEL_BYTES < disk.nbytes < 3.4 * MODEL_BYTES and len(disk.files("record")) < 60
    disk.policy.target_revision = 0
    disk.add(100)
    assert disk.revisions == [98, 99, 100] and not list(disk.path.glob("*-00000001.*"))


def at_each_step(root, tmp_path, monkeypatch, label):
    """Copy the store wherever a kill could leave it differently. Gives (label(), path) pairs."""
    moments, seen = [], set()

    def noting(call):
        def noted(*arguments, **options):
            if not noting.busy:
                noting.busy = True
                files = (each for each in root.rglob("*") if each.is_file())
                left = frozenset((str(each), each.read_bytes()) for each in files)
                if left not in seen:
                    seen.add(left)
                    moments.append((label(), shutil.copytree(root, tmp_path / str(len(seen)))))
                noting.busy = False
            return call(*arguments, **options)

        return noted

    noting.busy = False
    for name in ("open", "replace", "unlink", "fsync"):
        monkeypatch.setattr(os, name, noting(getattr(os, name)))
    return moments


@pytest.fixture
def one_thread(monkeypatch):
    monkeypatch.setattr(storage, "WORKERS", 1)
    monkeypatch.setattr(Storage, "work", lambda self, task, items: map(task, items))
    monkeypatch.setattr(Storage, "prefetch", lambda self, task, items, *_: map(task, items))


def test_a_kill_at_any_step_loses_at_most_the_version_being_written(
    tmp_path, monkeypatch, quick_renewals, one_thread
):
    (disk := Disk(tmp_path / "store", count=3)).add(stored := 1)
    with monkeypatch.context() as patch:
        moments = at_each_step(disk.root, tmp_path, patch, lambda: stored)
        for number in range(2, 9):
            disk.add(number, ranks=1 + number // 4)
            stored = number
    assert len(moments) > 50 and not list(disk.path.glob("*-00000001.*"))
    for stored, path in moments:
        left = Disk(path, count=1).reopened()
        assert not left.history.lost and left.is_right()
        assert set(left.revisions) >= set(range(max(stored - 1, 1), stored + 1))
        left.add(20)
        assert left.reopened().revisions == [20] and left.is_right()
        assert not left.files("partial") and left.nbytes < 1.3 * MODEL_BYTES


def test_a_kill_while_format_1_is_migrated_loses_nothing(
    tmp_path, monkeypatch, quick_renewals, one_thread
):
    root = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "store")
    disk = Disk(root, count=4)
    with monkeypatch.context() as patch:
        moments = at_each_step(root, tmp_path, patch, lambda: None)
        disk.add(10)
    assert {Disk(path).storage.format for _, path in moments} == {1, 2}
    for _, path in moments:
        for _ in range(2):
            left = Disk(path).reopened()
            assert left.revisions[:3] == [7, 8, 9] and left.is_right() and not left.history.lost
            assert Disk(path, "math").revisions == [1]
            left.open_keeper()
    assert disk.record(10).covered.all(), "The first new version builds on the old files."
    for number in range(11, 20):
        disk.add(number)
    assert not list(disk.path.glob("0*")) and disk.reopened().is_right()


def test_a_whole_copy_of_format_1_that_goes_missing_is_written_again(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "STRETCH_BYTES", 1024)
    root = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "store")
    (keeper := (disk := Disk(root, "math")).open_keeper())._verify()
    disk.files("whole")[0].unlink()
    keeper.audit()
    keeper._maintain()
    assert len(keeper.copy.held) > 1 and disk.reopened().revisions == [1] and disk.is_right()


@pytest.mark.parametrize("fixture", ["format_1", "format_2"])
def test_a_store_of_each_format_opens_whole(fixture):
    root = Path(__file__).with_name(fixture)
    disk = Disk(root).reopened()
    assert disk.revisions == [7, 8, 9] and disk.is_right() and not disk.history.lost
    assert same(Disk(root, "math").read(1), arrays(1))


def test_no_file_takes_its_name_while_a_power_cut_could_still_undo_a_write(
    tmp_path, monkeypatch, quick_renewals, one_thread
):
    disk, flushed, renamed, replace = Disk(tmp_path, count=2), {}, [], os.replace

    def fsync(descriptor):
        if (file := Path(f"/proc/self/fd/{descriptor}")).is_file():
            flushed[file.stat().st_ino] = file.read_bytes()
        elif renamed and file.samefile(os.path.dirname(renamed[0])):
            renamed.clear()

    def checked(old, new):
        assert not renamed, "A power cut could keep this name and lose the one before it."
        assert Path(old).read_bytes() == flushed[os.stat(old).st_ino]
        assert not os.path.exists(new) or new.endswith("/head"), "Only the head ever changes."
        replace(old, new)
        renamed.append(new)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "replace", checked)
    for number in range(1, 12):
        disk.add(number)
    assert flushed and not list(disk.path.glob("*-00000001.*"))


def test_a_disk_that_fills_at_any_write_loses_only_that_version(
    tmp_path, monkeypatch, quick_renewals
):
    for failing in itertools.count():
        disk, calls = Disk(tmp_path / str(failing), count=2), itertools.count()
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        disk.open_keeper()

        def fsync(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        for number in range(1, 6):
            before = disk.revisions
            try:
                disk.add(number, ranks=1 + number // 3)
            except BadStore as error:
                assert "No space left" in str(error)
                left = disk.reopened()
                assert set(left.revisions) >= set(before[-1:]) and left.is_right()
                assert not left.history.lost and not disk.files("partial")
        assert disk.reopened().revisions[-1] >= 4 and disk.reopened().is_right()
        if next(calls) <= failing:
            break
    assert failing > 30


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("harm", [flip, truncate, Path.unlink])
@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("1.0.whole", []),
        ("1.record", []),
        ("3.changes", [1, 2]),
        ("3.record", [1, 2]),
        ("4.changes", [1, 2, 3]),
        ("*.tiling", []),
    ],
)
def test_a_damaged_file_is_named_and_costs_what_builds_on_it(tmp_path, harm, name, left):
    disk = Disk(tmp_path, count=4)
    for number in range(1, 5):
        disk.add(number)
    harm(victim := file_in(tmp_path, name))
    disk = disk.reopened()
    assert disk.revisions == left and disk.is_right()
    assert all(str(victim) in str(error) for error in disk.history.lost.values())
    assert disk.history.lost

    present = set(disk.path.iterdir())
    disk.add(5, ranks=2)
    assert disk.revisions == [*left, 5] and present <= set(disk.path.iterdir())
    for number in range(6, 9):
        disk.add(number, ranks=2)
    disk = disk.reopened()
    assert disk.revisions == [5, 6, 7, 8] and disk.is_right() and not disk.history.lost


def test_a_version_on_a_damaged_tiling_writes_that_again(disk):
    disk.add(1)
    flip(*disk.files("tiling"))
    (disk := disk.reopened()).add(2)
    assert disk.reopened().revisions == [1, 2] and disk.reopened().is_right()


@pytest.mark.parametrize("harm", [flip, Path.unlink])
@pytest.mark.parametrize("name", ["*.tiling", "2.record", "head"])
def test_a_small_file_that_goes_bad_under_a_running_store_is_written_again(tmp_path, harm, name):
    disk = Disk(tmp_path, count=3)
    for number in range(1, 4):
        disk.add(number)
    harm(tmp_path / "head" if name == "head" else file_in(tmp_path, name))
    disk.add(4)
    disk = disk.reopened()
    assert disk.revisions == [2, 3, 4] and disk.is_right()


@pytest.mark.parametrize("harm", [flip, Path.unlink])
def test_without_its_head_a_store_opens_from_its_records(
    tmp_path, harm, quick_renewals, monkeypatch
):
    disk = Disk(tmp_path, count=3)
    for number in range(1, 12):
        disk.add(number)
    harm(tmp_path / "head")
    disk = disk.reopened()
    assert disk.revisions[-3:] == [9, 10, 11] and disk.is_right() and not disk.history.lost
    monkeypatch.setattr(time, "time", lambda: 5)  # The next writer's clock is behind.
    disk.add(12)
    assert disk.reopened().revisions == [10, 11, 12]


def test_damage_that_comes_later_stops_a_read(disk):
    for number in range(1, 9):
        disk.add(number)
    flip(victim := file_in(disk.root, "1.1.whole"))
    with pytest.raises(Damaged, match=f"{victim} is damaged"):
        disk.read(8)


def test_changes_that_are_sound_but_of_other_weights_are_never_taken(disk, tmp_path):
    """Their checksums match, so only the trainer's digests can tell."""
    other = Disk(tmp_path / "other")
    for each, version in ((disk, 2), (other, 3)):
        each.add(1), each.add(2, arrays(version))
    ours, theirs = disk.record(2), other.record(2)
    ours.message.frames = theirs.message.frames
    disk.objects.write_message(ours.name, ours.message)
    shutil.copy(other.root / theirs.changes_name, disk.root / ours.changes_name)
    disk = Disk(disk.root)
    disk.read(1)
    for copy in (disk.last_read, None):
        with pytest.raises(Damaged, match="does not lead to the trainer's digests"):
            disk.read(2, copy)


def test_names_never_become_paths(tmp_path):
    (disk := Disk(tmp_path / "store", "../../up/\0")).add(1)
    assert disk.path.parent == tmp_path / "store" / "sets" and disk.path.name.isalnum()
    assert not [each for each in tmp_path.rglob("*") if "embed" in each.name]


def test_a_folder_has_one_writer_and_a_known_format(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (folder := Folder(tmp_path)).lock()
    Disk(folder).add(1)
    with pytest.raises(BadStore, match="Another store is running"):
        Folder(tmp_path).lock()
    with Folder(tmp_path).reading(), folder.pruning() as alone:
        assert not alone
    folder.unlock()
    for text, error in [('{"format": 3}', "format 3.*formats 1 and 2"), ('{"form', "is damaged")]:
        (tmp_path / MARKER).write_text(text)
        with pytest.raises(BadStore, match=error):
            Disk(tmp_path).add(2)
        assert (tmp_path / MARKER).read_text() == text
