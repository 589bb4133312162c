"""Reads one adapter of a PEFT model: all that PEFT would save, and what is trained beside it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture import bases
from kuberefit.inference.capture.adapter_settings import configuration
from kuberefit.inference.capture.adapters import file_prefix, peft_root, saved_names
from kuberefit.inference.capture.names import PREFIX, WRAPPER, plain_name
from kuberefit.net.protocol import some
from kuberefit.store.checkpoints import CONFIG, BadModel, read_json
from kuberefit.tiles import samples
from kuberefit.tiles.catalog import Sample
from kuberefit.trainer.sources import pretrained, wrappers
from kuberefit.trainer.sources.layout import Values
from kuberefit.trainer.sources.reading import Reading
from kuberefit.trainer.sources.wrappers import ModuleState

# A forward pass changes these, also where the base is frozen.
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")


class ModelAdapter:
    """Reads the adapter of that name from a model, however the model is wrapped and sharded."""

    def __init__(self, model: object, name: str) -> None:
        root: Any = peft_root(model) if isinstance(model, nn.Module) else None
        if root is None or not isinstance(model, nn.Module):
            raise TypeError(
                f"adapter={name!r:.80} names an adapter of a PEFT model, and weights is none. For "
                "an adapter's tensors, pass its configuration as adapter=."
            )
        self._model, self.name = model, name
        self._root: Any = root
        if name not in self._root.peft_config:
            known = ", ".join(self._root.peft_config)
            raise ValueError(f"The model has no adapter {name!r:.80}, only {known}.")
        # The root's tensors at the last reading, and the published name of each that is sent.
        self._tensors: dict[str, Any] = {}
        self._published: dict[str, str] = {}
        # Every parameter that has taken gradients. One that is frozen later has still changed.
        self._trained: dict[str, int] = {}
        self._merged: tuple[str, ...] = ()
        self._sampler = bases.Sampler((), lambda _: None, tuple)
        wrappers.sent_alone(root).add(self)

    @property
    def configuration(self) -> str:
        return configuration(self._root.peft_config[self.name])

    def tensors(self) -> dict[str, Any]:
        wrappers.refuse_prompts(self._root)
        state = ModuleState(self._model, within=self._root)
        tensors = {WRAPPER.sub("", name): value for name, value in state.unedited()}
        trained, merged = self._trained | state.trained(tensors), state.merged_prefixes()
        known = list(self._tensors), list(self._trained), self._merged
        if (list(tensors), list(trained), merged) != known:
            self._choose(state, list(tensors), trained, merged)
        self._tensors, self._trained, self._merged = tensors, trained, merged
        return {published: tensors[name] for name, published in self._published.items()}

    def base(self) -> dict[str, Sample]:
        """Sample the base of the last `tensors`. It is the same object while the base is."""
        return self._sampler.samples()

    def close(self) -> None:
        wrappers.sent_alone(self._root).discard(self)

    def _choose(
        self, state: ModuleState, names: list[str], trained: dict[str, int], merged: tuple[str, ...]
    ) -> None:
        """Decide which tensors are sent, and which of the others are sampled."""
        root, prefix = self._root, file_prefix(self._root)
        self._refuse_what_is_trained_around()
        saved = saved_names(root, self.name, names)
        others = [name for name in root.peft_config if name != self.name]
        base = [
            name
            for name in state.base_names(names)
            if (prefix + name).startswith(PREFIX) and name not in saved
            if not any(name.endswith(f".{other}") for other in others)
        ]
        resized = _resized_tables(self._model)
        beside = {
            name
            for name in base
            if name in trained or name.endswith(_STATISTICS) or plain_name(prefix + name) in resized
        }
        self._published = saved | {name: prefix + name for name in base if name in beside}
        sent = {trained[name] for name in self._published if name in trained}
        own = (name for name in trained if self.name in name.split("."))
        if lost := [name for name in own if trained[name] not in sent]:
            raise UnsupportedReshard(
                f"{some(lost)} are trained, and PEFT does not save them with the adapter. Leave "
                "out adapter= to have it merged."
            )
        # The original of a module that the adapter has a copy of takes no part in the result.
        frozen = [n for n in base if n not in beside and "original_module" not in n.split(".")]
        self._sampler = self._sampler_of(state, [n for n in frozen if not n.startswith(merged)])

    def _refuse_what_is_trained_around(self) -> None:
        outer = wrappers.innermost(self._model)
        if outer is not wrappers.innermost(self._root):
            inside = set(map(id, self._root.parameters()))
            named = outer.named_parameters()
            if around := [n for n, each in named if each.requires_grad and id(each) not in inside]:
                raise UnsupportedReshard(
                    f"{some(around)} are trained outside the PEFT model, so an adapter cannot "
                    "hold them. If engines do not need them, pass Publisher the PEFT model itself."
                )

    def _sampler_of(self, state: ModuleState, names: Sequence[str]) -> bases.Sampler:
        root, prefix = self._root, file_prefix(self._root)
        adapted = [name for name in names if name.endswith(".base_layer.weight")]
        chosen = samples.choose(adapted, sorted(set(names) - set(adapted)))
        own = {plain_name(prefix + name): name for name in chosen}
        modules = {
            WRAPPER.sub("", f"{p}."): m for p, m in root.named_modules(remove_duplicate=False)
        }
        sharded = state.is_flattened or bases.is_sharded(root)

        def read(plain: str) -> Sample | None:
            owner, _, key = (name := own[plain]).rpartition(".")
            module = modules.get(f"{owner}.")
            if module is None or not bases.is_quantised(module):
                return _sample(name, self._tensors[name])
            if sharded or key not in ("weight", "qweight"):
                return None
            return bases.of_quantised(module, None, bases.an_input(root, module))

        def writes() -> Hashable:
            values = (self._tensors[name] for name in chosen)
            if sharded:  # FSDP1 and ZeRO-3 keep a rank's part elsewhere.
                values = (getattr(v, "ds_tensor", getattr(v, "tensor", v)) for v in values)
            return tuple(bases.writes_to(each) for each in values if isinstance(each, Tensor))

        return bases.Sampler(own, read, writes)


def _sample(name: str, value: Any) -> Sample | None:
    try:
        reading = Reading([(name, value)])
        layout, values = reading.layouts()[name], Values(reading.locals)
    except UnsupportedReshard:  # A frozen base may be offloaded, since none of it is sent.
        return None
    if not layout.dtype.is_floating_point or layout.dtype.itemsize < 2 or 0 in layout.shape:
        return None
    parts = ((part.box, values[part]) for part in layout.parts)
    return bases.elements(layout.shape, samples.positions(layout.shape), parts)


def _resized_tables(wrapped: nn.Module) -> Iterable[str]:
    """Name the embedding and the head, which PEFT saves too, if their vocabulary was resized."""
    model = pretrained.transformers_model(wrapped)
    if model is None or (folder := pretrained.source_folder(model)) is None:
        return ()
    try:
        loaded = read_json(folder / CONFIG).get("vocab_size")
    except BadModel:
        return ()
    if loaded in (None, getattr(model.config, "vocab_size", loaded)):
        return ()
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    paths = [path for path, module in model.named_modules() if module in tables]
    return {plain_name(f"{path}.{key}") for path in paths for key in ("weight", "bias")}


def given_configuration(adapter: object) -> str:
    """Check and serialise the configuration that comes with an adapter's bare tensors."""
    if not (isinstance(adapter, Mapping) or hasattr(adapter, "peft_type")):
        raise TypeError(
            f"adapter must be an adapter's name or its configuration, not {adapter!r:.80}."
        )
    return configuration(adapter)
