"""Move weights from a sharded trainer into running inference engines.

Only the names exported here are public. They load on first use, so that a program which holds no
weights never imports torch.
"""

import importlib
from typing import TYPE_CHECKING

from kuberefit.errors import (
    CorruptTransfer,
    IncompleteRefit,
    InstallFailed,
    InvalidMessage,
    NotFinite,
    OutOfSharedMemory,
    RefitError,
    RefitTimeout,
    TransferFailed,
    Unauthorized,
    Unreachable,
    UnsupportedReshard,
    VersionGone,
)

if TYPE_CHECKING:
    from kuberefit.client import Client
    from kuberefit.publisher import Publisher
    from kuberefit.receiver import Receiver
    from kuberefit.rendezvous.server import Rendezvous
    from kuberefit.reports import Outcome, Report, Status
    from kuberefit.trainer.sources.shard import Shard

__all__ = [
    "Client",
    "CorruptTransfer",
    "IncompleteRefit",
    "InstallFailed",
    "InvalidMessage",
    "NotFinite",
    "OutOfSharedMemory",
    "Outcome",
    "Publisher",
    "Receiver",
    "RefitError",
    "RefitTimeout",
    "Rendezvous",
    "Report",
    "Shard",
    "Status",
    "TransferFailed",
    "Unauthorized",
    "Unreachable",
    "UnsupportedReshard",
    "VersionGone",
]

_MODULES = {
    "Client": "client",
    "Outcome": "reports",
    "Publisher": "publisher",
    "Receiver": "receiver",
    "Rendezvous": "rendezvous.server",
    "Report": "reports",
    "Shard": "trainer.sources.shard",
    "Status": "reports",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'kuberefit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kuberefit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
