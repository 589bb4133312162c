"""Draws who pulls from whom."""

from collections import defaultdict
from collections.abc import Iterator

from rich.filesize import decimal

from kuberefit.v1.fleet_pb2 import Fleet, Link, Replica


def draw(fleet: Fleet) -> Iterator[list[str]]:
    """A row for each agent of a replica, under the one that it follows."""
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
