"""`kuberefit export`: a stored revision as a checkpoint that transformers or PEFT would save."""

import json
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import xxhash

from kuberefit.errors import RefitError
from kuberefit.net.protocol import DEFAULT_NAME
from kuberefit.store import checkpoints
from kuberefit.store.configs import as_json, small_files
from kuberefit.store.files import MARKER, replacing
from kuberefit.store.head import HEAD, MAX_HEAD_BYTES, head_or_listing
from kuberefit.store.headers import Stored, make_header
from kuberefit.store.history import History
from kuberefit.store.objects import BadStore, Damaged, Objects
from kuberefit.store.readers import Reporter
from kuberefit.store.reading import Window, read_stretch
from kuberefit.store.record import Record, folder_of
from kuberefit.store.storage import Storage
from kuberefit.tiles.catalog import Catalog, TensorSpec
from kuberefit.v1.store_pb2 import ReaderReport

FILE_BYTES = 5 * 10**9


def export(
    objects: Objects,
    out: Path,
    weight_set: str,
    revision: int | None,
    on_progress: Callable[[int, int], None],
) -> Record:
    """Write a revision to `out`. `on_progress` is told the bytes that are done, and their total."""
    if present := [*out.glob("*.safetensors"), *out.glob(checkpoints.INDEX)]:
        raise RefitError(f"{min(present)} exists. Export into a folder that has no checkpoint.")
    with ExitStack() as stack:
        storage = stack.enter_context(closing(Storage(objects)))
        if not storage.read_marker():
            raise BadStore(f"{objects.url} is not a store, since it has no {MARKER}.")
        stack.enter_context(objects.reading())
        if not objects.is_local:
            stack.enter_context(closing(Reporter(objects, lambda: ReaderReport(reading=True))))
        history = _open(storage, weight_set)
        record = _choose(history, revision, f"{objects.url} has no", weight_set or DEFAULT_NAME)
        reader = _Reader(history, record)
        catalog = record.cut.tiling.catalog
        files = small_files(catalog, partial(_hash_of, reader))
        try:
            absent = {name: data for name, data in files.items() if _is_absent(out, name, data)}
            _write(reader, catalog, absent, out, on_progress)
        except OSError as error:
            raise RefitError(f"Cannot write to {out}: {error.strerror}.") from None
    return record


class _Reader:
    """Reads a revision's stretches, each checked and with its tensors back to back."""

    def __init__(self, history: History, record: Record) -> None:
        self.history, self.cut = history, record.cut
        self._read = partial(read_stretch, history, record, record.read_digests())

    def read(self, stretch: int) -> Window:
        while True:
            try:
                window = self._read(stretch)
                break
            except Damaged as error:
                if not self.history.condemn(error):  # Or there may be another route.
                    raise
        window.recut(self.cut.uncut)
        return window


def _open(storage: Storage, weight_set: str) -> History:
    head = head_or_listing(storage, storage.objects.read_tagged(HEAD, MAX_HEAD_BYTES))

    def history_of(folder: str) -> History:
        history = History(storage, folder)
        history.open(head.sets[folder])
        return history

    if folder_of(weight_set) not in head.sets:
        names = (history_of(each).weight_set for each in list(head.sets))
        sets = ", ".join(sorted(name or DEFAULT_NAME for name in names if name is not None))
        raise BadStore(
            f"{storage.objects.url} has no weight set {weight_set or DEFAULT_NAME}. "
            f"It has: {sets or 'none'}."
        )
    return history_of(folder_of(weight_set))


def _choose(history: History, revision: int | None, lacks: str, weight_set: str) -> Record:
    """Find the revision, or else the newest. An older one never stands in for a damaged one."""
    sound, lost = history.sound, history.lost
    found = next((r for r in reversed(sound) if revision in (None, r.commit.revision)), None)
    if found and (revision or found.number > max(lost, default=0)):
        return found
    meant = "newest revision" if revision is None else f"revision {revision}"
    stored = ", ".join(str(record.commit.revision) for record in sound) or "none"
    damage = f" {lost[max(lost)]}" if lost else ""
    raise BadStore(
        f"{lacks} {meant} of the weight set {weight_set}.{damage} Stored revisions: {stored}."
    )


