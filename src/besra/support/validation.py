"""Validation of arguments that many public functions share."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, TypeGuard

from besra.errors import require


def is_nonstring_iterable(value: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(value, Iterable) and not isinstance(value, str)


def as_list(value: Any) -> list[Any]:
    return list(value) if is_nonstring_iterable(value) else [value]


def require_positive_int(name: str, value: Any) -> None:
    is_valid = isinstance(value, Integral) and 0 < int(value) < 2**63
    require(is_valid, f"{name} must be a positive integer, not {value!r}")


def require_error_handler(on_error: object) -> None:
    """Validate `on_error` early, since it may first be called hours into a job."""
    is_valid = on_error is None or callable(on_error)
    require(is_valid, f"on_error must be a function, such as print, not {on_error!r}")
