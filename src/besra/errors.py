"""The exception and warning types, and helpers that raise them."""

import importlib
from typing import Any


class Error(Exception):
    """A file or value that besra cannot use. The message names the cause and the remedy."""

    __module__ = "besra"


class ShapeMismatchError(Error):
    """The shapes of a layer's inputs are incompatible, which another input size may resolve."""


class TruncationWarning(UserWarning):
    """An image has more objects than `max_detections`, so some boxes were dropped."""

    __module__ = "besra"


class error_context:
    """Prefix `context`, such as a file or a layer, to the message of any `Error` raised in the block.

    Every layer of every pass enters one, and a class costs a third of what `contextmanager` does.
    """

    def __init__(self, context: object) -> None:
        self._context = context

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Error) and self._context and not str(error).startswith(f"{self._context}: "):
            error.args = (f"{self._context}: {error}",)


def import_optional(module: str, extra_name: str) -> Any:
    """Import `module`, which only the optional dependency group `extra_name` installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f"pip install '.[{extra_name}]' in its source directory"
        raise Error(f"besra's {extra_name} extra is required ({error}); run {remedy}") from None


def require(condition: object, message: str) -> None:
    """Raise `Error(message)` unless `condition` holds."""
    if not condition:
        raise Error(message)
