"""The errors that callers see. A class's name is also its reason in a RefitJob's status."""


class RefitError(Exception):
    """A refit could not be done."""


class UnsupportedReshard(RefitError):
    """The weights cannot be moved safely between these two layouts."""


class IncompleteRefit(RefitError):
    """Something in the engine would stay stale."""


class NotFinite(RefitError):
    """A tensor has a NaN, or an Inf that is no mask, and so its version is not published."""


class RefitTimeout(RefitError, TimeoutError):
    """A wait reached its deadline."""


class Unreachable(RefitError):
    """The rendezvous or the sidecar does not answer."""


class Unauthorized(RefitError):
    """The rendezvous refused the token or the protocol version."""


class InvalidMessage(RefitError):
    """A peer sent something that is malformed or past a limit."""


class VersionGone(RefitError):
    """Nobody holds the version any more."""


class TransferFailed(RefitError):
    """Bytes could not be read from a holder."""


class CorruptTransfer(TransferFailed):
    """Bytes keep arriving that do not match their digest."""


class OutOfSharedMemory(RefitError):
    """A snapshot or a staging buffer does not fit."""


class InstallFailed(RefitError):
    """The engine failed while it took a version, and may hold a part of it."""
