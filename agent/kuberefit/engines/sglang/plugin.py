"""Makes one of SGLang's schedulers a receiver.

Every release takes any weight set in one call, `install`, which `SglangDriver` uses. From 1.0 the
default set's whole model can also come within one of SGLang's own sessions, through the handler
"kuberefit". A session unpacks and repacks every module, so such an install is a whole reload.
"""

import logging
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.distributed.parallel_state import get_world_group
from torch import Tensor, nn

from kuberefit.engines.base import Engine, Order, Outcome
from kuberefit.engines.server import Server, server_name
from kuberefit.engines.sglang import releases, requests
from kuberefit.engines.sglang.adapters import SglangAdapters
from kuberefit.engines.sglang.caches import SchedulerCaches
from kuberefit.engines.sglang.model import TOKEN_MAPS, SglangDraft, SglangModel, has_dummy_weights
from kuberefit.engines.sglang.stages import StageOutcomes
from kuberefit.errors import RefitError, UnsupportedReshard
from kuberefit.inference.capture.addresses import Addresses
from kuberefit.inference.capture.recipe import Installable
from kuberefit.net import UNTOUCHED, VARIABLE
from kuberefit.net.protocol import DEFAULT_NAME, DEFAULT_SET, DRAFT_SET
from kuberefit.tiles.catalog import Catalog

log = logging.getLogger(__name__)

_NOT_IN_A_SESSION = (
    "A session takes only the default set's whole model. Post an adapter or a draft to "
    '/update_weights_from_disk, with "load_format": "kuberefit".'
)


@dataclass
class _WeightUpdate:
    """One of SGLang's sessions. It unpacks the weights at its start, and repacks at its end."""

    addresses: Addresses
    loaded: bool = False
    # Whether its refit succeeded on this rank. None if it has had none.
    succeeded: bool | None = None
    # It has had weights from elsewhere.
    loaded_otherwise: bool = False


