"""Learns a model's layouts just after a whole reload, and rehearses the warm route on that version.

The reload is the engine's own, so it says what a warm install must give. In the rehearsal, every
module that was probed or cannot be mapped takes its own path, and the model's hooks run. If that
changes a byte, the engine's steps do not do alone what they do together.
"""

import logging
from collections.abc import Callable, Collection, Hashable

import torch
from torch import Tensor, nn

from kuberefit.engines.captured import Captured, Written
from kuberefit.engines.model import EngineModel
from kuberefit.engines.modules import LoadedModule, OnlyWhole
from kuberefit.engines.state import Bounds
from kuberefit.engines.warm import WarmModel
from kuberefit.errors import TransferFailed
from kuberefit.inference.capture.recipe import Fetch
from kuberefit.inference.capture.slots import TensorSlot
from kuberefit.inference.capture.trace import is_plain
from kuberefit.inference.layouts.learner import ModuleLayout
from kuberefit.inference.layouts.probes import Unmappable
from kuberefit.inference.layouts.spans import Digests, Span

log = logging.getLogger(__name__)


def learn_model(
    engine: EngineModel, captured: Captured, fetch: Fetch, reload: Callable[[], None]
) -> WarmModel:
    """Learn the warm route of a model that a whole reload has just brought to a version.

    It raises OnlyWhole if there is no such route. The model holds the version either way.
    """
    if engine.only_whole:
        # Probes end in a second reload, whose collectives would wait for ranks that do not learn.
        raise OnlyWhole(engine.only_whole)
    with torch.no_grad(), engine.loadable():
        kinds = engine.post_load_steps() or {}
        modules, buffers = _loaded_modules(engine, captured, kinds)
    contents = _Contents(engine.model, modules)
    try:
        with torch.no_grad(), engine.loadable():
            probed = _map_modules(engine, captured, modules, fetch)
    except OnlyWhole as error:
        engine.only_whole = str(error)
        reload()
        raise
    warm = WarmModel(engine, captured, modules, buffers)
    rehearse(warm, probed, fetch, reload, contents)
    return warm


def rehearse(
    warm: WarmModel,
    probed: Collection[LoadedModule],
    fetch: Fetch,
    reload: Callable[[], None],
    contents: "_Contents | None" = None,
) -> None:
    """Install the version that a whole reload has just left. Raises OnlyWhole if that differs."""

    def copy_buffers() -> None:
        for _, written in warm.buffers:
            written.load(written.tensor, fetch)

    contents = contents or _Contents(warm.engine.model, warm.modules)
    for last in (False, True):
        warm.pending |= {module: "it was probed" for module in probed if module.layout}
        try:
            warm.install(copy_buffers, fetch)
            changed = contents.changed()
        except TransferFailed:
            raise
        except Exception as error:
            reload()
            raise OnlyWhole(f"its post-load steps fail when they run alone: {error!r}") from error
        warm.note_changes()
        if not changed:
            return
        reload()
        # A hook that changes a parameter in place must find it fresh each time.
        suspects = [m for m in warm.mapped if m.module in changed.values()]
        if last or not suspects:
            raise OnlyWhole(f"its post-load steps give another {min(changed)} when they run alone")
        for module in suspects:
            module.unmap("the model's hooks change it")
        warm.note_changes()
        warm.note_reload()


def _loaded_modules(
    engine: EngineModel, captured: Captured, steps: Collection[nn.Module]
) -> tuple[list[LoadedModule], list[tuple[TensorSlot, Written]]]:
    """Find the modules that the loader writes or that have a step, and the buffers that it writes.

    The step of a module that is not loaded may read others, as MLA's attention does.
    """
    bounds, buffers = Bounds(engine.model, steps), []
    found = {
        module: LoadedModule(engine, path, module, bounds, has_step=True)
        for path, module in engine.model.named_modules()
        if module in steps
    }
    for name, written in captured.tensors.items():
        path, _, key = name.rpartition(".")
        module = engine.module_at(path)
        if isinstance(written.tensor, nn.Parameter):
            if module not in found:
                found[module] = LoadedModule(engine, path, module, bounds, has_step=module in steps)
            found[module].written[key] = written
        else:
            holder = module._buffers if key in module._buffers else vars(module)
            if holder.get(key) is not written.tensor:
                raise OnlyWhole(f"its reload replaces {name}")
            buffers.append((TensorSlot(name, holder, key, written.tensor, False), written))
    order = {module: number for number, module in enumerate(steps)}
    return sorted(found.values(), key=lambda each: order.get(each.module, -1)), buffers


