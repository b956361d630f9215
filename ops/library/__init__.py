"""The built-in ops, one file a family. Importing a file registers its ops."""

from ops.library import (
    activations,
    arithmetic,
    bitwise,
    comparison,
    conversion,
    creation,
    formatting,
    in_place,
    indexing,
    manipulation,
    normalization,
    products,
    reductions,
    searching,
    sorting,
    transcendental,
)

__all__ = [
    "activations",
    "arithmetic",
    "bitwise",
    "comparison",
    "conversion",
    "creation",
    "formatting",
    "in_place",
    "indexing",
    "manipulation",
    "normalization",
    "products",
    "reductions",
    "searching",
    "sorting",
    "transcendental",
]
