"""Makes the files that go beside an export's weights, with a config that fits its tensors.

A trainer's config describes its model, and the options of its Publisher can send something else.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from kuberefit.store.checkpoints import ADAPTER_CONFIG, CONFIG, INDEX, TOKEN_TABLE
from kuberefit.store.files import PARTIAL
from kuberefit.store.objects import BadStore
from kuberefit.tiles.catalog import Catalog

log = logging.getLogger(__name__)

_LOADED_DTYPES = ("float16", "bfloat16", "float32", "float64")
# Before transformers 5, it was the second.
_DTYPE_KEYS = ("dtype", "torch_dtype")
_HEAD = re.compile(r"(^|\.)(lm_head|output_layer|embed_out|output)\.weight$")
_PLAIN_NAME = re.compile(r"(additional_chat_templates/)?\w[\w.+ -]{0,199}", re.ASCII)

# Returns a hash of the bytes of the tensor of that name.
HashOf = Callable[[str], bytes]


def small_files(catalog: Catalog, hash_of: HashOf) -> dict[str, bytes]:
    """Return the content of each, by a name that cannot lead out of the export's folder."""
    files = {}
    for name, content in catalog.files.items():
        ours = name in (CONFIG, ADAPTER_CONFIG, INDEX) or name.endswith((".safetensors", PARTIAL))
        if _PLAIN_NAME.fullmatch(name) and not ours and name != "additional_chat_templates":
            files[name] = content
        else:
            log.warning("%.200a is not the name of a tokenizer's file, so it is left out.", name)
    if catalog.adapter:
        files[ADAPTER_CONFIG] = as_json(_parse(catalog.adapter))
    elif catalog.config:
        config = _parse(catalog.config)
        _fit_dtype(config, catalog)
        # A model of several modalities has the language model's settings in a part of its own.
        for part in (config, config.get("text_config")):
            if isinstance(part, dict):
                _fit_vocabulary(part, catalog)
                _fit_ties(part, catalog, hash_of)
        files[CONFIG] = as_json(config)
    return files


def as_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"


def _parse(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise BadStore("The revision's configuration is not a JSON object.") from None


def _fit_dtype(config: dict[str, Any], catalog: Catalog) -> None:
    """Name the dtype that most weights were sent in, since `from_pretrained` casts to this one."""
    stated = config.get("dtype") or config.get("torch_dtype")
    sent: Counter[str] = Counter()
    for name in catalog.cast_from or catalog.tensors:
        if (spec := catalog.tensors[name]).dtype in _LOADED_DTYPES and "scale" not in name:
            sent[spec.dtype] += spec.nbytes
    # Beside quantised weights, a few wide tensors can take more room than the model's own dtype.
    fits = not catalog.cast_from and "quantization_config" in config and stated in list(sent)
    if sent and not fits and (dtype := max(sent, key=sent.__getitem__)) != stated:
        config.setdefault("dtype", dtype)
        parts = (v for k, v in config.items() if k.endswith("_config") and "quantiz" not in k)
        for part in (config, *(each for each in parts if isinstance(each, dict))):
            part.update({key: dtype for key in _DTYPE_KEYS if key in part})


def _fit_vocabulary(config: dict[str, Any], catalog: Catalog) -> None:
    """Leave out the padding that was not sent. Models that add rows of their own stay as is."""
    tables = (spec for name, spec in catalog.tensors.items() if TOKEN_TABLE.search(name))
    rows = {spec.shape[0] for spec in tables if spec.shape}
    stated = config.get("vocab_size")
    if len(rows) == 1 and isinstance(stated, int) and min(rows) < stated:
        config["vocab_size"] = min(rows)


def _fit_ties(config: dict[str, Any], catalog: Catalog, hash_of: HashOf) -> None:
    """Untie a head that was trained apart, or loaders would put the embedding in its place."""
    # In T5 and its like, that setting also scales the output.
    if config.get("tie_word_embeddings") and not config.get("is_encoder_decoder"):
        tables = [name for name in catalog.tensors if TOKEN_TABLE.search(name)]
        heads = [name for name in tables if _HEAD.search(name)]
        embeddings = [name for name in tables if name.endswith("weight") and name not in heads]
        if len(heads) == len(embeddings) == 1 and hash_of(heads[0]) != hash_of(embeddings[0]):
            config["tie_word_embeddings"] = False