def _hash_of(reader: _Reader, name: str) -> bytes:
    cut, number = reader.cut, reader.cut.catalog.index[name]
    if not (nbytes := cut.catalog.tensors[name].nbytes):
        return b""
    window = reader.read(next(n for n, tensors in enumerate(cut.stretches) if number in tensors))
    (offset,) = window.part.offsets[window.part.boxes.tensor == number]
    return xxhash.xxh3_128_digest(window.bytes[offset : offset + nbytes].data)


def _is_absent(out: Path, name: str, content: bytes) -> bool:
    """Tell whether a small file is yet to be written. Raise if another has its place."""
    path = out / name
    if path.parent != out and path.parent.is_symlink():
        raise RefitError(f"{path.parent} is a link. Move it away.")
    if not path.exists():
        return True
    found = checkpoints.read_bytes(path, checkpoints.MAX_SIDE_BYTES)
    with suppress(ValueError, RecursionError):
        if found == content or json.loads(found) == json.loads(content):
            return False
    raise RefitError(f"{path} exists, and is not this revision's. Move it away.")


def _write(
    reader: _Reader,
    catalog: Catalog,
    small: dict[str, bytes],
    out: Path,
    on_progress: Callable[[int, int], None],
) -> None:
    """Write the files. None takes its name until every tensor has been read and checked."""
    out.mkdir(parents=True, exist_ok=True)
    # A tied tensor is written under each of its names, since any loader takes that.
    names = catalog.every_name
    tensors = {each: catalog.tensors[name] for name in names for each in names[name]}
    placed: dict[str, Stored] = {}
    with ExitStack() as stack:
        opened = {}
        for name, held in _split(tensors, bool(catalog.adapter)).items():
            header, stored = make_header(out / name, held)
            opened[out / name] = stack.enter_context(replacing(out / name))
            opened[out / name].write(header)
            placed |= stored
        for window in reader.history.storage.work(reader.read, range(len(reader.cut.stretches))):
            numbers, places = window.part.boxes.tensor, window.part.places
            for number, offset, size in zip(numbers, places.offsets, places.sizes, strict=True):
                for place in map(placed.__getitem__, names[catalog.names[number]]):
                    opened[place.path].seek(place.offset)
                    opened[place.path].write(window.bytes[offset : offset + size].data)
            on_progress(window.start + len(window.bytes), reader.cut.uncut.nbytes)
        # These take their names first, so that no loader finds the weights without them.
        for name, content in (small | _index(placed)).items():
            (out / name).parent.mkdir(exist_ok=True)
            with replacing(out / name) as file:
                file.write(content)


def _split(tensors: dict[str, TensorSpec], adapter: bool) -> dict[str, dict[str, TensorSpec]]:
    """Return the tensors of each file, by the file's name."""
    groups: list[dict[str, TensorSpec]] = [{}]
    size = 0
    for name, spec in tensors.items():
        size += spec.nbytes
        if size > FILE_BYTES and groups[-1] and not adapter:
            groups.append({})
            size = spec.nbytes
        groups[-1][name] = spec
    if len(groups) == 1:
        return {checkpoints.ADAPTER_WEIGHTS if adapter else checkpoints.WEIGHTS: tensors}
    return {f"model-{n:05d}-of-{len(groups):05d}.safetensors": g for n, g in enumerate(groups, 1)}


def _index(placed: dict[str, Stored]) -> dict[str, bytes]:
    if len({each.path for each in placed.values()}) < 2:
        return {}
    metadata = {"total_size": sum(each.spec.nbytes for each in placed.values())}
    weight_map = {name: each.path.name for name, each in placed.items()}
    return {checkpoints.INDEX: as_json({"metadata": metadata, "weight_map": weight_map})}
