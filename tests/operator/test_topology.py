"""The operator finds where pods are, and the relays follow that."""

from contextlib import ExitStack, closing

import kuberefit
from kuberefit.cli.status_text import render
from tests.operator.live import scrape
from tests.operator.ranks import Engine, Trainer
from tests.support.control_plane import eventually

ZONE, HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
MODEL_BYTES = 64 * 32 * 4


def crossed(pods, level):
    samples = [sample for pod in pods for sample in scrape(pod)]
    name = "kuberefit_crossed_bytes_total"
    return sum(s.value for s in samples if s.name == name and s.labels["level"] == level)


def test_one_copy_enters_each_zone_and_each_host_and_the_status_shows_how(platform):
    for node in ("a0", "a1", "b0", "b1"):
        labels = {ZONE: node[0], HOST: node, "rack": "r"}
        platform.api.send("POST", "/api/v1/nodes", {"metadata": {"name": node, "labels": labels}})
    job = platform.create_job(platform.namespace("topology"), "grpo")
    # As between real nodes. On one host, a parent that is starting NIXL can look stalled.
    job.set(transport="sendrecv")
    home, *pods = job.add_pods(**{node: {"node": node} for node in ("a0", "b0", "a1", "b1")})
    trainer = Trainer(home)
    with ExitStack() as stack, trainer.publisher, kuberefit.Client(home.socket) as client:
        engines = [stack.enter_context(closing(Engine(pod))) for pod in pods * 2]

        def links():
            return [link for replica in client.status().replicas for link in replica.links]

        eventually(lambda: [link.location.get(HOST) for link in links()].count(None) == 0)
        assert job.await_reason("Located", "PodsLocated")["status"] == "True"
        client.wait(trainer.publish(), min_replicas=6)
        assert all(engine.holds(1) for engine in engines)
        assert (crossed(pods, ZONE), crossed(pods, HOST)) == (MODEL_BYTES, 2 * MODEL_BYTES)
        assert sorted(link.crosses or "" for link in links()) == ["", "", "", HOST, HOST, ZONE]
        assert all(link.bytes_per_second > 0 for link in links())
        with job.rendezvous() as connection:
            drawn = "\n".join(render(connection.fleet())).partition("PULLS")[2]
        assert drawn.count(" zone ") == 1 and drawn.count("b/b1") == 2

        job.set(topology={"keys": ["rack"]})
        eventually(lambda: all(link.location == {"rack": "r"} for link in links()))
        job.set(topology={"keys": []})
        eventually(lambda: not any(link.location for link in links()))
        eventually(lambda: not job.condition("Located"))
    job.delete()
