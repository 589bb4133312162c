"""Runs the hook in which an SGLang model derives tensors from its parameters, as MLA's are.

A model's loader ends by calling the hook. That is more than copying, so the whole loader would have
to run again in each pause. SGLang also calls the hook alone, for loads that bypass the loader, and
so do we. It comes before the modules' post-load steps, and reads parameters as they were loaded.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_HOOK = "post_load_weights"


class Hook:
    """Runs one model's hook, and finds out which modules it reads."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._read: set[nn.Module] | None = None if hasattr(model, _HOOK) else set()

    def run(self) -> None:
        if hook := getattr(self._model, _HOOK, None):
            hook()

    def reads(self, module: nn.Module) -> bool:
        """Whether the hook uses that module's parameters. Until it has been watched, it may."""
        return self._read is None or module in self._read

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Note what the hook reads, if that is not known yet, and it runs within."""
        if self._read is not None:
            yield
            return
        hook = getattr(self._model, _HOOK)

        def watch() -> None:
            modules = list(self._model.modules())
            own = [(module, p) for module in modules for p in module.parameters(recurse=False)]
            with _Arguments() as arguments:
                hook()
            self._read = {module for module, parameter in own if id(parameter) in arguments.seen}

        with _replaced(self._model, watch):
            yield


@contextmanager
def left_out(model: nn.Module) -> Iterator[None]:
    """Have the model's loader skip the hook. A multimodal model's is its language model's."""
    with ExitStack() as stack:
        part: Any = model
        while hasattr(part, _HOOK):
            stack.enter_context(_replaced(part, lambda *args, **kwargs: None))
            part = part._modules.get("language_model")
        yield


@contextmanager
def _replaced(model: nn.Module, hook: Callable[..., None]) -> Iterator[None]:
    state = vars(model)
    old = state.get(_HOOK)
    state[_HOOK] = hook
    try:
        yield
    finally:
        del state[_HOOK]
        if old is not None:
            state[_HOOK] = old


class _Arguments(TorchFunctionMode):
    """Notes the identities of the tensors that any of torch's functions is given."""

    def __init__(self) -> None:
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs))
        self.seen.update(id(leaf) for leaf in leaves if isinstance(leaf, Tensor))
        return func(*args, **kwargs or {})
