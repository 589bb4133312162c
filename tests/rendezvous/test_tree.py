"""The relay tree's shape, in whatever order replicas come and go."""

import random
from collections import Counter

import pytest

from kuberefit.errors import RefitError
from kuberefit.rendezvous.directory.session import Session
from kuberefit.rendezvous.directory.tree import MAX_DEPTH, Node, Tree
from kuberefit.rendezvous.location import nearness, parse
from kuberefit.v1.rendezvous_pb2 import LocalReplicaState

COMMIT, BASE = ("run", 2), ("run", 1)


def at(zone, host):
    return ("zone", str(zone)), ("host", str(host))


def tree_from(origin):
    tree = Tree(COMMIT, "plan")
    tree.origin = origin
    return tree


def join(tree, location, base=BASE, **state):
    session = Session(f"agent-{random.random()}", "", None, 0, lambda: None)
    local = LocalReplicaState(commit={"run_id": "run", "version": 2}, **state)
    tree.add(node := Node(session, local, location, COMMIT, base))
    return node


def entries(tree, nodes):
    """How many links lead into each domain."""
    found = Counter()
    for node in nodes:
        shared = nearness(node.location, node.parent.location if node.parent else tree.origin)
        found.update(node.location[: level + 1] for level in range(shared, len(node.location)))
    return found


def depth(node):
    return 1 + depth(node.parent) if node.parent else 0


@pytest.mark.parametrize("seed", range(30))
def test_one_copy_enters_each_domain_also_after_relays_die(seed):
    draw = random.Random(seed)
    count, zones, hosts = (draw.randint(1, most) for most in (150, 5, 40))
    tree = tree_from(at(0, 0)[: draw.randrange(3)])
    nodes = [join(tree, at(draw.randrange(zones), draw.randrange(hosts))) for _ in range(count)]
    assert sum(node.parent is None for node in nodes) <= 3
    draw.shuffle(nodes)
    while nodes:
        assert max(entries(tree, nodes).values(), default=0) <= 1
        assert max(map(depth, nodes)) <= 3 * MAX_DEPTH
        tree.remove(dead := nodes.pop())
        assert all(node.parent is not dead for node in nodes)
    assert not tree


def test_a_small_fleet_is_one_line_from_the_trainers_zone_in_any_order():
    for seed in range(50):
        tree, places = tree_from(at(0, "t")), [at(host % 3, host) for host in range(9)]
        random.Random(seed).shuffle(places)
        nodes = sorted((join(tree, place) for place in places), key=depth)
        assert list(map(depth, nodes)) == list(range(9))
        assert [node.location[0] for node in nodes[:3]] == [("zone", "0")] * 3


def test_a_late_joiner_reads_from_the_nearest_holder_or_from_trainers_that_are_nearer():
    tree = tree_from(at(0, 0))
    holders = [join(tree, place, complete=True) for place in (at(1, 1), at(1, 2), at(2, 3))]
    assert join(tree, at(1, 1), None).parent is holders[0]
    assert join(tree, at(2, 4), None).parent is holders[2]
    assert join(tree, at(0, 5), None).parent is None
    tree.origin = None
    assert join(tree, at(0, 0), None).parent is not None


def test_a_patch_comes_from_afar_rather_than_whole_tiles_from_near():
    tree = tree_from(())
    far, _ = join(tree, at(1, 1)), join(tree, at(2, 2), base=None)
    assert join(tree, at(2, 2)).parent is far


def test_a_reader_that_is_under_way_is_not_put_behind_a_newcomer():
    tree = tree_from(at(0, 0))
    reader = join(tree, at(1, 1), pulled_bytes=1)
    join(tree, at(0, 2))
    assert reader.parent is None


def test_a_location_may_have_spaces_and_a_last_comma():
    assert parse(" zone = a, example.com/rack=7,") == (("zone", "a"), ("example.com/rack", "7"))


@pytest.mark.parametrize(
    "text", ["a", "zone=", "=a", "zone=a,zone=b", ",".join(f"k{n}=v" for n in range(9))]
)
def test_a_malformed_location_is_refused(text):
    with pytest.raises(RefitError, match=r"the form|the limit"):
        parse(text)
