"""Finds what an engine's loader reads and writes, by running it on placeholders.

A dry run (`dryrun`) calls the loader on a shadow, which is a copy of the model that holds
placeholders, and records a `trace`. `refusals` checks that the run makes a whole refit. The result
is a recipe: `traced` if every step was seen, or `opaque` if values steer the loader.
"""

import gc
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from kuberefit.errors import RefitError
from kuberefit.inference.capture import padding, refusals
from kuberefit.inference.capture.casts import SentTooNarrow
from kuberefit.inference.capture.default import default_loader
from kuberefit.inference.capture.dryrun import DryRun, Loading
from kuberefit.inference.capture.names import matches
from kuberefit.inference.capture.opaque import Opaque
from kuberefit.inference.capture.questions import Answers, Unsettled, answers_of
from kuberefit.inference.capture.recipe import Installable, Recipe
from kuberefit.inference.capture.trace import Trace
from kuberefit.inference.capture.traced import Traced
from kuberefit.inference.capture.unquantised import codes_not_sent
from kuberefit.inference.capture.weights import Load
from kuberefit.tiles.catalog import Catalog

__all__ = ["Installable", "Recipe", "capture", "frozen_by_environment", "ignored_by_environment"]


def capture(
    model: nn.Module,
    load: Load | None,
    catalog: Catalog,
    *,
    frozen: Iterable[str] = (),
    ignore: Iterable[str] = (),
    unpadded: padding.Unpadded = lambda module: {},
    whole: bool = False,
    is_models_own: bool = False,
    self_check: bool = False,
    distrust: str = "",
    watch: bool = True,
    bookkeeping: tuple[str, ...] = (),
    check: Callable[[], None] = lambda: None,
) -> Recipe:
    """Learn how `model` takes a version of `catalog`. Raises a RefitError if it cannot.

    The model is never changed, and may serve on another thread meanwhile.

    Args:
        load: The loader. None stands for the model's `load_weights`, else `load_state_dict`.
        frozen: Globs of the model's tensors that need no source.
        ignore: Globs of published tensors that the loader is not to see.
        unpadded: Gives the shapes that a module's own parameters would have without padding.
            The loader may leave that padding out, and an install then leaves it as it is.
        whole: Whether no other rank has the tensors for which this model has no place.
        is_models_own: Whether `load` stands for the model's `load_weights`, and may skip no more.
        self_check: Whether each install is compared with the real loader, and not only the first.
        distrust: An earlier recipe's `disproved`. The real loader then does all the work.
        watch: Whether the recipe's stale() is to notice all the state that the loader names.
        bookkeeping: Attributes of modules that the loader updates, and need not be run for.
        check: Becomes the recipe's check().
    """
    globs, left_out = _globs(frozen), _globs(ignore)
    published = (*catalog.tensors, *catalog.aliases) if left_out else ()
    ignored = frozenset(n for n in published if matches(n, left_out))
    with _gc_paused():
        default = load is None and not callable(getattr(model, "load_weights", None))
        loading = Loading(
            model,
            default_loader(model, catalog) if load is None else load,
            catalog,
            frozen=globs,
            bookkeeping=bookkeeping,
            check=check,
            ignored=ignored,
            default=default,
            users_own=not (load is None or is_models_own),
            whole=whole,
            watch=watch,
            unpadded=padding.declared(model, unpadded),
        )
        return _first_that_works(loading, self_check, distrust)


def ignored_by_environment() -> tuple[str, ...]:
    return _globs_in("KUBEREFIT_IGNORE")


def frozen_by_environment() -> tuple[str, ...]:
    return _globs_in("KUBEREFIT_FROZEN")


def _globs_in(variable: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, os.environ.get(variable, "").split(","))))


def _globs(patterns: Iterable[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def _first_that_works(loading: Loading, self_check: bool, distrust: str) -> Recipe:
    errors: list[RefitError] = []
    doubted: DryRun | None = None
    for variant in loading.variants():
        run = _dry_run(variant, answered=not distrust)
        if not distrust and answers_of(run).sites:
            try:
                return Traced(run, self_check)
            except SentTooNarrow:
                raise
            except (RefitError, Unsettled):  # Other answers might have made a whole refit.
                run = _dry_run(variant, answered=False)
        run.trace.doubt = run.trace.doubt or distrust
        if run.trace.guesses:
            return Opaque(run)
        if run.trace.doubt:
            doubted = doubted or (None if errors else run)
        elif run.error:
            if not errors and _rejects_placeholders(run):
                doubted = run
            errors.append(run.error)
        else:
            try:
                return Traced(run, self_check)
            except SentTooNarrow:
                raise
            except RefitError as error:
                errors.append(error)
    if doubted:
        return Opaque(doubted)
    raise errors[0]


def _dry_run(loading: Loading, answered: bool) -> DryRun:
    def run(loading: Loading) -> DryRun:
        return DryRun(loading, Trace(answers=Answers() if answered else None))

    first = run(loading)
    return run(replace(loading, equal=equal)) if (equal := refusals.ties_to_prove(first)) else first


def _rejects_placeholders(run: DryRun) -> bool:
    """Whether a check that failed, such as `type(weight) is Tensor`, passes on plain tensors."""
    loading, cause = run.loading, run.error and run.error.__cause__
    if not isinstance(cause, AssertionError | ValueError):
        return False
    if codes_not_sent(loading.catalog, loading.model, loading.frozen):
        return False  # It rejects the dtype, and a rank would pull every tensor whole to learn so.

    def plain(name: str) -> torch.Tensor:
        dtype, shape = loading.catalog.tensors[loading.resolve(name)]
        return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")

    if str(DryRun(loading, Trace(), plain).error) == str(run.error):
        return False
    run.trace.doubt = f"fails on placeholders with {cause!r}"
    return True


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Turn the garbage collector off, since a trace is many small objects that all live on.

    Collections would take over half the time, and each would stop the serving thread.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
