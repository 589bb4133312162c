"""A sidecar's work as its pod fills, counted in calls, and its memory as the versions go by."""

import ctypes
import gc
import logging
import sys
from collections import Counter

import pytest

from kuberefit.agent.machines.pod import PodMachine
from tests.simulation.steady import Crowd


@pytest.fixture
def calls_of_a_step(monkeypatch):
    counts = Counter()
    for name in ("hear", "see", "advance", "changes"):

        def counted(*arguments, method=getattr(PodMachine, name)):  # noqa: B008
            sys.setprofile(lambda *_: counts.update(calls=1))
            try:
                return method(*arguments)
            finally:
                sys.setprofile(None)

        monkeypatch.setattr(PodMachine, name, counted)

    def count(crowd, sets=None):
        crowd.step()
        counts.clear()
        crowd.step(sets)
        return counts["calls"]

    return count


@pytest.mark.parametrize("grows", ["sets", "replicas"])
def test_ten_times_as_many_on_a_sidecar_take_about_ten_times_the_work(calls_of_a_step, grows):
    assert calls_of_a_step(Crowd(**{grows: 30})) < 13 * calls_of_a_step(Crowd(**{grows: 3}))


def test_one_sets_version_costs_a_sidecar_no_more_for_the_others_being_there(calls_of_a_step):
    assert calls_of_a_step(Crowd(sets=30), sets=1) < 1.2 * calls_of_a_step(Crowd())


class Mallinfo(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def allocated_bytes():
    """By malloc, which has protobuf's messages: in the heap, and in mappings of their own."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    fields = mallinfo().fields
    return fields[7] + fields[4]


def test_no_message_that_lives_on_grows_with_each_version(caplog):
    caplog.set_level(logging.ERROR, "kuberefit")
    crowd = Crowd()

    def allocated_after(steps):
        for _ in range(steps):
            crowd.step()
        return allocated_bytes()

    warm = allocated_after(100)
    assert allocated_after(300) - warm < 32 << 10
