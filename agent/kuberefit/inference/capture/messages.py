"""Words a refusal: the names of the tensors, and the likely remedy."""

from collections import Counter
from collections.abc import Collection, Sequence

from kuberefit.errors import IncompleteRefit, RefitError, UnsupportedReshard
from kuberefit.tiles.catalog import Catalog

_WRAPPERS = (
    "base_model.model.",
    "_orig_mod.",
    "_checkpoint_wrapped_module.",
    "_fsdp_wrapped_module.",
    "base_layer.",
    "module.",
)
_LISTED = 5


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


def counted(names: Sequence[str], noun: str) -> str:
    return f"{len(names)} {noun}{'s' * (len(names) != 1)}"


def incomplete(
    stale: Sequence[str], partly: Sequence[str], unused: Sequence[str], scales: bool
) -> RefitError:
    """Word the refusal. `scales` says that those of a quantised weight are among the stale."""
    named = [f"{name} (only a part is written)" if name in partly else name for name in stale]
    lines = [f"{counted(stale, 'parameter')} would stay stale: {listing(named)}."]
    if unused:
        lines.append(
            f"The loader ignored {counted(unused, 'published tensor')}: {listing(unused)}."
        )
        lines.append(
            prefix_hint(unused, stale)
            or "If the trainer's names differ from the checkpoint's, pass convert= to Publisher."
        )
    if scales:
        lines.append("Publish each quantised weight with the scales that it was made with.")
    lines.append(
        "Publish what is missing, or list what training does not change in frozen= or "
        "KUBEREFIT_FROZEN."
    )
    return IncompleteRefit("\n".join(lines))


def loader_failed(
    error: Exception, catalog: Catalog, own: Sequence[str], source: str | None, target: str | None
) -> RefitError:
    published = [*catalog.tensors, *catalog.aliases]
    hint = prefix_hint(published, own)
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    if key in own and key not in published:
        return IncompleteRefit(f"The loader asks for {key}, which is not published. {hint}".strip())
    where = ""
    # A loader that took everything first, as load_state_dict does, names the tensor itself.
    if spec := catalog.tensors.get(catalog.aliases.get(source or "", source or "")):
        where = f" on {source}, published as {spec}" + (f", for {target}" if target else "")
    kind = IncompleteRefit if "Missing key" in str(error) else UnsupportedReshard
    return kind(f"The loader failed{where}: {type(error).__name__}: {error}\n{hint}".strip())


def prefix_hint(published: Collection[str], wanted: Collection[str]) -> str:
    """Return advice if a prefix is what keeps the two sets of names apart, or else ""."""
    for side, longer, shorter in (
        ("published", published, wanted),
        ("engine's", wanted, published),
    ):
        if prefix := _prefix(set(longer) - set(shorter), set(shorter) - set(longer)):
            return (
                f"The {side} names seem to have an extra {prefix!r}. Publish the model that it "
                "wraps, or rename with convert= in Publisher or load= in Receiver."
            )
    return ""


def _prefix(longer: set[str], shorter: set[str]) -> str | None:
    found: Counter[str] = Counter()
    for name in sorted(longer):
        cuts = (at + 1 for at, letter in enumerate(name) if letter == ".")
        if cut := next((cut for cut in cuts if name[cut:] in shorter), None):
            found[name[:cut]] += 1
        elif wrapper := next((w for w in _WRAPPERS if f".{w}" in f".{name}"), None):
            found[wrapper] += not any(f".{wrapper}" in f".{other}" for other in list(shorter)[:8])
    return next((prefix for prefix, count in found.most_common(1) if count and shorter), None)
