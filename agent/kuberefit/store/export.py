"""`kuberefit export`: a stored revision as a checkpoint that transformers or PEFT would save."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import xxhash

from kuberefit.errors import RefitError
from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import DEFAULT_NAME
from kuberefit.store import checkpoints
from kuberefit.store.chains import Reader
from kuberefit.store.configs import as_json, small_files
from kuberefit.store.files import BadStore, Folder, replacing
from kuberefit.store.headers import Stored, make_header
from kuberefit.store.history import History
from kuberefit.store.record import Record, stretches
from kuberefit.tiles.catalog import Catalog, TensorSpec

FILE_BYTES = 5 * 10**9


def export(
    folder: Path,
    out: Path,
    weight_set: str,
    revision: int | None,
    on_progress: Callable[[int, int], None],
) -> Record:
    """Write a revision to `out`. `on_progress` is told the bytes that are done, and their total."""
    store = Folder(folder)
    if present := [*out.glob("*.safetensors"), *out.glob(checkpoints.INDEX)]:
        raise RefitError(f"{min(present)} exists. Export into a folder that has no checkpoint.")
    with store.reading():
        history = History(store.of_set(weight_set), DocumentCache())
        if not history.last and not history.damage:
            lasts = filter(
                None, (History(each, DocumentCache()).last for each in store.of_every_set())
            )
            sets = ", ".join(sorted(each.weight_set or DEFAULT_NAME for each in lasts)) or "none"
            raise BadStore(
                f"{folder} has no weight set {weight_set or DEFAULT_NAME}. It has: {sets}."
            )
        record = _choose(history, revision, f"{folder} has no", weight_set or DEFAULT_NAME)
        reader = Reader(history.chain(record))
        catalog = record.cut.tiling.catalog
        files = small_files(catalog, partial(_hash_of, reader))
        try:
            absent = {name: data for name, data in files.items() if _is_absent(out, name, data)}
            _write(reader, catalog, absent, out, on_progress)
        except OSError as error:
            raise RefitError(f"Cannot write to {out}: {error.strerror}.") from None
    return record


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


def _hash_of(reader: Reader, name: str) -> bytes:
    catalog = reader.uncut.catalog
    if not catalog.tensors[name].nbytes:
        return b""
    window = reader.read(range(catalog.index[name], catalog.index[name] + 1))
    window.recut(reader.uncut)
    return xxhash.xxh3_128_digest(window.bytes.data)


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
    reader: Reader,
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
        for stretch in stretches(catalog):
            window = reader.read(stretch)
            window.recut(reader.uncut)
            numbers, places = window.part.boxes.tensor, window.part.places
            for number, offset, size in zip(numbers, places.offsets, places.sizes, strict=True):
                for place in map(placed.__getitem__, names[catalog.names[number]]):
                    opened[place.path].seek(place.offset)
                    opened[place.path].write(window.bytes[offset : offset + size].data)
            on_progress(window.start + len(window.bytes), reader.uncut.nbytes)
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
