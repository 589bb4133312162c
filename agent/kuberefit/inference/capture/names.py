"""Strips from a tensor's name what wrappers and PEFT have put into it."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

# What begins each name in an adapter's file, before the bare model's own.
PREFIX = "base_model.model."
WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
LORA = re.compile(r"(^|\.)(lora_(embedding_)?[AaBb]|lora_magnitude_vector)(\.|$)")
# Where PEFT's layers keep the module that they have replaced.
_REPLACED = re.compile(r"(?<![^.])(base_layer|original_module|token_adapter)\.")


def unwrapped(name: str) -> str:
    """Strip the wrappers from a name. `module` is DDP's only at the start."""
    return WRAPPER.sub("", name).removeprefix("module.")


def plain_name(name: str) -> str:
    """Return the name that a tensor or a module has in the model with no wrapper and no PEFT."""
    return _REPLACED.sub("", unwrapped(f"{name}.").removeprefix(PREFIX)).removesuffix(".")


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def is_allowed(kind: str, name: str, ignore: Iterable[str]) -> bool:
    """Whether the user lets a field or a base weight differ, by a glob such as `config.*`."""
    return matches(f"{kind}.{name}", (glob for glob in ignore if glob.startswith(f"{kind}.")))
