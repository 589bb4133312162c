"""A refit as a trace, with OpenTelemetry's own SDK."""

import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from kuberefit import RefitError
from tests.refit.rig import WAIT, Engine, Job, eventually, weights


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job


@pytest.fixture
def spans(monkeypatch):
    """Gives the spans of a name that have ended. A global provider could never be taken back."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    return lambda name: [each for each in exporter.get_finished_spans() if each.name == name]


def test_a_refit_is_one_trace_from_the_publish_to_the_last_resume(job, spans):
    receivers = [job.receiver(Engine(), group=name) for name in "ab"]
    publisher = job.publisher(weights(1))
    with trace.get_tracer("user").start_as_current_span("step") as step:
        publisher.publish(1)
    reports = [each.update(1, WAIT) for each in receivers]
    (refit,) = eventually(lambda: spans("refit"))
    (publish,), replicas, pauses = spans("publish"), spans("replica"), spans("pause")
    assert refit.parent == step.get_span_context() and refit.status.description is None
    assert refit.attributes["kuberefit.version"] == refit.attributes["kuberefit.changed_share"] == 1
    assert [each.attributes["kuberefit.replica"] for each in replicas] == ["a", "b"]
    assert all(each.parent == refit.context for each in (publish, *replicas))
    assert [each.parent for each in spans("pull")] == [each.context for each in replicas]
    seconds = [(each.end_time - each.start_time) / 1e9 for each in pauses]
    assert seconds == pytest.approx([each.pause_seconds for each in reports], abs=1e-5)
    assert refit.start_time <= publish.start_time and refit.end_time == pauses[1].end_time


def test_a_refit_that_never_ends_says_what_it_lacked(job, spans):
    with job.publisher(weights(1)) as publisher:
        publisher.publish(2)
        job.client.wait(2, WAIT, state="committed")
        with pytest.raises(RefitError):
            publisher.publish(1)
    refused, lonely = (each.status.description for each in spans("refit"))
    assert refused.startswith("RefitError: Version 1") and "1 replicas, of which 0" in lonely


def test_with_no_provider_nothing_runs_for_it(job):
    job.publisher(weights(1)).publish(1)
    assert "kuberefit-trace" not in [each.name for each in threading.enumerate()]
