"""Keeps the weights as they were at `publish` while its pass runs beside the trainer.

The pass reads raw addresses. A write meanwhile would make a version of two steps, and a free would
crash the process. So:

- Whatever is no parameter is copied at the call, since a forward pass may change it.
- The optimizer's step, `load_state_dict` and the resizing of a storage wait for the pass.
- A parameter may be given other memory, as `to()` does. The pass holds on to the old.
- Any other write that torch counts refuses the version. It does not count one through `.data`.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from kuberefit.errors import RefitError
from kuberefit.tiles import accelerators
from kuberefit.tiles.tensors import is_plain_memory
from kuberefit.trainer.sources.source import Held

log = logging.getLogger(__name__)

# With more to copy than this, the pass runs within the call instead.
MAX_COPIED_BYTES = 64 << 20
# Where a DTensor, ZeRO-3 and FSDP1 keep a rank's part of a parameter.
_LOCAL_PARTS = ("_local_tensor", "ds_tensor", "_local_shard")
# The methods by which DeepSpeed's and Megatron's optimizers write or free the parameters.
_WRITERS = ("step", "step_with_ready_grads", "load_state_dict", "offload_states")
_POLL_SECONDS = 0.0005

# For each guard whose pass is under way, the event that ends it.
_passes: dict[WeightGuard, threading.Event] = {}
os.register_at_fork(after_in_child=_passes.clear)


class WeightGuard:
    """Guards one Publisher's weights, for one publish at a time.

    A publish calls hold() and begin() on the trainer's thread, and then runs its pass within
    beside(), which ends with check().
    """

    def __init__(self, modules: Sequence[nn.Module], optimizer: object) -> None:
        self._modules, self._optimizers = modules, _all_optimizers(optimizer)
        # By the number of the local tensor that each stands for, and their forms.
        self._copies: dict[int, Tensor] = {}
        self._forms: Mapping[int, object] = {}
        self._warned = False
        self._hooks = ExitStack()
        # Of the publish that is under way: the tensors whose writes torch counts, and those counts.
        self._watched: list[Tensor] = []
        self._counts: list[int] = []
        self._devices: set[torch.device] = set()
        # Whether its pass has to run within the call.
        self._must_stay = False
        # Waits for the work that the trainer had queued on its GPUs at the call.
        self._queued: list[Callable[[], None]] = []
        self._caller, self._began = threading.current_thread(), 0.0

    def open(self) -> None:
        for each in self._optimizers:
            self._hooks.enter_context(_before_writes(each, self._wait))
        for module in self._modules:
            self._hooks.enter_context(module.register_load_state_dict_pre_hook(_wait_for_all))

    def hold(self, tensors: Mapping[int, Tensor]) -> Held:
        """Return the local tensors as the pass is to read them: parameters, or else copies."""
        owners, others = self._parameters_by_storage(), {}
        for number, tensor in tensors.items():
            storage = _storage(tensor)
            if storage is None or storage not in owners:
                others[number] = tensor
                continue
            _resize_after_passes(storage)
            self._watched += (tensor, *owners[storage])
            owners[storage] = []
        self._counts = [tensor._version for tensor in self._watched]
        self._devices = {tensor.device for tensor in tensors.values()}
        if not self._can_copy(others.values()):
            self._must_stay, others = True, {}
        forms = {n: (t.dtype, t.shape, t.stride(), t.device) for n, t in others.items()}
        if moved := forms != self._forms:
            with torch.inference_mode(False):
                self._copies = {number: _room_for(tensor) for number, tensor in others.items()}
            self._forms = forms
        for number, tensor in others.items():
            _span(self._copies[number]).copy_(_span(tensor))
        return Held({**tensors, **self._copies}, moved)

    def begin(self) -> bool:
        """Have writers wait from now on. Returns False if the pass must run within the call."""
        if self._must_stay:
            self.release()
            return False
        self._queued = [gpu.mark() for gpu in accelerators.gpus(self._devices)]
        self._caller, self._began = threading.current_thread(), time.monotonic()
        _passes[self] = threading.Event()
        return True

    @contextmanager
    def beside(self) -> Iterator[None]:
        """Have this thread's GPU work follow what the trainer had queued at the call, no more."""
        with ExitStack() as stack:
            stack.callback(self.release)
            for gpu in accelerators.gpus(self._devices):
                stack.enter_context(gpu.working())
            for wait in self._queued:
                wait()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            yield

    def check(self, version: int) -> None:
        """Raise if a parameter has been written since the call. The weights may change again."""
        if any(tensor.is_cpu for tensor in self._watched):
            # torch counts a write when it ends, and on the host that may be long after it began.
            _let_call_end(self._caller, time.monotonic() - self._began)
        if self._counts != [tensor._version for tensor in self._watched]:
            raise RefitError(
                f"Version {version} was not published: something other than the optimizer has "
                "written a parameter while it was being read. Give optimizer= a list of all that "
                "write them, or call wait() before such a write, or leave out optimizer=."
            )
        self.release()

    def release(self) -> None:
        """Let go of the trainer's tensors, and let its writers go on."""
        self._watched, self._counts, self._devices, self._must_stay = [], [], set(), False
        if ended := _passes.pop(self, None):
            ended.set()

    def close(self) -> None:
        self._hooks.close()
        self._modules, self._optimizers, self._copies = (), [], {}

    def _wait(self, *_: object) -> None:
        if ended := _passes.get(self):
            ended.wait()

    def _parameters_by_storage(self) -> dict[UntypedStorage, list[Tensor]]:
        """Find the memory that only the optimizer writes, with the parameters that lie in it."""
        parameters: list[Tensor | None] = []
        changing: list[Tensor | None] = []
        for module in (each for root in self._modules for each in root.modules()):
            # An embedding with `max_norm` rewrites its rows in the forward pass.
            rewrites = vars(module).get("max_norm") is not None
            (changing if rewrites else parameters).extend(module._parameters.values())
            changing += module._buffers.values()
        for optimizer in self._optimizers:
            for group in vars(optimizer).get("param_groups", ()):
                parameters += group["params"]
        found = defaultdict(list)
        for storage, parameter in _with_storages(parameters):
            found[storage].append(parameter)
        for storage, _ in _with_storages(changing):
            found.pop(storage, None)
        return found

    def _can_copy(self, tensors: Iterable[Tensor]) -> bool:
        sizes = [_span(t).nbytes if is_plain_memory(t) else MAX_COPIED_BYTES + 1 for t in tensors]
        fits = sum(sizes) <= MAX_COPIED_BYTES
        if not (fits or self._warned):
            self._warned = True
            log.warning(
                "publish waits for its pass in spite of optimizer=, because over %d MiB of the "
                "weights are no plain parameters of the module or of the optimizer.",
                MAX_COPIED_BYTES >> 20,
            )
        return fits