def _map_modules(
    engine: EngineModel, captured: Captured, modules: list[LoadedModule], fetch: Fetch
) -> list[LoadedModule]:
    """Give each module a layout or a reason, and return those that were probed."""
    kinds, probed = engine.post_load_steps() or {}, []
    tensors: list[Tensor] = [p for m in modules for p in m.module.parameters(recurse=False)]
    # The twin has the model's own buffers.
    tensors += [written.tensor for written in captured.tensors.values()]
    weights = {Span.of(tensor).storage for tensor in tensors if is_plain(tensor)}
    made = {m: m.made_storages() for m in modules if m.has_step}
    all_made = set[int]().union(*made.values())
    layouts: dict[Hashable, ModuleLayout | str] = {}
    for module in modules:
        layout: ModuleLayout | str
        if rerun := [name for name, written in module.written.items() if written.is_rerun]:
            layout = f"the loader computes on its {rerun[0]}"
        elif not module.has_step:
            layout = module.as_loaded()
        else:
            shared = layouts.get(kind := (kinds[module.module], module.kind()))
            if shared is None or (isinstance(shared, ModuleLayout) and module.repeats(shared)):
                probed.append(module)
                others = weights | all_made - made[module]
                layout = _probe(module, fetch, others, captured.stable_scales)
                layouts.setdefault(kind, layout)
            else:
                layout = shared
        if isinstance(layout, str):
            module.unmap(layout)
            continue
        try:
            module.adopt(layout, fetch)
        except Unmappable as error:
            module.unmap(f"its post-load step {error}" if module.has_step else "a hook repacks it")
    return probed


def _probe(
    module: LoadedModule, fetch: Fetch, weights: set[int], stable: bool
) -> ModuleLayout | str:
    try:
        return module.learn(fetch, weights, stable_scales=stable)
    except Unmappable as error:
        return f"its post-load step {error}"
    except (OnlyWhole, TransferFailed):
        raise
    except Exception as error:
        log.debug("A probe of %s has failed.", module.path, exc_info=True)
        return f"its post-load step fails on a probe, with {error!r:.200}"


class _Contents:
    """Keeps the digests of a model's parameters and buffers, and of what its steps have made."""

    def __init__(self, model: nn.Module, modules: Collection[LoadedModule]) -> None:
        self._model, self._modules = model, modules
        self._digests = self._digest()

    def changed(self) -> dict[str, nn.Module]:
        """Return the tensors that have changed or moved, with their modules."""
        now = self._digest()
        return {name: was[0] for name, was in self._digests.items() if now.get(name) != was}

    def _digest(self) -> dict[str, tuple[nn.Module, int, int]]:
        # By their memory, since many are reached twice.
        tensors: dict[Span, Tensor] = {}
        places = {}
        found = [(path, m, m._parameters | m._buffers) for path, m in self._model.named_modules()]
        found += [(m.path, m.module, m.readable(m.state())) for m in self._modules if m.has_step]
        for path, module, own in found:
            for name, tensor in own.items():
                if tensor is not None and is_plain(tensor) and not tensor.is_meta:
                    tensors[span := Span.of(tensor)] = tensor
                    places[f"{path}.{name}"] = module, span, tensor.numel() and tensor.data_ptr()
        digests = dict(zip(tensors, Digests(list(tensors.values()))().tolist(), strict=True))
        return {n: (module, at, digests[span]) for n, (module, span, at) in places.items()}
