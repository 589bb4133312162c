"""What a store's files hold, after kills, a full disk and damage too."""

import errno
import itertools
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kuberefit.store import chains
from kuberefit.store.files import MARKER, BadStore, Damaged, Folder
from tests.store.rig import Disk, arrays, flip, same

MODEL_BYTES = sum(array.nbytes for array in arrays(1).values())


def keep(disk, number, count, target=None, **cut):
    disk.add(number, **cut)
    disk.history.prune(count, [("a", target)])


def test_the_last_revisions_are_one_whole_copy_and_changes_however_they_are_cut(disk):
    for number in range(1, 31):
        keep(disk, number, 10, ranks=1 + number // 7 % 3, columns=[5, 9][: number // 4 % 3])
        assert len(disk.files("whole")) == 1
        assert sum(path.stat().st_size for path in disk.files("changes")) < 0.2 * MODEL_BYTES
    for each in (disk, disk.reopened()):
        assert each.revisions == list(range(21, 31)) and each.is_right()
    assert len(disk.files("dropped")) < 5
    assert {path.stem for path in disk.files("tiling")} == disk.history.cuts.keys()


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0.01, 0.1, 1]), st.integers(1, 3), st.booleans()), max_size=9
    ),
    st.integers(1, 4),
)
def test_any_series_of_steps_reads_back_exactly(tmp_path_factory, steps, count):
    disk, random = Disk(tmp_path_factory.mktemp("disk") / "sets" / "x"), np.random.default_rng(0)
    tensors, versions = arrays(1), {}
    for number, (share, ranks, cut) in enumerate(steps, 1):
        for name, array in list(tensors.items()):
            changed = random.random(array.shape) < share * random.integers(2)
            tensors[name] = np.where(changed, array + 1, array).astype(array.dtype)
        versions[number] = dict(tensors)
        keep(disk, number, count, tensors=tensors, ranks=ranks, columns=[8] * cut)
    disk = disk.reopened()
    assert disk.revisions == list(versions)[-count:]
    assert all(same(disk.read(number), versions[number]) for number in disk.revisions)


def test_a_revision_interns_no_name_which_python_would_keep_for_good(disk, monkeypatch):
    keep(disk, 1, 2)
    interned = set()
    monkeypatch.setattr(sys, "intern", lambda name: interned.add(name) or name)
    for number in range(2, 12):
        keep(disk, number, 2)
    assert not [name for name in interned if name.startswith("000000")]
    assert not (disk.path / "00000002.changes").exists()


def test_a_dense_step_or_another_model_begins_a_new_whole_copy(disk):
    dense = {name: np.asarray(array + 1) for name, array in arrays(1).items()}
    versions = [arrays(1), dense, {"other": np.arange(9.0)}]
    for number, tensors in enumerate(versions, 1):
        keep(disk, number, 2, tensors=tensors)
    assert len(disk.files("whole")) == 2 and not disk.files("changes")
    assert same(disk.read(2), dense) and same(disk.read(3), versions[2])


def test_a_pinned_revision_stays_and_costs_at_most_two_more_copies(disk):
    for number in range(1, 140):
        keep(disk, number, 3, target=2)
        data = [*disk.files("whole"), *disk.files("changes")]
        assert sum(path.stat().st_size for path in data) < 3.1 * MODEL_BYTES
    assert disk.revisions == [2, 137, 138, 139] and disk.reopened().is_right()
    keep(disk, 140, 3)
    assert disk.revisions == [138, 139, 140] and len(disk.files("whole")) == 1


def test_a_kill_at_any_step_loses_at_most_the_version_being_written(disk, tmp_path, monkeypatch):
    moments, seen = [], set()

    def noting(call):
        def noted(*arguments, **options):
            left = frozenset((p.name, open(p, "rb").read()) for p in disk.path.glob("*"))  # noqa: SIM115
            if left not in seen:
                seen.add(left)
                moments.append((stored, shutil.copytree(disk.path, tmp_path / str(len(seen)))))
            return call(*arguments, **options)

        return noted

    disk.add(stored := 1)
    with monkeypatch.context() as patch:
        for name in ("open", "rename", "replace", "unlink", "fsync"):
            patch.setattr(os, name, noting(getattr(os, name)))
        patch.setattr(chains, "fold", noting(chains.fold))
        for number in range(2, 11):
            disk.add(number, ranks=1 + number // 4)
            stored = number
            disk.history.prune(3)
    assert len(moments) > 50 and not (disk.path / "00000002.changes").exists()
    for stored, path in moments:
        left = Disk(path).reopened()
        assert not left.history.damage and left.is_right()
        assert set(left.revisions) >= set(range(max(stored - 2, 1), stored + 1))
        keep(left, 20, 1)
        assert left.reopened().revisions == [20] and left.is_right()
        assert not left.files("partial") and len(left.files("whole")) == 1


def test_no_file_takes_its_name_while_a_power_cut_could_still_undo_a_write(disk, monkeypatch):
    flushed, renamed, names, replace = {}, [], set(), os.replace

    def fsync(descriptor):
        if (file := Path(f"/proc/self/fd/{descriptor}")).is_file():
            flushed[file.stat().st_ino] = file.read_bytes()
        elif file.samefile(disk.path):
            renamed.clear()
        for file in disk.path.iterdir():
            assert file.suffix in (".partial", ".dropped") or file.name in names

    def checked(old, new):
        assert not renamed, "A power cut could keep this name and lose the one before it."
        for file in disk.path.iterdir():
            assert file.read_bytes() == flushed.get(file.stat().st_ino), file.name
        replace(old, new)
        renamed.append(new)
        names.add(os.path.basename(new))

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "replace", checked)
    for number in range(1, 12):
        keep(disk, number, 2)
    assert flushed and not (disk.path / "00000002.changes").exists()


