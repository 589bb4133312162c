"""The recipe for a loader whose steps depend on values: all of every source, and the real loader.

Any later step could hang on a value, so no slice and no skipped name can be trusted. Coverage is
proved for each version instead, by a dry run on the shadow with the real sources. Where that
cannot finish, the install loads twice, onto different old values, and the results must agree.
"""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from kuberefit.errors import InstallFailed, RefitError
from kuberefit.inference.capture import coverage, messages, refusals
from kuberefit.inference.capture.comparison import Contents, live_bytes
from kuberefit.inference.capture.drift import Drift, ModulePaths
from kuberefit.inference.capture.dryrun import DryRun, Loading
from kuberefit.inference.capture.recipe import Fetch, Recipe
from kuberefit.inference.capture.refusals import check_ties
from kuberefit.inference.capture.trace import Area, Trace
from kuberefit.tiles import accelerators
from kuberefit.tiles.boxes import Box

log = logging.getLogger(__name__)


class Opaque(Recipe):
    """Installs by running the real loader on whole tensors."""

    def __init__(self, run: DryRun) -> None:
        super().__init__(run)
        check_ties(run)
        catalog, ignored = run.loading.catalog, run.loading.ignored
        tensors = {
            name: spec
            for name, spec in catalog.tensors.items()
            if 0 not in spec.shape and not ignored.issuperset(catalog.every_name[name])
        }
        self.needs = {name: [Box.whole(spec.shape)] for name, spec in tensors.items()}
        self.needed_bytes = sum(spec.nbytes for spec in tensors.values())
        self.replayed = frozenset(tensors)
        self.unused: tuple[str, ...] = ()
        self._mutated = set(run.loading.names)
        self._drift, self._tree = Drift(run), ModulePaths(run.loading.model)
        self._devices = {
            tensor.area.live().device for tensor in run.model_tensors if tensor.parameter
        }
        self._required = coverage.required(run)
        # What an install has found stale. It is refused from then on.
        self._left_out: list[str] = []
        log.warning("The loader %s, so this rank pulls every tensor whole.", run.trace.doubt)

    def stale(self) -> bool:
        return self._drift.moved() or self._tree.replaced(spot_check=False)

    def spot_check_stale(self) -> bool:
        return self._drift.spot_check_moved() or self._tree.replaced(spot_check=True)

    def copies(self, name: str, box: Box, data: Tensor) -> list[tuple[Tensor, Tensor]]:
        return []

    def _finish(self, fetch: Fetch) -> None:
        self._load(lambda name: self._assemble(name, fetch))
        if self.unproved:
            self._prove_by_loading(fetch)
        accelerators.synchronize(self._devices)

    def check(self) -> None:
        super().check()
        if self._left_out:
            raise messages.incomplete(self._left_out, (), (), scales=False)

    def _prove_by_loading(self, fetch: Fetch) -> None:
        """Flip a bit of each byte and load again. Only what the loader writes comes out right."""
        areas = {name: area for name, area in self._required.items() if area.in_memory}
        loaded, flipped = Contents(areas), list(areas)
        _flip(areas.values())
        try:
            self._load(lambda name: self._assemble(name, fetch))
            self._left_out = flipped = loaded.changed()
        finally:
            # What the loader leaves out gets its values back, in case it is to be frozen.
            _flip(areas[name] for name in flipped)
        if self._left_out:
            refusal = messages.incomplete(self._left_out, (), (), scales=False)
            raise InstallFailed(f"The model holds a part of the version. {refusal}")

    def prove(self, fetch: Fetch) -> None:
        """Check that these values make a whole refit, and keep the variant with which they do."""
        super().prove(fetch)
        errors, others = [], [each for each in self._loading.variants() if each != self._loading]
        for variant in (self._loading, *others):
            if (error := self._dry_run(variant, fetch)) is None:
                self._loading = variant
                return
            errors.append(error)
        raise errors[0]

    def _dry_run(self, loading: Loading, fetch: Fetch) -> RefitError | None:
        """Return the refusal, if any. Values that the loader reads from the model are guessed."""
        refusal, self.unproved = None, ""
        for guess in (1, 0):
            trace = Trace(guess)
            run = DryRun(loading, trace, lambda name: self._assemble(name, fetch))
            if run.error and self._pool and (trace.doubt or "not resizable" in str(run.error)):
                # It resizes a storage, or may do so past the point where the dry run stopped.
                self._pool = None
                return self._dry_run(loading, fetch)
            if not run.error:
                try:
                    self.unused = refusals.check(run, trace.touched)
                    self.unwritten = coverage.unwritten(run)
                    return None
                except RefitError as error:
                    refusal = error
            elif not trace.doubt or trace.misfit:
                refusal = run.error
            if not trace.guesses:
                break
        if refusal is None and self._required:
            self.unproved = f"The loader {trace.doubt}, so no dry run can prove its coverage."
        return refusal


def _flip(areas: Iterable[Area]) -> None:
    with torch.inference_mode():
        for area in areas:
            live_bytes(area).bitwise_xor_(1)
