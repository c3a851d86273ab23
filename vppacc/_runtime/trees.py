"""Replacing the leaves of nested tuples, lists and dicts."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any

CONTAINERS = (tuple, list, dict)


def map_leaves(convert: Callable[[Any], Any], tree: Any) -> Any:
    """Containers keep their type, and are themselves if nothing in them changes."""
    if not isinstance(tree, CONTAINERS):
        return convert(tree)
    old = tree.values() if isinstance(tree, dict) else tree
    new = [map_leaves(convert, item) for item in old]
    if all(map(operator.is_, old, new)):
        return tree
    if isinstance(tree, dict):
        changed = copy.copy(tree)
        changed.update(zip(tree, new, strict=True))
        return changed
    return getattr(tree, "_make", type(tree))(new)  # a named tuple takes no iterable
