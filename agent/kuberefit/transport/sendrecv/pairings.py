"""Which holders NCCL can reach, which is found by trying."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kuberefit.v1.documents_pb2 import SendRecvEndpoint

log = logging.getLogger(__name__)

RETRY_SECONDS = 600.0


class Pairings:
    """Of one reader. Any thread may call it."""

    def __init__(self) -> None:
        # When to try again, by the holder's secret, which is new in each of its lives.
        self._failed: dict[bytes, float] = {}

    def worth_trying(self, holder: SendRecvEndpoint) -> bool:
        return time.monotonic() >= self._failed.get(holder.secret, 0)

    @contextmanager
    def trying(self, holder: SendRecvEndpoint) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed[holder.secret] = time.monotonic() + RETRY_SECONDS
            log.warning(
                "NCCL made no group with %s, so reads from its GPU go through host memory: %s. "
                "NCCL_DEBUG=INFO may say more.",
                holder.host,
                error,
            )
            raise