def test_a_disk_that_fills_at_any_write_loses_only_that_version(tmp_path, monkeypatch):
    for failing in itertools.count():
        disk, calls = Disk(tmp_path / str(failing) / "sets" / "x"), itertools.count()

        def fsync(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        for number in range(1, 9):
            before = disk.revisions
            try:
                keep(disk, number, 2, ranks=1 + number // 3)
            except OSError:
                left = disk.reopened()
                assert set(left.revisions) >= set(before[-1:]) and left.is_right()
                assert not left.history.lost and not disk.files("partial")
        assert disk.reopened().revisions[-1] >= 7 and disk.reopened().is_right()
        if next(calls) <= failing:
            break
    assert failing > 40


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_last(path):
    flip(path, -1)


@pytest.mark.parametrize("harm", [flip_last, truncate, Path.unlink])
@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("00000001.whole", []),
        ("00000001.record", []),
        ("00000003.changes", [1, 2]),
        ("00000003.record", [1, 2]),
        ("00000004.changes", [1, 2, 3]),
        ("*.tiling", []),
    ],
)
def test_a_damaged_file_is_named_and_costs_what_builds_on_it(disk, harm, name, left):
    for number in range(1, 5):
        disk.add(number)
    (victim,) = disk.path.glob(name)
    harm(victim)
    disk = disk.reopened()
    assert disk.revisions == left and disk.is_right()
    assert all(str(victim) in str(error) for error in disk.history.lost.values())
    assert disk.history.lost

    present = set(disk.path.iterdir())
    keep(disk, 5, 4)
    assert disk.revisions == [*left, 5] and present <= set(disk.path.iterdir())
    for number in range(6, 9):
        keep(disk, number, 4)
    disk = disk.reopened()
    assert disk.revisions == [5, 6, 7, 8] and disk.is_right() and not disk.history.damage


@pytest.mark.parametrize("harm", [flip_last, Path.unlink])
@pytest.mark.parametrize("name", ["*.tiling", "00000002.record"])
def test_a_record_or_tiling_that_goes_bad_under_a_running_store_is_written_again(disk, harm, name):
    for number in range(1, 4):
        disk.add(number)
    harm(*disk.path.glob(name))
    keep(disk, 4, 3)
    disk = disk.reopened()
    assert disk.revisions == [2, 3, 4] and disk.is_right()


def test_a_backup_of_a_tiling_brings_back_revisions_that_were_folded(disk):
    for number in range(1, 9):
        disk.add(number)
    disk.history.prune(4, thoroughly=True)
    (tiling,) = disk.files("tiling")
    backup = tiling.read_bytes()
    flip(tiling)
    keep(disk.reopened(), 9, 4, ranks=2)
    tiling.write_bytes(backup)
    disk = disk.reopened()
    assert disk.revisions == [5, 6, 7, 8, 9] and disk.is_right()


def test_damage_that_comes_later_stops_a_read_and_a_fold(disk):
    for number in range(1, 9):
        disk.add(number)
    flip(disk.files("whole")[0])
    with pytest.raises(Damaged, match=r"00000001\.whole is damaged"):
        disk.read(8)
    with pytest.raises(Damaged, match=r"00000001\.whole is damaged"):
        disk.history.prune(1)


def test_names_never_become_paths(disk, tmp_path):
    with Folder.owned(tmp_path / "store") as folder:
        path = folder.of_set("../../up/\0")
        Disk(path).add(1)
    assert path.parent == tmp_path / "store" / "sets" and path.name.isalnum()
    assert not [each for each in tmp_path.rglob("*") if "embed" in each.name]


def test_a_folder_has_one_writer_and_a_known_format(tmp_path):
    (tmp_path / "lost+found").mkdir()
    with pytest.raises(BadStore, match="is not a store"):
        Folder(tmp_path)
    with Folder.owned(tmp_path) as folder:
        with pytest.raises(BadStore, match="Another store is running"), Folder.owned(tmp_path):
            pass
        with Folder(tmp_path).reading(), folder.pruning() as alone:
            assert not alone
    for text, error in [('{"format": 2}', "format 2.*only format 1"), ('{"form', "is damaged")]:
        (tmp_path / MARKER).write_text(text)
        with pytest.raises(BadStore, match=error), Folder.owned(tmp_path):
            pass
        assert (tmp_path / MARKER).read_text() == text
