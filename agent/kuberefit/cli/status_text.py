"""Writes a job's state and its last refits as the lines of `kuberefit status`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from rich.filesize import decimal

from kuberefit.net.protocol import (
    DEFAULT_NAME,
    every_replica,
    install_path,
    slowest_first,
    some,
    state_name,
    store_problem,
    time_taken,
)
from kuberefit.v1.fleet_pb2 import Fleet, Link, Refit, Replica, Trainer

STAGES = "capture", "plan", "pull", "install"


def render(fleet: Fleet) -> Iterator[str]:
    if fleet.settling:
        yield "The rendezvous has just started, and agents may still be rejoining."
    if fleet.spec_problem:
        yield fleet.spec_problem
    if problem := store_problem(fleet):
        yield f"The store has a problem. {problem}"
    for transfer in (store.transfer for store in fleet.stores if store.transfer.total_bytes):
        done, total = transfer.done_bytes, transfer.total_bytes
        yield f"The store is {transfer.activity}: {100 * done // total}% of {decimal(total)}."
    if fleet.weight_sets:
        yield "Weight set default"
    yield from _weight_set(fleet)
    for name, each in sorted(fleet.weight_sets.items()):
        yield f"\nWeight set {name}" + (", an adapter" if each.latest.adapter else "")
        yield from _weight_set(each)


def _weight_set(fleet: Fleet) -> Iterator[str]:
    if fleet.latest.revision:
        retained = ", ".join(f"{c.revision} (version {c.version})" for c in fleet.retained)
        latest = fleet.latest
        yield f"Run {latest.run} is at version {latest.version}, revision {latest.revision}."
        yield f"Retained revisions: {retained or 'none'}."
    else:
        yield "No version is committed."
    if fleet.pin_revision:
        yield f"It is pinned to revision {fleet.pin_revision}, so replicas take no other."
    elif fleet.suspended:
        yield "It is suspended, so replicas take no new version."
    for store in fleet.stores:
        kind = "Followed" if store.follows else "Stored"
        yield f"{kind} revisions: {', '.join(map(str, store.revisions)) or 'none'}."
    if fleet.HasField("refusal"):
        yield f"The last version was refused. {fleet.refusal.reason}: {fleet.refusal.message}"
    if fleet.HasField("warning"):
        yield f"Warning. {fleet.warning.reason}: {fleet.warning.message}"
    if fleet.waiting_for:
        yield f"The next commit waits for {fleet.waiting_for}."
    if fleet.trainers:
        yield from table("RANK POD VERSION STATE", map(_trainer_row, fleet.trainers))
    if not (replicas := every_replica(fleet)):
        yield "\nNo replica has registered."
        return
    heading = "REPLICA RANKS READY VERSION STATE PROGRESS TRANSPORT RATE PAUSE INSTALL WAITING-FOR"
    yield from table(heading, map(_replica_row, replicas))
    yield from _stages(fleet)
    if fleet.latest.revision and any(replica.links for replica in fleet.replicas):
        yield from table("PULLS LOCATION CROSSES RATE", draw(fleet))
    reasons = defaultdict(list)
    for replica in fleet.replicas:
        if reason := replica.last_refit.rewrite_reason:
            reasons[reason].append(replica.name)
    for reason, names in reasons.items():
        yield ""
        yield f"Tiles were written whole in {some(names)}, because {reason}."


def _stages(fleet: Fleet) -> Iterator[str]:
    rows, replicas = [], slowest_first(fleet)
    for replica in replicas:
        refit, total = replica.last_refit, time_taken(replica.last_refit)[0]
        times = (
            *(refit.stages.get(each, 0) for each in STAGES),
            max(total - refit.seconds, 0),
            total,
        )
        rows.append([replica.name, refit.commit.version, *map(_time, times)])
    if rows:
        yield from table(f"LAST-REFIT VERSION {' '.join(STAGES).upper()} ENGINE TOTAL", rows)
    if len(rows) > 1:
        total, stage = time_taken(replicas[0].last_refit)
        yield f"\nThe slowest was {replicas[0].name}: {_time(total)}, most of it in {stage}."


def past_refits(fleet: Fleet) -> list[dict[str, Any]]:
    """List the refits of all the sets, oldest first."""
    every = (refit for each in (fleet, *fleet.weight_sets.values()) for refit in each.history)
    rows = []
    for refit in sorted(every, key=lambda each: -each.age_seconds):
        commit, known = refit.commit, refit.HasField("changed_share")
        written = Refit(patched_bytes=refit.patched_bytes, rewritten_bytes=refit.rewritten_bytes)
        rows.append(
            {
                "weight_set": commit.weight_set or DEFAULT_NAME,
                "revision": commit.revision,
                "version": commit.version,
                "age_seconds": int(refit.age_seconds),
                "changed_share": refit.changed_share if known else None,
                "replicas": refit.replicas,
                "wire_bytes": refit.wire_bytes,
                "publish_seconds": refit.publish_seconds if known else None,
                "pause_seconds": refit.pause_seconds,
                "install_path": install_path([written])[0],
                "slowest": refit.slowest,
                "slowest_stage": refit.slowest_stage,
                "seconds": refit.seconds,
            }
        )
    return rows


def render_history(fleet: Fleet) -> Iterator[str]:
    def cells(row: dict[str, Any]) -> list[object]:
        known = row["changed_share"] is not None
        return [
            *(row[field] for field in ("weight_set", "revision", "version")),
            timedelta(seconds=row["age_seconds"]),
            f"{100 * row['changed_share']:.3g}%" if known else "",
            row["replicas"],
            decimal(row["wire_bytes"]),
            _time(row["publish_seconds"]) if known else "",
            _time(row["pause_seconds"]),
            row["install_path"],
            f"{row['slowest']} ({_time(row['seconds'])}, {row['slowest_stage']})",
        ]

    if rows := past_refits(fleet):
        heading = "SET REVISION VERSION AGE CHANGED REPLICAS BYTES PUBLISH PAUSE INSTALL SLOWEST"
        yield from table(heading, map(cells, rows))
    else:
        yield "This rendezvous has seen no refit."


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms"


def draw(fleet: Fleet) -> Iterator[list[str]]:
    """Yield a row for each agent of a replica, under the one that it follows."""
    links = [(replica, link) for replica in fleet.replicas for link in replica.links]
    present = {(replica.name, link.pod) for replica, link in links}
    children: dict[tuple[str, str] | None, list[tuple[Replica, Link]]] = defaultdict(list)
    for replica, link in links:
        parent = link.parent, link.parent_pod
        children[parent if parent in present else None].append((replica, link))

    def rows(parent: tuple[str, str] | None, indent: str) -> Iterator[list[str]]:
        below = children.pop(parent, [])
        for replica, link in below:
            last = link is below[-1][1]
            name = replica.name + (f" in {link.pod}" if len(replica.links) > 1 else "")
            name += f" (from {link.parent}, now gone)" if link.parent and not parent else ""
            yield [
                indent + ("└ " if last else "├ ") + name,
                "/".join(domain.value or "?" for domain in link.location.domains),
                link.crosses.rpartition("/")[2],
                f"{decimal(int(link.bytes_per_second))}/s" if link.bytes_per_second else "",
            ]
            yield from rows((replica.name, link.pod), indent + ("  " if last else "│ "))

    yield ["trainers", "", "", ""]
    yield from rows(None, "")
    # A replica that has restarted may now follow one that once followed it.
    while children:
        yield from rows(next(iter(children)), "")


def _trainer_row(trainer: Trainer) -> list[object]:
    state = "attached" if trainer.attached else "exited; its sidecar holds its snapshots"
    if trainer.HasField("failure"):
        state = f"{trainer.failure.reason}: {trainer.failure.message}"
    version = trainer.version if trainer.HasField("version") else ""
    return [f"{trainer.rank}/{trainer.world_size}", trainer.pod, version, state]


def _replica_row(replica: Replica) -> list[object]:
    state, progress, refit = state_name(replica.state), "", replica.last_refit
    if replica.target.revision not in (0, replica.serving.revision):
        state += f" {replica.target.version}"
        if total := replica.total_bytes:
            progress = f"{100 * replica.pulled_bytes // total}% of {decimal(total)}"
    pull = refit.stages.get("pull") or refit.seconds
    path, _ = install_path([refit])
    return [
        replica.name,
        f"{replica.ranks}/{replica.world_size}",
        "yes" if replica.ready else "no",
        replica.serving.version if replica.serving.revision else "",
        state,
        progress,
        refit.transport,
        f"{decimal(int(refit.wire_bytes / pull))}/s" if refit.wire_bytes and pull else "",
        _time(refit.pause_seconds) if refit.commit.revision else "",
        path,
        replica.excused or replica.waiting_for,
    ]


def table(heading: str, rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield one line a row, never wrapped, as kubectl does, so that grep works."""
    cells = [
        heading.split(),
        *([re.sub(r"[^\S ]+", " ", str(x)) or "-" for x in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield ""
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
