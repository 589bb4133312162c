"""How the simulated GPU's memory crosses a network: real NIXL, and gloo in NCCL's place."""

import itertools
import tempfile
import threading
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache

import torch.distributed

from kuberefit.net.transports.nixl.agent import NixlAgent
from kuberefit.net.transports.sendrecv import nccl
from tests.device.simulated import machine

_PATIENCE = timedelta(seconds=20)
_IN_PROGRESS = 7


def install():
    register, post = NixlAgent.register, NixlAgent.post

    def checked_register(agent, key, region):
        expandable = machine.settings.expandable_segments and region.address not in machine.own
        if expandable and region.device != "cpu":
            machine.fault("an expandable segment is registered")
        register(agent, key, region)

    def counted_post(agent, holder, read):
        if not (read.remote.on_host or read.local.on_host):
            machine.counts["device to device"] += int(read.sizes.sum())
        return post(agent, holder, read)

    NixlAgent.register, NixlAgent.post = checked_register, counted_post
    nccl._library = cache(Nccl)


class Nccl:
    """Stands in for libnccl. Its calls return at once, and it never notices a dead peer."""

    def __init__(self):
        self.groups = {}
        self._numbers = itertools.count(1)
        self._folder = tempfile.TemporaryDirectory()

    def ncclGetErrorString(self, code):
        return b"unhandled system error"

    def ncclGetUniqueId(self, name):
        path = f"{self._folder.name}/{next(self._numbers)}".encode()
        name._obj.data[: len(path)] = path
        return 0

    def ncclCommInitRankConfig(self, group, size, name, rank, config):
        assert config._obj.blocking == 0
        group._obj.value = next(self._numbers)
        self.groups[group._obj.value] = _Group(bytes(name).rstrip(b"\0").decode(), rank)
        return _IN_PROGRESS

    def ncclCommGetAsyncError(self, group, state):
        state._obj.value = _IN_PROGRESS if self.groups[group.value].gloo is None else 0
        return 0

    def ncclSend(self, address, nbytes, dtype, peer, group, stream):
        return self.groups[group.value].post("send", address, nbytes, peer, stream)

    def ncclRecv(self, address, nbytes, dtype, peer, group, stream):
        machine.counts["device to device"] += nbytes.value
        return self.groups[group.value].post("recv", address, nbytes, peer, stream)

    def ncclCommAbort(self, group):
        self.groups.pop(group.value).aborted = True


class _Group:
    def __init__(self, path, rank):
        self.gloo, self.aborted = None, False
        threading.Thread(target=self._form, args=(path, rank), daemon=True).start()

    def _form(self, path, rank):
        time.sleep(machine.settings.nccl_seconds)
        store = torch.distributed.FileStore(path)
        self.gloo = torch.distributed.ProcessGroupGloo(store, rank, 2, _PATIENCE)

    def post(self, kind, address, nbytes, peer, stream):
        stream, done = machine.streams[stream.value], threading.Event()
        stream.synchronize()
        memory = machine.real_bytes(address.value, nbytes.value)
        message = torch.tensor(memory)
        work = getattr(self.gloo, kind)([message], peer, 0)

        def finish():
            with suppress(RuntimeError):
                work.wait(_PATIENCE)
                if not self.aborted:
                    memory[:] = message.numpy()
                done.set()

        threading.Thread(target=finish, daemon=True).start()
        stream.nccl_done = lambda: done.is_set() or self.aborted
        return 0
