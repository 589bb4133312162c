"""Where the checkpoint differs from the model that was planned."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kuberefit.geometry.catalog import Catalog


def notes(
    settings: Mapping[str, Any], index: Sequence[str], catalog: Catalog, prefix: str
) -> Iterator[str]:
    if settings.get("quantization_config"):
        yield "The checkpoint is quantised. The plan is for the unquantised weights of a trainer."
    planned = {name.removeprefix(f"{prefix}.") for name in [*catalog.tensors, *catalog.aliases]}
    if extra := [name for name in index if name.removeprefix(f"{prefix}.") not in planned]:
        yield (
            f"The model has no place for {len(extra):,} of the tensors in the index, such as "
            f"{min(extra)}, so the plan leaves them out."
        )
