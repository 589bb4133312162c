"""Keeps an engine's KV caches from outliving their version.

Most installs simply drop the caches. Three cases cannot, and add a *key* to what names a request's
blocks instead, so that older blocks are never found again:

- With `inFlight: Continue`, running requests still use those blocks. They also go on to add blocks
  that mix two versions under their old key. So that key counts the installs, and never comes back,
  not even in a rollback.
- An adapter's install concerns only that adapter's requests. Each adapter has such a key too, so
  the base and the other adapters keep their blocks.
- A store outside the engine is shared with replicas that hold other versions. Its key names the
  weights, and is the same wherever they are. No request may keep its KV across an install there.

A cache that no key reaches is refused. This module runs in processes that hold no model.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kuberefit.errors import RefitError

if TYPE_CHECKING:
    from kuberefit.v1.fleet_pb2 import Commit, Policy

ALLOW_STALE = "KUBEREFIT_ALLOW_STALE_KV"
_MARK = "|kuberefit-"


class Treatment(NamedTuple):
    """What an install does to requests and caches."""

    # "Keep", "Wait" or "Abort".
    in_flight: str
    # The install leaves the KV cache as it is.
    keep_kv: bool
    # Requests that have no KV yet get a new key.
    rekey: bool
    # The running requests of the adapter that is installed compute their KV again, under that key.
    recompute: bool = False

    @property
    def flags(self) -> dict[str, bool]:
        """The fields that an `Order` takes from this treatment."""
        return {"rekey": self.rekey, "recompute": self.recompute}


def treatment(policy: Policy, can_continue: bool = True, only_adapters: bool = False) -> Treatment:
    """Read a job's policy. An engine that cannot continue drops its caches at every install."""
    continues = policy.in_flight == "Continue"
    rekey = (continues or only_adapters) and can_continue and not policy.keep_cache
    in_flight = "Keep" if continues else policy.in_flight or "Keep"
    return Treatment(in_flight, policy.keep_cache or rekey, rekey, rekey and not continues)


class CacheKeys:
    """Works out one rank's keys from what it has installed. All begin as "", which is no key."""

    def __init__(self) -> None:
        self._rekeys = 0
        self._contents: dict[str, str] = {}
        # By the name that requests give, each adapter's own key, which never comes back either.
        self.adapters: dict[str, str] = {}
        self._numbers, self._has_removed = itertools.count(1), False
        # The adapter of the last install, if its running requests are to compute their KV again.
        self.recomputing = ""

    def note_install(
        self, commit: Commit, *, rekey: bool, adapter: str = "", recompute: bool = False
    ) -> None:
        """Note a version of a model, or of the `adapter` of that name."""
        # The cache may still have blocks of a removed adapter of that name.
        may_be_reused = self._has_removed and adapter not in self.adapters
        if not adapter:
            self._rekeys += rekey
        elif rekey or may_be_reused:
            self.adapters[adapter] = f".{next(self._numbers)}"
        self.recomputing = adapter if recompute else ""
        # Revisions repeat from one job to the next, and a store may outlive a job.
        self._contents[commit.weight_set] = f"{commit.manifest} {commit.digests}"

    def note_removal(self, weight_set: str) -> None:
        self._has_removed = True
        self.adapters.pop(weight_set, None)
        self._contents.pop(weight_set, None)

    def note_other_load(self) -> None:
        """Note that the model has weights of no version, whose KV must be shared with nobody."""
        self._contents[""] = secrets.token_hex(16)

    @property
    def local(self) -> str:
        """The key for caches that this engine alone uses."""
        return str(self._rekeys or "")

    @property
    def shared(self) -> str:
        """The key for a store that other replicas use too."""
        contents = sorted(self._contents.items())
        return hashlib.sha256(repr(contents).encode()).hexdigest()[:32] if contents else ""


def key_of(request: Any) -> str:
    return getattr(request, "kuberefit_key", "")


def set_key(request: Any, field: str, key: str) -> None:
    """Put `key` at the end of a request's salt, in place of its last key. The user's part stays."""
    salt = getattr(request, field) or ""
    if last := key_of(request):
        salt = salt.removesuffix(_MARK + last)
    setattr(request, field, salted(salt, key))
    request.kuberefit_key = key


def salted(salt: str | None, key: str) -> str | None:
    return f"{salt or ''}{_MARK}{key}" if key else salt or None


def allows_stale() -> bool:
    """Whether the user lets KV from outside the engine be of any version."""
    value = os.environ.get(ALLOW_STALE, "")
    if value not in ("", "0", "1"):
        raise RefitError(f"{ALLOW_STALE} must be 0 or 1, not {value!r}.")
    return value == "1"


def refuse(set_ups: Sequence[str]) -> None:
    """Raise if any set-up is named, each of which can hand the engine another version's KV."""
    if not allows_stale() and set_ups:
        raise RefitError(
            f"With {' and '.join(set_ups)}, the engine would answer from KV that other weights "
            "have computed, since kuberefit can neither drop that cache nor key it by the version. "
            f"Start the engine without it, or set {ALLOW_STALE}=1 to accept such answers."
        )
