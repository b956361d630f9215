"""Gives classes and functions a public ``__module__``, which is the name that pickles store."""

import inspect
from collections.abc import Iterable

_OUR_PACKAGES = ("ops", "pynative")
_PUBLIC_MODULES = ("ops", "ops.errors", "pynative.random")  # What these export keeps its module.


def set_public_module(module_name: str, exports: Iterable[object]) -> None:
    """Make our classes and functions among ``exports`` name the module that exports them.

    A definition can then move to another file, and its stored pickles still open.
    """
    for export in exports:
        if inspect.isclass(export) or inspect.isfunction(export):
            home = export.__module__
            if home.partition(".")[0] in _OUR_PACKAGES and home not in _PUBLIC_MODULES:
                export.__module__ = module_name
