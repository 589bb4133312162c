"""`kuberefit export`: a stored revision as a checkpoint that transformers or PEFT would save."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import mode
from typing import Any

from kuberefit.errors import RefitError
from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import DEFAULT_NAME
from kuberefit.store import checkpoints
from kuberefit.store.chains import Reader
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
        for name, content in _configs(record.cut.tiling.catalog):
            if (out / name).exists() and checkpoints.read_json(out / name) != content:
                raise RefitError(f"{out / name} exists, and is not this revision's. Move it away.")
        try:
            out.mkdir(parents=True, exist_ok=True)
            _write(Reader(history.chain(record)), record.cut.tiling.catalog, out, on_progress)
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


def _write(
    reader: Reader, catalog: Catalog, out: Path, on_progress: Callable[[int, int], None]
) -> None:
    """Write the files. None takes its name until every tensor has been read and checked."""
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
    for name, content in (*_configs(catalog), *_index(placed)):
        if not (out / name).exists():
            with replacing(out / name) as file:
                file.write(json.dumps(content, indent=2, sort_keys=True).encode() + b"\n")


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


def _configs(catalog: Catalog) -> Iterator[tuple[str, Any]]:
    if catalog.adapter:
        yield checkpoints.ADAPTER_CONFIG, json.loads(catalog.adapter)
    if catalog.config:
        config = json.loads(catalog.config)
        # from_pretrained takes its dtype from there, and the trainer's may not be what it sent.
        if sent := [catalog.tensors[name].dtype for name in catalog.cast_from]:
            config["dtype"] = mode(sent)
        yield checkpoints.CONFIG, config


def _index(placed: dict[str, Stored]) -> Iterator[tuple[str, Any]]:
    if len({each.path for each in placed.values()}) > 1:
        metadata = {"total_size": sum(each.spec.nbytes for each in placed.values())}
        weight_map = {name: each.path.name for name, each in placed.items()}
        yield checkpoints.INDEX, {"metadata": metadata, "weight_map": weight_map}
