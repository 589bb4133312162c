"""Which requests an engine refuses, on stand-ins for a rank and for vLLM's engine core."""

import sys
from types import SimpleNamespace

import pytest

from kuberefit.engines.base import Outcome
from kuberefit.engines.vllm_requests import (
    NO_PATH,
    REFUSAL,
    REMAINING,
    REMOVE,
    WITHDRAWN,
    RequestGate,
)
from tests.engines.test_engine import Repacking


class Core:
    """Has two workers, and a request for the base and for each of two adapters."""

    def __init__(self):
        self.ranks = [{REFUSAL: "", WITHDRAWN: {}} for _ in range(2)]
        self.paused, self.computed, self.errors = False, set(), {}
        self.model_executor = SimpleNamespace(collective_rpc=lambda method: self.ranks)
        requests = {name: Request(name) for name in ("base", "math", "code")}
        self.scheduler = SimpleNamespace(requests=requests)
        RequestGate(self)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        pass

    def step(self):
        self.computed.update(() if self.paused else self.scheduler.requests)
        return {}, True

    sleep, step_with_batch_queue = collective_rpc, step

    def is_scheduler_paused(self):
        return self.paused

    def abort_requests(self, ids):
        for each in ids:
            del self.scheduler.requests[each]

    def run(self, step="step"):
        self.computed.clear()
        for _ in range(3):
            for outputs in getattr(self, step)()[0].values():
                self.errors.update(outputs.outputs)


class Request:
    def __init__(self, name):
        adapter = None if name == "base" else SimpleNamespace(lora_name=name, lora_path=NO_PATH)
        self.request_id, self.client_index, self.lora_request, self.looks = name, 0, adapter, 0

    def is_finished(self):
        self.looks += 1
        return False


@pytest.fixture
def core(monkeypatch):
    engine = SimpleNamespace(
        FinishReason=SimpleNamespace(ERROR="error"),
        RequestError=SimpleNamespace,
        EngineCoreOutput=lambda request_id, tokens, **ending: (request_id, ending["error"].message),
        EngineCoreOutputs=SimpleNamespace,
    )
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "vllm.v1", SimpleNamespace(engine=engine))
    return Core()


def test_a_request_that_a_pause_has_kept_is_not_answered_by_the_next_adapter_of_its_name(core):
    core.collective_rpc(REMOVE, None, (["math"],))
    core.ranks[0][REMAINING] = ["code", "math"]
    core.scheduler.requests["later"] = later = Request("later")
    later.lora_request.lora_name = "math"
    core.run()
    assert core.computed == {"base", "code", "later"} and core.errors.keys() == {"math"}


def test_only_requests_for_a_removed_adapter_are_ended(core):
    core.scheduler.requests["disk"] = from_disk = Request("disk")
    from_disk.lora_request.lora_path = "/adapters/disk"
    core.ranks[0][REMAINING] = ["code"]
    core.run()
    assert core.computed == {"base", "code", "disk"}
    assert core.errors == {"math": "The adapter math has been removed."}


def test_after_a_removal_a_request_is_looked_at_once_until_the_workers_are_called(core):
    requests = core.scheduler.requests
    core.ranks[0][REMAINING] = ["code", "math"]
    core.run()
    assert {request.looks for request in requests.values()} == {1}
    requests |= {name: Request(name) for name in ("gone", "last")}
    requests["last"].lora_request = None
    core.run()
    assert core.errors.keys() == {"gone"} and requests["base"].looks == 1
    core.collective_rpc("update_weights")
    core.ranks[0][WITHDRAWN] = {"code": "It has another base."}
    core.run()
    assert core.computed == {"base", "math", "last"}


@pytest.mark.parametrize("step", ["step", "step_with_batch_queue"])
@pytest.mark.parametrize("call", ["collective_rpc", "sleep"])
def test_no_request_is_computed_once_any_worker_must_not_serve(core, call, step):
    core.run(step)
    assert core.computed == {"base", "math", "code"}
    getattr(core, call)("update_weights")
    core.ranks[1][REFUSAL], core.paused = "It is half-written.", True
    core.run(step)
    assert not core.errors
    core.paused = False
    core.run(step)
    assert not core.computed
    assert core.errors == dict.fromkeys(["base", "math", "code"], "It is half-written.")


@pytest.mark.parametrize("names", [["math"], ["math", "code"]])
def test_only_the_requests_for_a_withdrawn_adapter_are_ended(core, names):
    reasons = {name: f"{name} has another base." for name in names}
    for rank in core.ranks:
        rank[WITHDRAWN] = reasons
    core.run()
    assert core.errors == reasons and core.computed == {"base", "math", "code"} - set(names)


def test_a_rank_that_wrote_nothing_refuses_while_another_is_half_written():
    engine, untouched = Repacking(initial_weights=True), Outcome("", wrote=False)
    engine.conclude("", Outcome.of_all([untouched, Outcome("It is refused.", wrote=False)]))
    assert not engine.why_not_serving()
    engine.conclude("", Outcome.of_all([untouched, Outcome("It ran out of memory.", wrote=True)]))
    assert "out of memory" in engine.why_not_serving()
    engine.conclude("", Outcome.of_all([Outcome("", wrote=True)] * 2))
    assert not engine.why_not_serving()
