"""A worker extension for TensorRT-LLM's PyTorch backend: written against its source, not run on it.

Give `ray_worker_extension_cls="kuberefit.engines.trtllm.WorkerExtension"`.
"""

import copy
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from urllib.parse import quote

import torch
from tensorrt_llm.llmapi import rlhf_utils
from torch import Tensor, nn

from kuberefit.engines.base import Engine, Order, Outcome
from kuberefit.engines.model import Load
from kuberefit.engines.server import configured_url, server_name
from kuberefit.engines.twin import own_parameters, stand_in
from kuberefit.errors import InstallFailed, UnsupportedReshard
from kuberefit.net import NAME

_GROUP_KEY = "kuberefit/group"
_PORT = 8000


class TrtllmEngine(Engine):
    def __init__(self, model_engine: Any) -> None:
        load_format = getattr(getattr(model_engine, "llm_args", None), "load_format", None)
        dummy = str(getattr(load_format, "name", load_format)).lower() == "dummy"
        super().__init__(model_engine.model, initial_weights=not dummy)
        if getattr(model_engine, "moe_load_balancer", None) is not None:
            raise UnsupportedReshard("TensorRT-LLM cannot reload under its MoE load balancer.")
        # Its loader keeps state that the post-load step needs, so every install goes through it.
        self.in_place = False
        self._loader = model_engine.model_loader
        self.hf_config = getattr(
            getattr(self.model, "model_config", None), "pretrained_config", None
        )

    def blueprint(self, module: nn.Module) -> Mapping[str, Tensor]:
        parameters = own_parameters(module)
        for name, was in getattr(module, "rebuild_tensor_metadata", {}).items():
            if name in parameters:
                meta = was["meta"] if isinstance(was, dict) else was
                parameters[name] = stand_in(parameters[name], meta)
        return parameters

    def loader(self, model: nn.Module) -> Load:
        loader = self._loader
        if model is not self.model:
            loader = copy.copy(loader)
            loader.weight_mapper = type(loader.weight_mapper)()
            loader.weight_mapper.init_model_and_config(model, self._loader.weight_mapper.config)
        return lambda weights: loader.reload(model, dict(weights), allow_partial_loading=True)

    @contextmanager
    def reloading(self) -> Iterator[None]:
        self._each_module("check_reload_capability")
        _call(self._loader, "begin_update_weights")
        try:
            self._each_module("pre_reload_weights")
            yield
            _call(self._loader, "finalize_update_weights")
            self._each_module("process_weights_after_loading", "post_load_weights")
        except BaseException:
            _call(self._loader, "abort_update_weights")
            raise

    def _each_module(self, *hooks: str) -> None:
        for module in self.model.modules():
            if not getattr(module, "_weights_removed", False):
                for hook in hooks:
                    _call(module, hook)


class WorkerExtension(rlhf_utils.WorkerExtension):  # type: ignore[misc]
    """Makes each of TensorRT-LLM's workers a receiver."""

    engine: Any
    _kuberefit: TrtllmEngine
    _kuberefit_pause: "_Pause"

    def __init_subclass__(cls) -> None:
        """Wrap the worker's own methods, which an extension is not allowed to define."""
        super().__init_subclass__()
        _wrap(cls, "setup_engine", before=_name_the_group, after=_connect)
        _wrap(cls, "sleep", before=_fall_asleep)
        _wrap(cls, "wakeup", after=lambda worker, *_, **__: worker._kuberefit.wake())

    def update_weights(self, ipc_handles: Mapping[str, Any] | None = None) -> None:
        """Install a version for `{"kuberefit": '{"version": 7}'}`, and pass on any other call."""
        if ipc_handles is None or NAME not in ipc_handles:
            self._kuberefit.forget()
            super().update_weights(ipc_handles)
            if ipc_handles is None:  # That call ends one of TensorRT-LLM's own updates.
                self._kuberefit.note_other_load()
                self._kuberefit_pause.end_if_serving()
            return
        fields = json.loads(ipc_handles[NAME])
        drain, reset_cache = fields.pop("drain", True), fields.pop("reset_cache", True)
        order = Order.parse(fields)
        self._kuberefit_pause.begin(drain=drain)
        try:
            _install(
                self._kuberefit, order, self.engine.reset_prefix_cache if reset_cache else None
            )
        finally:
            self._kuberefit_pause.end_if_serving()


