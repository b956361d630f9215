"""Nested containers of values, like JAX's pytrees.

Lists and tuples, named tuples included, are the containers. Mappings count too where a function is
given ``dicts=True``. None is an empty container, and anything else is a leaf.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def tree_map(function: Callable[[Any], Any], tree: Any, *, dicts: bool = False) -> Any:
    """The same structure in new containers, with ``function(leaf)`` in place of each leaf."""
    if isinstance(tree, (list, tuple)):
        members = [tree_map(function, each, dicts=dicts) for each in tree]
        return members if isinstance(tree, list) else getattr(tree, "_make", tuple)(members)
    if dicts and _is_mapping(tree):
        return {key: tree_map(function, each, dicts=True) for key, each in tree.items()}
    return None if tree is None else function(tree)


def tree_leaves(tree: Any, kind: Any = object) -> Iterator[Any]:
    """The leaves of nested lists and tuples that are instances of ``kind``, in order."""
    if isinstance(tree, (list, tuple)):
        for each in tree:
            yield from tree_leaves(each, kind)
    elif tree is not None and isinstance(tree, kind):
        yield tree


def leaves_by_path(tree: Any, path: str = "") -> dict[str, Any]:
    """Each leaf of nested lists, tuples and dicts, under a path such as ``['layers'][0]``."""
    return leaves_like(tree, tree, path)


def leaves_like(template: Any, tree: Any, path: str = "") -> dict[str, Any]:
    """The value of ``tree`` at each path where ``template`` has a leaf, if ``tree`` has one."""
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


def _is_mapping(tree: Any) -> bool:
    return hasattr(tree, "items") and isinstance(tree, Mapping)  # The second test is slow.
