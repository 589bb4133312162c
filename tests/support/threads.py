"""A pytest plugin: a thread that dies fails its test at once, with the cause.

Otherwise the test would wait for that thread's work until its deadline, and so would every later
test that shares the thread's fixture.
"""

import signal
import threading
import traceback
from weakref import WeakKeyDictionary

import pytest

WAKE = signal.SIGUSR2


class Watch:
    def __init__(self):
        # The fixture in whose set-up each thread began.
        self._fixtures = WeakKeyDictionary()
        # The cause of each death. It is under None if no fixture outlives the test with it.
        self._deaths = {}
        self._interruptible = False

    def pytest_sessionstart(self):
        threading.excepthook = self._died
        signal.signal(WAKE, self._interrupt)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        before = set(threading.enumerate())
        try:
            return (yield)
        finally:
            for thread in set(threading.enumerate()) - before:
                self._fixtures.setdefault(thread, fixturedef)

    def pytest_fixture_post_finalizer(self, fixturedef):
        self._deaths.pop(fixturedef, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item):
        return (yield from self._watching(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        return (yield from self._watching(item))

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_begins(self):
        """A thread may have died in an earlier test."""
        self._fail_if_dead()

    def _watching(self, item):
        self._item, self._interruptible = item, True
        try:
            result = yield
        finally:
            self._interruptible = False
        self._fail_if_dead()
        return result

    def _died(self, death):
        if death.exc_type is not SystemExit:
            trace = "".join(traceback.format_exception(death.exc_value))
            cause = f"The thread {death.thread.name} has died.\n{trace}"
            self._deaths.setdefault(self._fixtures.get(death.thread), cause)
            signal.pthread_kill(threading.main_thread().ident, WAKE)

    def _interrupt(self, *_):
        if self._interruptible:
            self._fail_if_dead()

    def _fail_if_dead(self):
        for fixture, cause in list(self._deaths.items()):
            if fixture is None:
                del self._deaths[None]
            if fixture is None or fixture.argname in self._item.fixturenames:
                pytest.fail(cause, pytrace=False)


def pytest_configure(config):
    config.pluginmanager.register(Watch())
