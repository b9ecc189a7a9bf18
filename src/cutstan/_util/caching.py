"""A cached property that takes no lock."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

Value_co = TypeVar("Value_co", covariant=True)


class cached_property(Generic[Value_co]):
    """Like `functools.cached_property`, but lock-free.

    Before Python 3.12 that holds one lock for all instances while it computes a value, which deadlocks a forked child,
    and every other thread once the computing thread is abandoned. Here concurrent threads may each compute the value;
    all of them get the first one stored.
    """

    def __init__(self, func: Callable[[Any], Value_co]) -> None:
        self.func, self.__doc__ = func, func.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Value_co: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self._name, self.func(instance))
