"""Leaves out the rows that a trainer adds to its vocabulary so that the ranks get equal shares."""

import re
from collections.abc import Mapping

from kuberefit.errors import UnsupportedReshard
from kuberefit.trainers import regroup
from kuberefit.trainers.layout import LocalParts

# What checkpoints call the tensors that have a row for each token.
_TABLE = re.compile(
    r"((^|\.)(embed_tokens|lm_head|wte|word_embeddings|output_layer|tok_embeddings|embed_in"
    r"|embed_out)|^output)\.(weight|bias)$"
)


def unpadded(layouts: Mapping[str, LocalParts], tokens: int) -> dict[str, LocalParts]:
    return {
        name: _first_rows(name, layout, tokens) if _TABLE.search(name) else layout
        for name, layout in layouts.items()
    }


def _first_rows(name: str, layout: LocalParts, tokens: int) -> LocalParts:
    if layout.shape[:1] < (tokens,):
        raise UnsupportedReshard(
            f"{name} has the shape {list(layout.shape)}, so fewer rows than vocab_size={tokens}."
        )
    parts = tuple(regroup.take(layout.parts, 0, range(tokens)))
    return LocalParts(layout.dtype, (tokens, *layout.shape[1:]), parts)