def _all_optimizers(given: object) -> list[Any]:
    """List the optimizers and all that they wrap. A wrapper may step without its own `step`."""
    found: list[Any] = []
    left = list(given) if isinstance(given, list | tuple) else [given]
    while left:
        each = left.pop()
        if not callable(getattr(each, "step", None)) or isinstance(each, type):
            raise TypeError(f"optimizer must be an optimizer or a list of them, not {each!r:.80}.")
        # DeepSpeed's engine steps at each micro-batch, and its optimizer only when it writes.
        if not isinstance(each, nn.Module):
            found.append(each)
        left += filter(None, [vars(each).get("optimizer")])
        left += vars(each).get("chained_optimizers", ())
    if not found:
        raise TypeError(f"optimizer= has no optimizer in it: {given!r:.80}.")
    return found


@contextmanager
def _before_writes(optimizer: Any, wait: Callable[..., None]) -> Iterator[None]:
    """Have the optimizer call `wait` before it touches the parameters."""
    if "_optimizer_step_pre_hooks" in vars(optimizer):
        with optimizer.register_step_pre_hook(wait):
            yield
        return

    def waiting(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            wait()
            return method(*args, **kwargs)

        return call

    state, before = vars(optimizer), dict(vars(optimizer))
    ours = {n: waiting(getattr(optimizer, n)) for n in _WRITERS if hasattr(optimizer, n)}
    state.update(ours)
    yield
    for name in (name for name in ours if state.get(name) is ours[name]):
        del state[name]
        if name in before:
            state[name] = before[name]


def _wait_for_all(*_: object) -> None:
    """Wait for every pass. It belongs to no guard, so a module with this hook can be copied."""
    for ended in list(_passes.values()):
        ended.wait()


def _resize_after_passes(storage: UntypedStorage) -> None:
    """Make the storage wait before it frees its memory, which is how flat buffers are offloaded.

    torch keeps one Python object for each storage, so every view of it finds this method.
    """
    if "resize_" not in vars(storage):
        vars(storage)["resize_"] = partial(_resize, weakref.ref(storage))


def _resize(storage: Callable[[], Any], nbytes: int) -> Any:
    _wait_for_all()
    return UntypedStorage.resize_(storage(), nbytes)


def _storage(tensor: Tensor) -> UntypedStorage | None:
    """Return the storage of a tensor that is plain memory, and whose writes torch counts."""
    plain = is_plain_memory(tensor) and tensor.layout == torch.strided
    return tensor.untyped_storage() if plain and not tensor.is_inference() else None


def _with_storages(tensors: Iterable[Tensor | None]) -> Iterator[tuple[UntypedStorage, Tensor]]:
    for tensor in tensors:
        if tensor is not None:
            for part in (tensor, *(getattr(tensor, name, None) for name in _LOCAL_PARTS)):
                if part is not None and (storage := _storage(part)) is not None:
                    yield storage, tensor


def _span(tensor: Tensor) -> Tensor:
    """View the memory from a tensor's first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return tensor.as_strided((length,), (1,))


def _room_for(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _let_call_end(thread: threading.Thread, seconds: float) -> None:
    """Wait for at most so long while the thread is in one call, and the process computes.

    The thread itself may be asleep, while torch's others finish their parts of its operation.
    """

    def place() -> tuple[int, int] | None:
        frame = sys._current_frames().get(thread.ident or 0)
        return frame and (id(frame), frame.f_lasti)

    first, deadline = place(), time.monotonic() + seconds
    while _another_thread_runs() and place() == first and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _another_thread_runs() -> bool:
    for task in set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}:
        with suppress(OSError):
            if Path(f"/proc/self/task/{task}/stat").read_text().rpartition(") ")[2][0] in "RD":
                return True
    return False
