"""Errors as messages, with the scope that says when each is forgotten."""

from kuberefit import errors
from kuberefit.v1.fleet_pb2 import SCOPE_ATTEMPT, SCOPE_LAYOUTS, SCOPE_VERSION, Failure, Scope
from kuberefit.wire.protocol import MAX_FAILURE_LENGTH

_OF_AN_ATTEMPT = (
    errors.TransferFailed,
    errors.VersionGone,
    errors.Unreachable,
    errors.RefitTimeout,
    errors.OutOfSharedMemory,
)
_OF_THE_LAYOUTS = (errors.IncompleteRefit, errors.UnsupportedReshard)


def to_failure(error: BaseException, scope: Scope | None = None) -> Failure:
    """The scope follows from the error's class, unless the caller knows better."""
    public = [kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__]
    if not public:
        return to_failure(errors.RefitError(f"{type(error).__name__}: {error}"), scope)
    if scope is None:
        scope = SCOPE_ATTEMPT if isinstance(error, _OF_AN_ATTEMPT) else SCOPE_VERSION
        scope = SCOPE_LAYOUTS if isinstance(error, _OF_THE_LAYOUTS) else scope
    return Failure(reason=public[0].__name__, message=str(error)[:MAX_FAILURE_LENGTH], scope=scope)


def to_error(failure: Failure) -> errors.RefitError:
    kind = getattr(errors, failure.reason, None)
    if isinstance(kind, type) and issubclass(kind, errors.RefitError):
        return kind(failure.message)
    return errors.RefitError(failure.message)


def needs_remedy(failure: Failure) -> bool:
    """Whether somebody has to change something, so that callers should not go on waiting."""
    return isinstance(to_error(failure), (*_OF_THE_LAYOUTS, errors.OutOfSharedMemory))
