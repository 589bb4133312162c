"""How the simulated GPU's memory crosses a network: real NIXL, and gloo in NCCL's place."""

import dataclasses
import threading
from datetime import timedelta

import torch.distributed

from kuberefit.transport.nixl.agent import NixlAgent
from kuberefit.transport.regions import HOST, device_number
from tests.device.simulated import machine
from tests.device.simulated.operators import real

_PATIENCE = timedelta(seconds=20)


def install():
    """NIXL is given the real bytes, as a network card is. Like one, it waits for no stream."""
    segment, registration = NixlAgent._segment, NixlAgent._registration
    spans, post = NixlAgent._spans, NixlAgent.post

    def real_registration(agent, key, region):
        if device_number(region.device) != HOST:
            if machine.settings.expandable_segments and region.address not in machine.own:
                machine.fault("an expandable segment is registered")
            region = dataclasses.replace(region, address=region.address + machine.SPACE)
        return registration(agent, key, region)

    def real_spans(agent, side, sizes):
        addresses = side.addresses + machine.SPACE * (side.devices != HOST)
        return spans(agent, dataclasses.replace(side, addresses=addresses), sizes)

    def counted_post(agent, holder, read):
        if not (read.remote.on_host or read.local.on_host):
            machine.counts["device to device"] += int(read.sizes.sum())
        return post(agent, holder, read)

    NixlAgent._segment = lambda agent, device: segment(agent, HOST)
    NixlAgent._registration, NixlAgent._spans = real_registration, real_spans
    NixlAgent.post = counted_post


class Pair:
    """A group of two. As with NCCL, a call returns at once and follows the current stream."""

    def __init__(self, store, rank):
        self._group = torch.distributed.ProcessGroupGloo(store, rank, 2, _PATIENCE)

    def send(self, tensors, peer, tag):
        return _Work(self._group.send, tensors, peer, tag)

    def recv(self, tensors, peer, tag):
        machine.counts["device to device"] += tensors[0].nbytes
        return _Work(self._group.recv, tensors, peer, tag)

    def abort(self):
        pass


class _Work:
    def __init__(self, post, tensors, peer, tag):
        machine.current_stream().synchronize()
        self._tensors, self._error = tensors, None
        self._work = post([real(tensor) for tensor in tensors], peer, tag)
        self._thread = threading.Thread(target=self._await, daemon=True)
        self._thread.start()

    def _await(self):
        try:
            self._work.wait(_PATIENCE)
        except RuntimeError as error:
            self._error = error

    def is_completed(self):
        return not self._thread.is_alive()

    def wait(self):
        self._thread.join()
        if self._error:
            raise self._error
