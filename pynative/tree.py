"""Nested containers of values, like JAX's pytrees.

Lists and tuples, named tuples included, are the containers. Mappings count too where a function
says so, or is given ``dicts=True``. None is an empty container, and anything else is a leaf. Only
``reachable_leaves`` and ``reachable_items`` also look inside other objects.
"""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from numbers import Number
from types import SimpleNamespace
from typing import Any

import attrs

_SEQUENCES = (list, tuple)


def tree_map(function: Callable[[Any], Any], tree: Any, dicts: bool = False, leaf: Any = ()) -> Any:
    """The same structure in new containers, with ``function(leaf)`` in place of each leaf.

    ``leaf`` may name the class of most leaves, which makes a long list of them faster.
    """
    if isinstance(tree, _SEQUENCES):
        members = [
            function(each) if isinstance(each, leaf) else tree_map(function, each, dicts, leaf)
            for each in tree
        ]
        return members if isinstance(tree, list) else getattr(tree, "_make", tuple)(members)
    if dicts and hasattr(tree, "items") and isinstance(tree, Mapping):  # The last test is slow.
        return {key: tree_map(function, each, dicts, leaf) for key, each in tree.items()}
    return None if tree is None else function(tree)


def tree_leaves(tree: Any, kind: Any = object) -> Iterator[Any]:
    """The leaves of nested lists and tuples that are instances of ``kind``, in order."""
    if isinstance(tree, _SEQUENCES):
        for each in tree:
            yield from tree_leaves(each, kind)
    elif tree is not None and isinstance(tree, kind):
        yield tree


def tree_contains(tree: Any, kind: type) -> bool:
    """Whether a value is a list or a tuple that holds an instance of ``kind``, at any depth."""
    return isinstance(tree, _SEQUENCES) and next(tree_leaves(tree, kind), None) is not None


def tree_map_with_path(function: Callable[[Any, str], Any], tree: Any, path: str) -> Any:
    """Nested lists of ``function(leaf, path)``, with paths such as ``tensors[0]``."""
    if isinstance(tree, _SEQUENCES):
        return [tree_map_with_path(function, x, f"{path}[{i}]") for i, x in enumerate(tree)]
    return None if tree is None else function(tree, path)


def copy_containers(tree: Any) -> Any:
    """The same leaves in new lists, tuples and dicts. A subclass of dict needs a ``__copy__``."""
    if type(tree) is dict or (isinstance(tree, dict) and hasattr(tree, "__copy__")):
        copied = copy.copy(tree)
        copied.update({key: copy_containers(each) for key, each in tree.items()})
        return copied
    return type(tree)(map(copy_containers, tree)) if type(tree) in (list, tuple) else tree


def leaves_by_path(tree: Any, path: str = "") -> dict[str, Any]:
    """Each leaf of nested lists, tuples and dicts, under a path such as ``['layers'][0]``."""
    return leaves_like(tree, tree, path)


def leaves_like(template: Any, tree: Any, path: str = "") -> dict[str, Any]:
    """The value of ``tree`` at each path where ``template`` has a leaf, if ``tree`` has one."""
    if isinstance(template, Mapping) and isinstance(tree, Mapping):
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


def reachable_leaves(root: Any, is_leaf: Callable[[Any], bool]) -> Iterator[Any]:
    """The contents of nested collections, records and plain objects, in order. Cycles are safe.

    An object for which ``is_leaf`` is true stays closed, unless it is a collection or a record.
    Numbers inside a plain object are skipped, because they are more often counters than results.
    """
    return (leaf for _, leaf in reachable_items(root, is_leaf))


def reachable_items(root: Any, is_leaf: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """``reachable_leaves``, each with a path such as ``.layers[0].keys``."""
    seen: dict[int, Any] = {}
    waiting = [("", root, False)]
    while waiting:
        path, value, is_in_object = waiting.pop()
        members = _members_of_record(value)
        if members is None and not is_leaf(value) and _is_plain_object(value):
            members, is_in_object = _attributes_of(value), True
        if members is None:
            if not (is_in_object and isinstance(value, Number)):
                yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            for key, each in reversed(list(members)):
                step = f".{key}" if isinstance(key, str) else f"[{key!r}]"
                waiting.append((path + step, each, is_in_object))


def _members_of_record(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=False)
    if isinstance(value, (list, tuple, set, frozenset, deque, MappingView)):
        return enumerate(value)  # type: ignore[arg-type]
    if hasattr(type(value), "__dataclass_fields__"):
        import dataclasses  # It would add to `import pynative`.

        return [(x.name, getattr(value, x.name, None)) for x in dataclasses.fields(value)]
    if attrs.has(type(value)):
        return [(x.name, getattr(value, x.name, None)) for x in attrs.fields(type(value))]
    return vars(value).items() if isinstance(value, SimpleNamespace) else None


def _is_plain_object(value: Any) -> bool:
    """Whether attributes are all that an object holds. A base class in C may hold more."""
    constructor: object = type(value).__new__
    return constructor is object.__new__ and not isinstance(value, Iterator)


def _attributes_of(value: Any) -> list[tuple[str, Any]]:
    slots = [
        name
        for kind in type(value).__mro__
        for name, each in vars(kind).items()
        if inspect.ismemberdescriptor(each)
    ]
    return [*getattr(value, "__dict__", {}).items(), *((x, getattr(value, x, None)) for x in slots)]
