"""Move weights from a sharded trainer into running inference engines.

Only the names exported here are public. They load on first use, so that a program which holds no
weights never imports torch.
"""

import importlib
from typing import TYPE_CHECKING

from kuberefit.errors import IncompleteRefit, RefitError, RefitTimeout, UnsupportedReshard

if TYPE_CHECKING:
    from kuberefit.client import Client
    from kuberefit.publisher import Publisher
    from kuberefit.receiver import Receiver
    from kuberefit.rendezvous.server import Rendezvous
    from kuberefit.report import Report
    from kuberefit.trainers.shard import Shard

__all__ = [
    "Client",
    "IncompleteRefit",
    "Publisher",
    "Receiver",
    "RefitError",
    "RefitTimeout",
    "Rendezvous",
    "Report",
    "Shard",
    "UnsupportedReshard",
]

_MODULES = {
    "Client": "client",
    "Publisher": "publisher",
    "Receiver": "receiver",
    "Rendezvous": "rendezvous.server",
    "Report": "report",
    "Shard": "trainers.shard",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'kuberefit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kuberefit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
