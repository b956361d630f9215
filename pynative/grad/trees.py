"""Tensors in nested lists, tuples and dicts."""

from collections.abc import Callable, Mapping
from typing import Any

from pynative.tensor import Tensor


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same structure, with ``function(leaf)`` for each leaf. None stays None."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, list):
        return [map_tree(function, each) for each in tree]
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)([map_tree(function, each) for each in tree])
    if _is_mapping(tree):
        return {key: map_tree(function, each) for key, each in tree.items()}
    return None if tree is None else function(tree)


def _is_mapping(tree: Any) -> bool:
    return hasattr(tree, "items") and isinstance(tree, Mapping)  # The second is slow.


def leaves_of(tree: Any, path: str = "") -> dict[str, Any]:
    """Each leaf under its path, in order."""
    return leaves_like(tree, tree, path)


def leaves_like(template: Any, tree: Any, path: str = "") -> dict[str, Any]:
    """What ``tree`` has at each path where ``template`` has a leaf. What it lacks is left out."""
    if _is_mapping(template) and _is_mapping(tree):
        pairs = [(f"[{key!r}]", each, tree.get(key)) for key, each in template.items()]
    elif isinstance(template, list | tuple) and isinstance(tree, list | tuple):
        if len(template) != len(tree):
            return {}
        pairs = [(f"[{i}]", each, tree[i]) for i, each in enumerate(template)]
    else:
        return {} if tree is None else {path: tree}
    found: dict[str, Any] = {}
    for key, subtemplate, subtree in pairs:
        found |= leaves_like(subtemplate, subtree, path + key)
    return found
