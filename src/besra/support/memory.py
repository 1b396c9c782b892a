"""Control over the process's memory during a compilation."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_active_pauses: set[object] = set()


def release_memory() -> None:
    """Free young reference cycles, and return the free memory that glibc keeps inside its heap."""
    gc.collect(0)
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector, which would repeatedly scan a growing set of live objects."""
    if not gc.isenabled():  # whoever disabled it, such as another thread, enables it again
        yield
        return
    _active_pauses.add(pause := object())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _active_pauses.discard(pause)


def _resume_garbage_collection() -> None:
    if _active_pauses:
        _active_pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):  # a child does not have the thread that would end the pause
    os.register_at_fork(after_in_child=_resume_garbage_collection)
