"""Which holders NCCL can reach, which is found by trying."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from kuberefit.v1.documents_pb2 import SendRecvEndpoint

log = logging.getLogger(__name__)


class Pairings:
    """NCCL may hang as well as fail, so a holder counts as unreachable until its group is made."""

    def __init__(self) -> None:
        # By the holder's secret, which is new in each of its lives: whether the user was told.
        self._unfinished: dict[bytes, bool] = {}

    def worth_trying(self, holder: SendRecvEndpoint) -> bool:
        if self._unfinished.get(holder.secret) is False:
            self._unfinished[holder.secret] = True
            log.warning(
                "NCCL made no group with %s, so reads from its GPU go through host memory. "
                "NCCL_DEBUG=INFO may say why.",
                holder.host,
            )
        return holder.secret not in self._unfinished

    @contextmanager
    def trying(self, holder: SendRecvEndpoint) -> Iterator[None]:
        self._unfinished[holder.secret] = False
        yield
        self._unfinished.pop(holder.secret, None)
