"""The kinds of members that `VPP_ACC` needs, because users subclass it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from vppacc._errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])


class NotInitialised:
    """What an accelerator has in place of its parts until `VPP_ACC.__init__` has run."""

    def __get__(self, accelerator: object, owner: type) -> Any:
        if accelerator is None:
            return self
        raise UsageError(f"{owner.__name__}.__init__ must call super().__init__() first.")


class _DefinedBySubclass:
    """Shows a method in `help()`, without hiding the real one if a later base class has that."""

    def __init__(self, documented: Callable[..., Any]) -> None:
        self._documented = documented
        self.__doc__ = documented.__doc__

    def __set_name__(self, base: Any, name: str) -> None:
        self._base = base

    def __get__(self, accelerator: object, owner: type) -> Any:
        name = self._documented.__name__
        if accelerator is None:
            return getattr(super(self._base, owner), name, self._documented)
        return getattr(super(self._base, accelerator), name)


def defined_by_subclass(method: F) -> F:
    return cast(F, _DefinedBySubclass(method))


class Derived:
    """Like a property, but it leaves the name free for an attribute of the user's own."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter = getter
        self.__doc__ = getter.__doc__

    def __get__(self, accelerator: object, owner: type) -> Any:
        return self if accelerator is None else self._getter(accelerator)
