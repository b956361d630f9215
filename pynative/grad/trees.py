"""Tensors in nested lists, tuples and dicts."""

from collections.abc import Callable, Mapping
from typing import Any


def map_tree(function: Callable[[Any, str], Any], tree: Any, path: str = "") -> Any:
    """The same structure, with ``function(leaf, path)`` for each leaf. None stays None."""
    if isinstance(tree, list | tuple):
        members = [map_tree(function, each, f"{path}[{i}]") for i, each in enumerate(tree)]
        if isinstance(tree, list):
            return members
        return getattr(tree, "_make", tuple)(members)
    if isinstance(tree, Mapping):
        return {key: map_tree(function, each, f"{path}[{key!r}]") for key, each in tree.items()}
    return None if tree is None else function(tree, path)


def leaves_of(tree: Any, path: str = "") -> dict[str, Any]:
    """Each leaf under its path, in order."""
    found: dict[str, Any] = {}
    map_tree(lambda leaf, where: found.setdefault(where, leaf), tree, path)
    return found


def leaves_like(model: Any, tree: Any, path: str = "") -> dict[str, Any]:
    """What ``tree`` has at each path where ``model`` has a leaf. What it lacks is left out."""
    if isinstance(model, Mapping) and isinstance(tree, Mapping):
        pairs = [(f"[{key!r}]", each, tree.get(key)) for key, each in model.items()]
    elif isinstance(model, list | tuple) and isinstance(tree, list | tuple):
        is_as_long = len(model) == len(tree)
        pairs = [(f"[{i}]", each, tree[i]) for i, each in enumerate(model) if is_as_long]
    else:
        return {} if tree is None else {path: tree}
    found: dict[str, Any] = {}
    for key, part_of_model, part in pairs:
        found |= leaves_like(part_of_model, part, path + key)
    return found
