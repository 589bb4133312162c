"""Agents for the transport tests, in this process or in one of their own."""

import itertools
import os
import signal
import time
from contextlib import contextmanager

import numpy as np

from kuberefit.net.transports.selector import TransportSelector
from kuberefit.tiles.arena import Region
from kuberefit.v1.transport_pb2 import Endpoint
from tests.support.forks import FORKS

MIB = 1 << 20
WAIT = 60

_numbers = itertools.count()


def new_selector(choice=None, **options):
    """It serves that choice as it would once a reader on this host had asked."""
    selector = TransportSelector(f"agent-{os.getpid()}-{next(_numbers)}", **options)
    if choice:
        selector.serve(choice)
        selector.expect_reader(selector.domains)
    return selector


def noise(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8).copy()


def region(array):
    return Region(array.ctypes.data, array.nbytes, owner=array)


def registered(selector, array):
    selector.register(region(array))
    return array


def ints(*values):
    return np.array(values, np.int64)


def start_copy(link, address, into):
    return link.read(ints(address), ints(into.ctypes.data), ints(into.nbytes))


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def eventually(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Peer:
    """A process that runs `main(pipe, *args)`."""

    def __init__(self, main, args):
        self.pipe, theirs = FORKS.Pipe()
        self.process = FORKS.Process(target=_enter, args=(dict(os.environ), main, theirs, args))
        self.process.start()
        theirs.close()

    def hear(self):
        assert self.pipe.poll(WAIT)
        return self.pipe.recv()

    def stop(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        eventually(self._is_stopped)

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()

    def exit_code(self):
        self.pipe.send("leave")
        self.process.join(WAIT)
        return self.process.exitcode

    def _is_stopped(self):
        tasks = f"/proc/{self.process.pid}/task"
        states = []
        for task in os.listdir(tasks):
            with open(f"{tasks}/{task}/stat") as stat:
                states.append(stat.read().rsplit(")", 1)[1].split()[0])
        return set(states) == {"T"}


def _enter(environment, main, pipe, args):
    os.environ.clear()
    os.environ.update(environment)
    main(pipe, *args)


@contextmanager
def peer(main, *args):
    started = Peer(main, args)
    try:
        yield started
    finally:
        started.kill()


def hold(pipe, choice, nbytes):
    selector = new_selector(choice)
    data = registered(selector, noise(nbytes))
    pipe.send((selector.endpoint().SerializeToString(), data.ctypes.data))
    pipe.recv()
    selector.close()


@contextmanager
def holder_process(choice, nbytes):
    """A process that holds `noise(nbytes)` at `.address`."""
    with peer(hold, choice, nbytes) as holder:
        holder.serialized, holder.address = holder.hear()
        holder.endpoint = Endpoint.FromString(holder.serialized)
        yield holder


def read_for_ever(pipe, choice, serialized, address, nbytes):
    selector = new_selector()
    into = registered(selector, np.zeros(nbytes, np.uint8))
    link = selector.link(Endpoint.FromString(serialized), choice)
    ahead = start_copy(link, address, into)
    for count in itertools.count():
        current, ahead = ahead, start_copy(link, address, into)
        current.wait(WAIT)
        if count == 0:
            pipe.send("reading")