class _Pause:
    """Keeps the executor's loop stopped, also between calls, while the engine must not serve.

    TensorRT-LLM has no way to refuse a request from here, so requests wait for the install.
    """

    def __init__(self, executor: Any, engine: TrtllmEngine) -> None:
        self._executor, self._engine = executor, engine
        self._stopped: ExitStack | None = None

    def begin(self, *, drain: bool = True) -> None:
        if self._stopped is None:
            executor, stack = self._executor, ExitStack()
            stop = executor.control_action
            stack.enter_context(stop(drain=drain))
            if detector := getattr(executor, "hang_detector", None):
                stack.enter_context(detector.pause())  # It would end a loop that stays stopped.
            # The worker's own calls, such as its sleep, would restart the loop as they end.
            executor.control_action = lambda **_: nullcontext(executor)
            stack.callback(setattr, executor, "control_action", stop)
            self._stopped = stack

    def end_if_serving(self) -> None:
        if self._stopped is not None and not self._engine.why_not_serving():
            stopped, self._stopped = self._stopped, None
            stopped.close()


def _install(engine: TrtllmEngine, order: Order, reset_cache: Callable[[], None] | None) -> None:
    """Install on all ranks, which raise alike. Their loops are stopped, so a collective is safe."""
    installs, cause = engine.installs, None
    try:
        engine.update(order)
        if reset_cache:
            reset_cache()
    except Exception as error:
        cause = error
    outcome = Outcome(
        f"{type(cause).__name__}: {cause}" if cause else "", engine.installs > installs
    )
    outcomes = [outcome] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(outcomes, outcome)
    outcome = Outcome.of_all(outcomes)
    engine.conclude(order.weight_set, outcome)
    if outcome.error:
        raise cause or InstallFailed(f"Another rank has failed. {outcome.error}")


def _name_the_group(worker: Any, *_: Any, **__: Any) -> None:
    """Have rank 0 leave the replica's name in the process group's store, for the others.

    A collective would not do: once the engine is set up, its own thread waits in one on that group.
    """
    if torch.distributed.get_rank() == 0:
        _store().set(_GROUP_KEY, f"trtllm-{server_name(_PORT)}")


def _connect(worker: Any, *_: Any, **__: Any) -> None:
    url = _url()
    if key := os.environ.get("KUBEREFIT_ENGINE_KEY"):
        url = url.replace("://", f"://{quote(key, safe='')}@", 1)
    worker._kuberefit = TrtllmEngine(worker.engine.model_engine)
    worker._kuberefit.connect(
        group=_store().get(_GROUP_KEY).decode(),
        rank=torch.distributed.get_rank(),
        world_size=torch.distributed.get_world_size(),
        control=url,
    )
    worker._kuberefit_pause = _Pause(worker.engine, worker._kuberefit)
    if worker._kuberefit.why_not_serving():
        worker._kuberefit_pause.begin()


def _fall_asleep(worker: Any, *arguments: Any, **named: Any) -> None:
    (tags,) = *arguments, *named.values()
    discards = any(str(getattr(tag, "value", tag)).startswith("model") for tag in tags)
    if discards:
        worker._kuberefit_pause.begin()
    worker._kuberefit.sleep(discards=discards)


def _url() -> str:
    return configured_url() or f"http://127.0.0.1:{_PORT}"


def _store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def _wrap(
    cls: type,
    method: str,
    before: Callable[..., None] = lambda *_, **__: None,
    after: Callable[..., None] = lambda *_, **__: None,
) -> None:
    original = getattr(cls, method)

    def wrapper(worker: Any, *args: Any, **kwargs: Any) -> Any:
        before(worker, *args, **kwargs)
        result = original(worker, *args, **kwargs)
        after(worker, *args, **kwargs)
        return result

    setattr(cls, method, wrapper)


def _call(target: object, hook: str) -> None:
    """Call a hook if it exists. Modules have only those that they need, and releases differ."""
    if hasattr(target, hook):
        getattr(target, hook)()
