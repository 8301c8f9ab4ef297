"""LeetCode's linked lists and trees, and the helpers that its tests build and compare them with."""

from collections import deque
from typing import Any

# A list or tree with a cycle would never end.
_MOST_NODES = 1_000_000


class ListNode:
    def __init__(self, val: Any = 0, next: "ListNode | None" = None) -> None:
        self.val, self.next = val, next


class TreeNode:
    def __init__(self, val: Any = 0, left: "TreeNode | None" = None, right: "TreeNode | None" = None) -> None:
        self.val, self.left, self.right = val, left, right


def list_node(values: list[Any]) -> ListNode | None:
    head = None
    for value in reversed(values):
        head = ListNode(value, head)
    return head


def tree_node(values: list[Any]) -> TreeNode | None:
    """From values level by level, with None for a missing child."""
    nodes = [None if value is None else TreeNode(value) for value in values]
    children = iter(nodes[1:])
    for node in filter(None, nodes):
        node.left, node.right = next(children, None), next(children, None)
    return nodes[0] if nodes else None


def list_values(head: Any) -> list[Any]:
    return _walk(head, ("next",))


def tree_values(root: Any) -> list[Any]:
    return _walk(root, ("left", "right"))


def is_same_list(a: Any, b: Any) -> bool:
    return list_values(a) == list_values(b)


def is_same_tree(a: Any, b: Any) -> bool:
    return tree_values(a) == tree_values(b)


def _walk(first: Any, links: tuple[str, ...]) -> list[Any]:
    values: list[Any] = []
    waiting, end = deque([first]), 0
    while waiting:
        if (node := waiting.popleft()) is None:
            values.append(None)
            continue
        values.append(node.val)
        waiting.extend(getattr(node, link) for link in links)
        if (end := len(values)) > _MOST_NODES:
            raise ValueError(f"more than {_MOST_NODES} nodes, or a cycle")
    return values[:end]
