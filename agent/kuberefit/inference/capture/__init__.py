"""Finds what an engine's loader reads and writes, by running it on placeholders.

A dry run (`dryrun`) calls the loader on a shadow, which is a copy of the model that holds
placeholders, and records a `trace`. `refusals` checks that the run makes a whole refit. The result
is a recipe: `traced` if every step was seen, or `opaque` if values steer the loader.
"""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from kuberefit.errors import RefitError
from kuberefit.inference.capture import refusals
from kuberefit.inference.capture.default import default_loader
from kuberefit.inference.capture.dryrun import DryRun, Loading
from kuberefit.inference.capture.opaque import Opaque
from kuberefit.inference.capture.recipe import Installable, Recipe
from kuberefit.inference.capture.trace import Trace
from kuberefit.inference.capture.traced import Traced
from kuberefit.inference.capture.weights import Load
from kuberefit.tiles.catalog import Catalog

__all__ = ["Installable", "Recipe", "capture"]


def capture(
    model: nn.Module,
    load: Load | None,
    catalog: Catalog,
    *,
    frozen: Iterable[str] = (),
    self_check: bool = False,
    bookkeeping: tuple[str, ...] = (),
) -> Recipe:
    """Learn how `model` takes a version of `catalog`. Raises a RefitError if it cannot.

    The model is never changed, and may serve on another thread meanwhile. `bookkeeping` names
    attributes of modules that the loader updates, and that an install need not run it for.
    """
    globs = (frozen,) if isinstance(frozen, str) else tuple(frozen)
    with _gc_paused():
        load = default_loader(model, catalog) if load is None else load
        return _first_that_works(Loading(model, load, catalog, globs, bookkeeping), self_check)


def _first_that_works(loading: Loading, self_check: bool) -> Recipe:
    errors: list[RefitError] = []
    doubted: DryRun | None = None
    for variant in loading.variants():
        run = DryRun(variant, Trace())
        if equal := refusals.ties_to_prove(run):
            run = DryRun(replace(variant, equal=equal), Trace())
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
            except RefitError as error:
                errors.append(error)
    if doubted:
        return Opaque(doubted)
    raise errors[0]


def _rejects_placeholders(run: DryRun) -> bool:
    """Whether a check that failed, such as `type(weight) is Tensor`, passes on plain tensors."""
    loading, cause = run.loading, run.error and run.error.__cause__
    if not isinstance(cause, AssertionError | ValueError):
        return False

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
