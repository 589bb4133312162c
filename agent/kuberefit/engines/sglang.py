"""One of SGLang's schedulers as a receiver, behind the weight-update handler "kuberefit"."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from sglang.srt.distributed.parallel_state import get_world_group
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.model_loader.loader import QuantizedRLModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_model, get_parallel, get_server_args, get_serving
from torch import Tensor, nn

from kuberefit.engines.address import configured_url, server_name
from kuberefit.engines.base import Engine, Order, parameters_of
from kuberefit.engines.rebuild import Rebuild
from kuberefit.engines.twin import blank, own_parameters
from kuberefit.errors import RefitError

_BLUEPRINT = "_kuberefit_blueprint"
_UNSET_SCALE = -1.0


def record_blueprint(model: nn.Module) -> None:
    """Call before the model is loaded."""
    for module in model.modules():
        blanks = {name: blank(like) for name, like in own_parameters(module).items()}
        setattr(module, _BLUEPRINT, blanks)


class SglangEngine(Engine):
    """SGLang unpacks its weights when a session begins, and processes them when it ends."""

    def __init__(self, updater: Any) -> None:
        super().__init__(updater.get_model())
        self._updater = updater
        self._rebuild: Rebuild | None = None
        # Whether this session's refit succeeded. None if it has had none.
        self._succeeded: bool | None = None
        if get_model().load_format == "dummy":
            # Most trainers publish no cache scales, so these must not stay random.
            for name in parameters_of(self.model, BaseKVCacheMethod):
                self.model.get_parameter(name).data.fill_(_UNSET_SCALE)

    def start(self) -> None:
        if get_parallel().dp_size > 1:
            raise RefitError(
                "SGLang has no plugin updates for data-parallel replicas in one server. "
                "Run a server for each replica."
            )
        serving, world = get_serving(), get_world_group()
        keys = ":".join(
            quote(key or "", safe="") for key in (serving.admin_api_key, serving.api_key)
        )
        url = configured_url() or get_server_args().url()
        self.connect(
            group=world.broadcast_object(f"sglang-{server_name(url)}"),
            rank=world.rank_in_group,
            world_size=world.world_size,
            control=url.replace("://", f"://{keys}@"),
        )

    def blueprint(self, module: nn.Module) -> Mapping[str, Tensor]:
        recorded: Mapping[str, Tensor] = getattr(module, _BLUEPRINT, None) or own_parameters(module)
        return recorded

    def optional(self, twin: nn.Module) -> Sequence[str]:
        return parameters_of(twin, BaseKVCacheMethod)

    def placement(self) -> Hashable:
        experts = get_global_expert_location_metadata()
        return None if experts is None else bytes(experts.physical_to_logical_map_cpu.numpy())

    @contextmanager
    def reloading(self) -> Iterator[None]:
        # --load-format flash_rl quantises within its own loader.
        if self._rebuild is None and not QuantizedRLModelLoader.is_reload_scenario(self.model):
            self._rebuild = Rebuild(self.model, self.blueprint)
        dtype = self._updater.model_config.dtype
        with self._updater.weight_scope(), set_default_torch_dtype(dtype):
            yield

    def handle(self, context: Any, payload: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
        self._succeeded = False
        installs = self.installs
        order = Order.parse(payload)
        self.update(order)
        if self.installs == installs:
            # The session's end would process weights that have been processed already.
            again = Order(self.version(), order.timeout)
            if again.version is None:
                raise RefitError("No version is staged yet. Name the version to wait for.")
            self.forget()
            self.update(again)
        self._succeeded = True
        return []  # So SGLang derives its own tensors from the parameters when the session ends.

    def end_session(self, process: Callable[[], str | None]) -> str | None:
        """Runs SGLang's post-load step. Returns why the weights are not whole, if they are not."""
        rebuild, self._rebuild = self._rebuild, None
        succeeded, self._succeeded = self._succeeded, None
        error: str | None = "The refit failed, so the engine must not serve until one succeeds."
        try:
            if succeeded is not False:
                with set_default_torch_dtype(self._updater.model_config.dtype):
                    error = process()
            if rebuild is not None and error is None:
                rebuild.finish()
        except Exception as cause:
            # An exception would end the scheduler, and a later refit can still repair the model.
            error = f"{type(cause).__name__}: {cause}"
        # A session with no refit may have loaded other weights, or processed these a second time.
        if error is not None or not succeeded:
            self.forget()
        if error is not None and rebuild is not None:
            rebuild.abandon()
        return error
