"""vLLM's draft model, less the embeddings and the head that it has borrowed from the target."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from kuberefit.engines.twin import own_parameters, substituted
from kuberefit.engines.vllm.loader import VllmModel
from kuberefit.errors import UnsupportedReshard


class _Borrowed(nn.Module):
    """Has a borrowed module's names, for the draft's loader to find, and drops what it is given."""

    def __init__(self, like: nn.Module, device: torch.device) -> None:
        super().__init__()
        like = getattr(like, "base_layer", like)
        for name in own_parameters(like):
            parameter = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
            rows = getattr(like, "org_vocab_size", None) if name == "weight" else None
            vars(parameter)["weight_loader"] = _dropper(rows)
            self.register_parameter(name, parameter)
        for name, child in like.named_children():
            self.add_module(name, _Borrowed(child, device))


def _dropper(rows: int | None) -> Any:
    def drop(param: Tensor, loaded_weight: Tensor, *_: Any, **__: Any) -> None:
        if rows is not None and len(loaded_weight) < rows:
            raise UnsupportedReshard(
                f"The draft has a vocabulary of its own, of {len(loaded_weight)} tokens, and vLLM "
                f"has given it the target's, of {rows}. It does so on dummy weights, so start it "
                "from the draft's checkpoint."
            )

    return drop


class OnAnotherStage(nn.Module):
    """The draft of a rank that is not in a pipeline's last stage, and so holds none of it."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for _ in weights:
            pass


class VllmDraft(VllmModel):
    """Make it while the target is at rest, since a reload swaps the target's parameters."""

    bookkeeping = (*VllmModel.bookkeeping, "has_own_embed_tokens", "has_own_lm_head")

    def __init__(
        self, model: nn.Module, target: nn.Module, config: Any, device: torch.device
    ) -> None:
        speculation = config.speculative_config
        load_config = speculation.draft_load_config or config.load_config
        super().__init__(model, config, speculation.draft_model_config, load_config, device)
        theirs = {*map(id, target.modules()), *map(id, target.parameters())}

        def borrowed(module: nn.Module) -> bool:
            own = {id(parameter) for parameter in module.parameters()}
            return id(module) in theirs or (bool(own) and own <= theirs)

        self._sinks = {m: _Borrowed(m, device) for m in model.modules() if borrowed(m)}

    def substitute(self, module: nn.Module) -> nn.Module:
        return self._sinks.get(module, module)

    def optional(self, twin: nn.Module) -> Sequence[str]:
        # EAGLE-3 has this only with a vocabulary of its own.
        return [*super().optional(twin), "draft_id_to_target_id"]

    def start_reload(self) -> None:
        # A reload would take the sinks' parameters away, and the target's apart.
        with substituted(self.model, lambda m: nn.Module() if m in self._sinks else m):
            super().start_reload()

    @contextmanager
    def reloading(self) -> Iterator[None]:
        # The steps after a load may derive tensors from the borrowed ones.
        with super().reloading(), substituted(self.model, self.substitute):
            yield
