"""One running RefitJob, which tests share because sidecars start slowly."""

import secrets

from prometheus_client.parser import text_string_to_metric_families

from kuberefit.net.kube import job_path
from tests.operator.platform import probe
from tests.operator.ranks import Engine, ScriptedVllm, Trainer
from tests.support.control_plane import eventually

SPEC = {
    "trainer": {"selector": {"matchLabels": {"trains": "yes"}}},
    "inference": {
        "selector": {"matchLabels": {"serves": "yes"}},
        "replicaLabel": "example.com/set",
    },
}


def scrape(pod):
    families = text_string_to_metric_families(probe(pod, "/metrics").decode())
    return [sample for family in families for sample in family.samples]


class LiveJob:
    """Pods `a` and `b` have the same replicaLabel, and `b` also holds the trainer."""

    def __init__(self, platform):
        self.job = platform.create_job(platform.namespace("fields"), "grpo", SPEC)
        serves = {"serves": "yes", "example.com/set": "one"}
        self.a, self.b = self.job.add_pods(a=serves, b=serves | {"trains": "yes"})
        self.trainer = Trainer(self.b)
        self._engines = []

    def engine(self, pod, **options):
        # A sidecar waits for an engine that has left, until one with another group registers.
        options.setdefault("group", secrets.token_hex(2))
        self._engines.append(Engine(pod, **options))
        return self._engines[-1]

    def vllm(self, pod):
        self._engines.append(ScriptedVllm(pod))
        return self._engines[-1]

    def commit(self):
        version = self.trainer.publish()
        with self.job.rendezvous() as connection:
            eventually(lambda: connection.fleet().latest.version == version, "the commit")
        return version

    def served(self, version, *engines):
        self.job.await_status(currentVersion=version)
        eventually(lambda: all(engine.holds(version) for engine in engines), f"version {version}")

    def refit(self, *engines):
        version = self.commit()
        self.served(version, *engines)
        return version

    def pulled_bytes(self):
        samples = [*scrape(self.a), *scrape(self.b)]
        total = sum(s.value for s in samples if s.name == "kuberefit_pulled_bytes_total")
        assert total
        return total

    def reset(self):
        while self._engines:
            self._engines.pop().close()
        patch = [{"op": "replace", "path": "/spec", "value": SPEC}]
        where = job_path(self.job.namespace, self.job.name)
        body = self.job.platform.api.send("PATCH", where, patch, "json-patch+json")
        self.job.await_status(observedGeneration=body["metadata"]["generation"])
        with self.job.rendezvous() as connection:
            eventually(lambda: not connection.fleet().replicas, "the replicas to leave")

    def close(self):
        self.trainer.publisher.close()
        self.job.delete()
