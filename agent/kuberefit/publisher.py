"""The trainer's side of a refit."""

import logging
from collections.abc import Mapping
from typing import Any, Literal, Self

import torch

from kuberefit import arguments
from kuberefit.client import wait_for
from kuberefit.errors import RefitError
from kuberefit.net.protocol import MAX_RETAIN
from kuberefit.reports import Outcome
from kuberefit.trainer.formats.function import FormatFunction
from kuberefit.trainer.formats.quantizer import NamedFormat, Quantizer
from kuberefit.trainer.guard import WeightGuard
from kuberefit.trainer.launch import joining, place
from kuberefit.trainer.rank import PublishOptions, TrainerRank
from kuberefit.trainer.snapshots import Keep
from kuberefit.trainer.sources.bridge import is_bridge
from kuberefit.trainer.sources.source import Source, Weights, WireDtype
from kuberefit.trainer.sources.tracing import Convert
from kuberefit.v1.rendezvous_pb2 import PublisherState, WaitRequest

log = logging.getLogger(__name__)


class Publisher:
    """Publishes one trainer rank's shards. Make one on every rank.

    Args:
        weights: A module, a mapping, or a function that returns a mapping or pairs. It is read
            afresh at each publish. A value is a tensor, a DTensor, a `Shard` or a list of Shards.
            A Megatron model may also be the list of its virtual pipeline stages.
        name: The weight set. Give each model in a job its own.
        adapter: Publishes a PEFT adapter alone, instead of merging it into the base. It is the
            adapter's name if `weights` is the model, or its configuration if they are its tensors.
        rendezvous: A rendezvous's address, which embeds the agent in this process, or a sidecar's,
            as "unix:///path". The default is $KUBEREFIT_RENDEZVOUS, else the pod's sidecar.
        rank: This rank's number among those that publish. The default is torch.distributed's.
        world_size: How many ranks publish. The default is torch.distributed's.
        run: Names this life of the trainer, alike on all ranks. By default the ranks agree on a
            new name through torch.distributed's store. Without one, pass a new name at each launch.
        dtype: The dtype in which floating tensors are sent, or a function from a tensor's name to
            one. None keeps a tensor's own. A tensor that an engine holds wider is sent uncast.
        convert: Turns a dict of the trainer's full tensors into a dict of the checkpoint's. It
            runs on placeholders, so nothing is gathered. For a Megatron model it may be an
            `AutoBridge`, and by default it is that of the checkpoint from which Bridge built it.
        quantize: Publishes in a quantised checkpoint's format. It is that checkpoint's folder or
            hub name, or its `quantization_config`, or a function like `convert` that makes it.
        optimizer: Says that only this optimizer, or this list of them, writes the parameters.
            `publish` then returns at once, and the next step waits for its pass if it must.
        snapshot: True copies each version to host memory. "device" also keeps the last one on the
            GPU, so that only patches cross PCIe. With False, readers use the live tensors, which
            must not change until `wait` has returned or raised.
        retain: How many snapshots are kept, up to 64.
        delta: None sends a tile as a patch where that saves time. True makes larger patches too,
            to save bytes. False sends every tile whole.
        transport: "auto", "nixl" or "sendrecv".
        require_finite: `publish` raises NotFinite for a NaN, for a new Inf and for a cast that
            overflows. Masks of -inf pass. With False, every value goes out.
        vocab_size: Leaves out the rows past this many in the embedding and the output layer.
        replace: Takes the weight set over from a trainer that is alive.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        name: str = "default",
        adapter: str | Mapping[str, Any] | None = None,
        rendezvous: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        run: str | None = None,
        dtype: WireDtype = None,
        convert: Convert | None = None,
        quantize: NamedFormat | Convert | None = None,
        optimizer: object = None,
        snapshot: bool | Literal["device"] = True,
        retain: int = 2,
        delta: bool | None = None,
        transport: str = "auto",
        require_finite: bool = True,
        vocab_size: int | None = None,
        replace: bool = False,
    ) -> None:
        options = PublishOptions(
            keep=_keep(snapshot),
            retain=arguments.integer("retain", retain, 1, MAX_RETAIN),
            delta=None if delta is None else arguments.flag("delta", delta),
            require_finite=arguments.flag("require_finite", require_finite),
        )
        if dtype and not (isinstance(dtype, torch.dtype) or callable(dtype)):
            raise TypeError(f"dtype must be a torch dtype or a function, not {dtype!r:.80}.")
        if not is_bridge(convert):
            arguments.function("convert", convert)
        tokens = None if vocab_size is None else arguments.integer("vocab_size", vocab_size, 1)
        self._weight_set = arguments.weight_set(name)
        rank, world_size = place(rank, world_size)
        if quantize is not None and adapter is not None:
            raise ValueError("An adapter that goes alone is not quantised. Leave out quantize=.")
        if optimizer is not None and options.keep is Keep.LENT:
            raise ValueError("With snapshot=False only wait() frees the weights. Drop optimizer=.")
        function, quantizer = None, None
        if callable(quantize):
            function = FormatFunction(quantize, options.require_finite)
        elif quantize is not None:
            quantizer = Quantizer(quantize, files=rank == 0, require_finite=options.require_finite)
        source = Source(
            weights,
            dtype=dtype or None,
            convert=convert or None,
            quantize=function,
            vocab_size=tokens,
            adapter=adapter,
            files=rank == 0,
        )
        identity = PublisherState(rank=rank, world_size=world_size, run=arguments.text("run", run))
        identity.weight_set, identity.adapter = self._weight_set, adapter is not None
        identity.replace = arguments.flag("replace", replace)
        identity.lends = options.keep is Keep.LENT
        guard = None if optimizer is None else WeightGuard(source.modules, optimizer)
        with joining(identity):
            if quantizer:
                quantizer.join(identity.launch, rank, world_size)
            self._rank = TrainerRank(
                source, quantizer, guard, identity, options, rendezvous, transport
            )

    def publish(self, version: int) -> None:
        """Offer the weights as they are now. Versions must grow.

        The weights may change again when this returns, or with `snapshot=False` when wait() does.
        It waits for other ranks only to gather the factors of a sharded adapter that it merges,
        and to agree on the scales of blocks that the shards cut.

        With `optimizer=`, this raises what has kept the last version from being published, unless
        wait() has. It offers this version all the same, so that the ranks stay in step.

        Args:
            version: The trainer's own number for these weights, alike on all ranks.
        """
        version = arguments.integer("version", version)
        with self._rank.traced(version):
            self._rank.publish(version)

    def wait(
        self,
        version: int,
        timeout: float | None = None,
        *,
        min_replicas: int = 1,
        run: str | None = None,
    ) -> Outcome:
        """Wait until every live replica serves this version or a later one.

        Args:
            version: A number that was given to `publish`.
            timeout: In seconds. The default is the RefitJob's, else 300.
            min_replicas: The wait also lasts until there are this many replicas.
            run: The run that `version` belongs to. The default is this publisher's own.

        Returns:
            An `Outcome`, which names the replicas that serve the version.
        """
        rank = self._rank
        try:
            rank.await_pass()
            limit = arguments.seconds(timeout, rank.timeout_seconds)
            request = WaitRequest(state="serving", weight_set=self._weight_set)
            request.reports = rank.is_first
            outcome = wait_for(rank, request, version, limit, min_replicas, run)
            if outcome.serving and not run:
                rank.note_served(outcome.version)
            return outcome
        finally:
            rank.take_back_lent()

    def close(self) -> None:
        """Disconnect. Unless a sidecar serves on, wait first for the last version to be taken.

        Raises:
            RefitTimeout: A live replica or a store was left without that version.
            RefitError: That version will never be committed, and no call has said so yet.
        """
        self._rank.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._rank.close(wait=kind is not KeyboardInterrupt)
        except RefitError as error:
            if kind is None:
                raise
            log.error("%s", error)  # The caller is to get the error that has ended the block.


def _keep(snapshot: object) -> Keep:
    if isinstance(snapshot, str) and snapshot == "device":
        return Keep.DEVICE
    try:
        return Keep.HOST if arguments.flag("snapshot", snapshot) else Keep.LENT
    except TypeError:
        raise TypeError(
            f'snapshot must be True or False, or "device", not {snapshot!r:.80}.'
        ) from None
