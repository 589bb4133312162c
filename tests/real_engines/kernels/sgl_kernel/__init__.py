"""Lets SGLang import its compiled kernels, which need a GPU. Calling one is an error."""

import sys
from importlib.machinery import ModuleSpec


def __getattr__(name):
    # SGLang has its own fallback for the scalar types, when importing them fails.
    if name.startswith("__") or name in ("ScalarType", "scalar_types"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"These tests have no kernel {name}.")

    return kernel


class _Submodules:
    def find_spec(self, name, path=None, target=None):
        ours = name.startswith(f"{__name__}.") and "scalar" not in name.lower()
        return ModuleSpec(name, self, is_package=True) if ours else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