class SglangEngine(SglangModel, Engine):
    """One scheduler's rank. `drafts` are the runners of its draft models."""

    def __init__(self, scheduler: Any, drafts: Sequence[Any]) -> None:
        runner = scheduler.tp_worker.model_runner
        super().__init__(runner, initial_weights=not has_dummy_weights(runner))
        self.scheduler = scheduler
        self.caches = SchedulerCaches(scheduler, self.cache_keys)
        self._drafts = [SglangDraft(draft, self.model) for draft in drafts]
        manager = getattr(runner, "lora_manager", None)
        self._adapters = None if manager is None else SglangAdapters(manager)
        self._session: _WeightUpdate | None = None
        self._stages = StageOutcomes() if releases.setting("pp_size") > 1 else None
        # The set of the last install, until the other stages' outcomes of it have been read.
        self._uncollected: str | None = None
        # Whether a pause may have kept requests for an adapter that was withdrawn or removed.
        self._has_withdrawn = False

    def start(self, server: Server | None = None) -> None:
        server = server or Server.inherited() or Server(server_name(releases.server_args().port))
        world = get_world_group()
        self.connect(
            group=world.broadcast_object(f"sglang-{server.name}"),
            rank=world.rank_in_group,
            world_size=world.world_size,
            control=server.control,
        )

    def join(self, rendezvous: str | None, name: str) -> str:
        """Leave any job, and join that one under that name. Returns all ranks' errors, or ""."""
        error = ""
        try:
            self.close()
            if rendezvous:
                os.environ[VARIABLE] = rendezvous
            self.start(Server(name))
        except Exception as cause:  # It would end the scheduler.
            error = f"{type(cause).__name__}: {cause}"
        return Outcome.of_all(releases.gather(self.scheduler, Outcome(error, False))).error

    def adapters(self) -> SglangAdapters:
        if self._adapters is None:
            raise UnsupportedReshard(
                "SGLang serves no adapters. Start it with --enable-lora, --max-lora-rank and "
                "--lora-target-modules, or leave out adapter= to have Publisher merge it."
            )
        if releases.setting("tokenizer_worker_num") > 1:
            raise UnsupportedReshard(
                "Only one of SGLang's tokenizer workers would learn of a new adapter. Start it "
                "with --tokenizer-worker-num 1."
            )
        return self._adapters

    def draft(self) -> SglangDraft:
        if not self._drafts:
            raise UnsupportedReshard(
                f"SGLang has no draft model for the weight set {DRAFT_SET}. Start it with a "
                "--speculative-algorithm that has one, or give the set another name."
            )
        if len(self._drafts) > 1:
            raise UnsupportedReshard(
                f"SGLang has {len(self._drafts)} draft models, and the weight set {DRAFT_SET} "
                "refits one. Start it without --enable-multi-layer-eagle."
            )
        if releases.server_args().speculative_token_map:
            raise UnsupportedReshard(
                "SGLang has cut the draft's head out of the target's, and cannot load it again. "
                "Start it without --speculative-token-map."
            )
        return self._drafts[0]

    def capture(self, catalog: Catalog, weight_set: str = DEFAULT_SET) -> Installable:
        if not catalog.adapter:
            runner = self.draft().runner if weight_set == DRAFT_SET else self.runner
            if objection := releases.objection(runner):
                raise UnsupportedReshard(objection)
            mapped = weight_set == DRAFT_SET and any(
                n.endswith(TOKEN_MAPS) for n in catalog.tensors
            )
            if mapped and has_dummy_weights(runner):
                raise UnsupportedReshard(
                    "The draft has a vocabulary of its own, whose map SGLang reads only at the "
                    "start. Start it with --speculative-draft-load-format auto."
                )
        return super().capture(catalog, weight_set)

    @property
    def adapter_ids(self) -> dict[str, str]:
        return {} if self._adapters is None else dict(self._adapters.ids)

    def why_refused(self, request: Any) -> str:
        """Say why that request must be refused, or return "" if it may be served."""
        ids = self.adapter_ids if self.withdrawn else {}
        reasons = {ids[name]: reason for name, reason in self.withdrawn.items() if name in ids}
        if self._adapters and (name := self._adapters.removed.get(request.lora_id)):
            return f"The adapter {name} has been removed."
        return self.why_not_serving() or reasons.get(request.lora_id, "")

    def end_requests_for_withdrawn_adapters(self) -> None:
        if self._has_withdrawn:
            self._has_withdrawn = False
            requests.abort_refused(self.scheduler, self.why_refused)
            if self._adapters:
                self._adapters.free_removed()

    def end_requests_for_removed_adapters(self) -> None:
        """Free their names now, if the pause of their removal has lasted until an install."""
        if self._adapters and self._adapters.has_any_to_free:
            removed = self._adapters.removed
            requests.abort_refused(self.scheduler, lambda each: removed.get(each.lora_id, ""))
            self._adapters.free_removed()

    def remove(self, weight_set: str) -> None:
        self._has_withdrawn = True
        super().remove(weight_set)

    def _withdraw(self, weight_set: str) -> None:
        self._has_withdrawn |= weight_set not in self.withdrawn
        super()._withdraw(weight_set)

    def lose_adapter(self, lora_id: str) -> None:
        """Forget an adapter that SGLang has unloaded, so that the sidecar may install it again."""
        for name in [name for name, known in self.adapter_ids.items() if known == lora_id]:
            del self.adapters().ids[name]
            self.adapter_versions.pop(name, None)
            self.forget(DEFAULT_SET if name == DEFAULT_NAME else name)

    def forget_models(self) -> None:
        self.forget(DEFAULT_SET)
        self.forget(DRAFT_SET)

    @property
    def has_stages(self) -> bool:
        return self._stages is not None

    @property
    def whole(self) -> bool:
        """Whether no set is half-written, and no session has unpacked the weights."""
        return not self.why_half_written() and self._session is None

    def note_other_load(self) -> None:
        super().note_other_load()
        self.caches.follow(self.adapter_ids)
        if self._session is not None:
            self._session.loaded_otherwise = True

    def _conclude_stage(self, weight_set: str, outcome: Outcome) -> None:
        """Record how an install has ended in this pipeline stage, and tell any others."""
        self.conclude(weight_set, outcome)
        self.caches.follow(self.adapter_ids)
        if self._stages is not None:
            self._stages.post(outcome)
            self._uncollected = weight_set

    def collect_stage_outcomes(self) -> None:
        """Record how the last install has ended in all pipeline stages, if that is not known."""
        weight_set, self._uncollected = self._uncollected, None
        if weight_set is not None and self._stages is not None:
            self.conclude(weight_set, Outcome.of_all(self._stages.collect()))

    # In one call

    def install(self, fields: Mapping[str, Any], *, flush_cache: bool, label: str | None) -> str:
        """Install a version, on all ranks together. Returns the errors of all ranks, or ""."""
        installs, order, error = self.installs, Order(), ""
        try:
            order = Order.parse(fields)
            if self._session is not None:
                raise RefitError("A session is open. Post to /end_weight_update first.")
            if not order.remove:
                self.end_requests_for_removed_adapters()
                self.caches.check_install(rekey=order.rekey, flush_cache=flush_cache)
            lora_id = self.adapter_ids.get(order.weight_set or DEFAULT_NAME)
            if order.recompute and lora_id:
                requests.retract_if_any(self.scheduler, lambda each: each.lora_id == lora_id)
            # A step that was launched before the pause may still be reading the weights.
            torch.get_device_module(self.runner.device).synchronize()
            self.update(order)
        except Exception as cause:  # It would end the scheduler.
            log.exception("The install failed.")
            error = f"{type(cause).__name__}: {cause}"
        own = self.outcome(error, self.installs > installs)
        outcome = Outcome.of_all(releases.gather(self.scheduler, own))
        error, wrote = outcome.error, outcome.wrote
        if wrote and not error and flush_cache and not releases.flush_cache(self.scheduler):
            error = "The cache cannot be flushed while requests run. Pause with mode retract."
        if wrote and not error:
            releases.label(self.scheduler, label)
        self._conclude_stage(order.weight_set, outcome._replace(error=error))
        if error and not self.has_stages and self.whole:
            return f"{UNTOUCHED} {error}"
        return error

    # In a session

    def begin_session(self, unpack: Callable[[], Any]) -> Any:
        """Have SGLang open a session with `unpack`, and return its answer."""
        addresses = Addresses(self.places)
        with self.loadable():
            answer = unpack()
        if answer.success:
            self._session = _WeightUpdate(addresses)
        return answer

    def intact(self) -> bool:
        return self._session is None and super().intact()

    def post_load_steps(self) -> Mapping[nn.Module, Hashable] | None:
        # In a session the steps run only at its end, after the install.
        return super().post_load_steps() if self._session is None else None

    def fail_session(self) -> None:
        if self._session is not None:
            self._session.succeeded = False

    def recheck_adapters(self) -> None:
        if self._session is None:  # Else the base is still unpacked.
            super().recheck_adapters()

    @contextmanager
    def keeping_tensors(self) -> Iterator[None]:
        """Leave it to `process` while a session is open, since that runs the post-load step."""
        with super().keeping_tensors() if self._session is None else nullcontext():
            yield

    @contextmanager
    def reloading(self) -> Iterator[None]:
        if (session := self._session) is None:
            with super().reloading():
                yield
            return
        with self.loadable():
            if not session.loaded:
                session.loaded = True
                self.rebuild()
            yield

    def handle(self, context: Any, payload: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
        if (session := self._session) is None:
            raise RefitError(_NOT_IN_A_SESSION)
        session.succeeded = False
        installs = self.installs
        order = Order.parse(payload)
        if order.weight_set != DEFAULT_SET:
            raise RefitError(_NOT_IN_A_SESSION)
        self.update(order)
        if self.installs == installs:
            # The session's end would process weights that have been processed already.
            again = Order(self.version(), order.timeout)
            if again.version is None:
                raise RefitError("No version is staged yet. Name the version to wait for.")
            self.forget()
            self.update(again)
        if not session.loaded:
            raise RefitError(_NOT_IN_A_SESSION)
        session.succeeded = True
        return []  # So SGLang derives its own tensors from the parameters when the session ends.

    def process(self, post_load: Callable[[], str | None]) -> str | None:
        """Run SGLang's post-load step. Returns why the weights are not whole, if they are not."""
        session = self._session
        if session is None or (session.succeeded is None and session.loaded_otherwise):
            return post_load()
        error: str | None = "The refit has failed."
        try:
            if session.succeeded is not False:
                with self.loadable():
                    error = post_load()
            if error is None:
                session.addresses.restore()
                self.check_unloaded()
        except Exception as cause:
            # An exception would end the scheduler, and a later refit can still repair the model.
            error = f"{type(cause).__name__}: {cause}"
        if error is not None:
            session.addresses.abandon()
        return error

    def end_session(self, error: str) -> str:
        """Close the session, given its ranks' errors. Returns any other reason to fail it."""
        session, self._session = self._session, None
        if session is None:
            return ""
        if session.succeeded is None and session.loaded_otherwise:
            return ""
        # Ending a session that has loaded nothing processes the weights a second time.
        cause = error or ("" if session.succeeded else "A session has ended with no refit.")
        if cause:
            self.forget()
            self._note_model_write(DEFAULT_SET)
        else:
            self.recheck_adapters()
        ranks = releases.gather(self.scheduler, self.outcome(cause, True))
        self._conclude_stage(DEFAULT_SET, Outcome.of_all(ranks)._replace(error=cause))
        return "" if error else self.why_half_written()
