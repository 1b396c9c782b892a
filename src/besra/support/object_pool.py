"""A pool of reusable objects that several threads share."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class ObjectPool(Generic[T]):
    """Grows to the number of concurrent users. It needs no lock, as `list.pop` and `append` are atomic.

    >>> pool = ObjectPool(list)
    >>> pool.release(first := pool.acquire())
    >>> pool.acquire() is first, pool.acquire() is first
    (True, False)
    """

    def __init__(self, create: Callable[[], T]) -> None:
        self._create = create
        self._idle: list[T] = []

    def acquire(self) -> T:
        try:
            return self._idle.pop()
        except IndexError:
            pass  # outside the handler, so that an error from `create` is not chained to this one
        return self._create()

    def release(self, item: T) -> None:
        self._idle.append(item)
