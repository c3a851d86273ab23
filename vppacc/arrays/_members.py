"""Choosing one of the arrays in a file or a store, or saying which there are."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from vppacc.arrays._selection import Shape

_MOST_LOOKED_AT = 200
_MOST_LISTED = 20
_LONGEST_NAME = 120
# With these attributes, a CF variable names the others that only describe it.
_REFERENCES = "bounds", "climatology", "coordinates", "grid_mapping"


class Member(NamedTuple):
    name: str
    """From the root of the file or the store."""
    shape: Shape | str
    """Or why that is not known."""
    attrs: Mapping[str, Any] = {}
    is_axis: bool = False
    """Whether it holds the coordinates along an axis of its own name."""


def only_array(where: str, members: Iterable[Member]) -> str:
    """The name of the one array, or of the one that the others only describe."""
    data, others = _sorted_out(members)
    if len(data or others) == 1 and len(data + others) <= _MOST_LOOKED_AT:
        return (data or others)[0].name
    if not data + others:
        raise ValueError(f"{where}: it lists no array. If it has one, pass its name.")
    raise ValueError(f"{where}: it holds several arrays. {_choice(data + others)}")


def no_such_array(where: str, name: str, members: Iterable[Member]) -> ValueError:
    data, others = _sorted_out(members)
    choice = _choice(data + others) if data + others else "Check the name."
    return ValueError(f"{where}: it has no array named {name!r}. {choice}")


def _sorted_out(members: Iterable[Member]) -> tuple[list[Member], list[Member]]:
    """The data, and then its coordinates and the like."""
    seen = sorted(itertools.islice(members, _MOST_LOOKED_AT + 1), key=lambda member: member.name)
    describing = {member.name for member in seen if member.is_axis}
    for member, key in itertools.product(seen, _REFERENCES):
        for word in str(member.attrs.get(key, "")).replace(":", " ").split():
            describing.add(posixpath.join(posixpath.dirname(member.name), word).lstrip("/"))
    data = [member for member in seen if member.name not in describing]
    return data, [member for member in seen if member.name in describing]


def _choice(members: Sequence[Member]) -> str:
    lines = [f"{each.name[:_LONGEST_NAME]!r} {each.shape}" for each in members[:_MOST_LISTED]]
    if (left_out := len(members) - len(lines)) > 0:
        lines.append(f"and {'at least ' * (len(members) > _MOST_LOOKED_AT)}{left_out} more")
    return "\n  ".join(["Pass one of these names:", *lines])
