"""The walkers of nested containers."""

import collections
import dataclasses

from pynative.tree import copy_containers, reachable_leaves, tree_contains, tree_map_with_path

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    member: object


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_only_a_container_contains():
    assert tree_contains([1, Pair(None, [""])], str)
    assert not tree_contains([1, (2.0,)], str)
    assert not tree_contains("a", str)


def test_paths_name_each_index():
    paths = tree_map_with_path(lambda leaf, path: path, [1, None, [2]], "x")
    assert paths == ["x[0]", None, ["x[2][0]"]]


def test_copies_share_their_leaves_and_any_subclass():
    leaf, ordered = object(), collections.OrderedDict()
    original = {"cache": ([leaf], ordered)}
    copy = copy_containers(original)
    copy["cache"][0].append(1)
    assert original["cache"][0] == copy["cache"][0][:1] == [leaf]
    assert copy["cache"][1] is ordered


def test_objects_are_opened_once_unless_they_are_leaves():
    closed, opened = Plain(name="hidden"), Plain(name="a", counter=3)
    opened.itself = opened
    root = {"x": Record([1.5, opened]), "y": collections.deque([closed, "b"])}
    assert list(reachable_leaves(root, lambda value: value is closed)) == [1.5, "a", closed, "b"]
