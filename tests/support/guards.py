"""Guard pages, which turn a kernel's out-of-bounds access into a segmentation fault. See `pytest --guard`."""

import ctypes
import mmap
import uuid
from functools import partial

import numpy as np

from besra.compiler import linker
from besra.compiler.memory_planner import OVERREAD_BYTES, align_size
from besra.devices import Cpu
from besra.devices.cpu import CpuLauncher
from besra.runtime import plan_cache
from besra.runtime.executor import Executor
from besra.runtime.plan import ARENA

PAGE_SIZE = mmap.PAGESIZE
_NO_ACCESS = 0


def _round_up_to_pages(size):
    return -(-size // PAGE_SIZE) * PAGE_SIZE


def _protect(memory, start, size, access):
    address = ctypes.c_void_p(memory.ctypes.data + start)
    assert not size or ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), access) == 0


def _map_poisoned(size):
    memory = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    memory[:] = 0xFF
    return memory


def _get_page_offset(size, position):
    return _round_up_to_pages(size) - size if position == "end" else 0


def allocate_guarded(size, position):
    """Return `size` bytes with a guard page at their "start" or "end"."""
    memory = _map_poisoned(_round_up_to_pages(size) + 2 * PAGE_SIZE)
    for start in (0, PAGE_SIZE + _round_up_to_pages(size)):
        _protect(memory, start, PAGE_SIZE, _NO_ACCESS)
    return memory[PAGE_SIZE + _get_page_offset(size, position) :][:size]


def install_guard_pages(patch, position):
    """Put a guard page at the "start" or "end" of each arena buffer, input, output and the constant pool."""
    layouts, reserve, run = {}, CpuLauncher.reserve, Executor.run

    def plan_arena(lifetimes):
        offsets, guards, end = {}, [(0, PAGE_SIZE, _NO_ACCESS)], PAGE_SIZE
        for buffer in lifetimes:
            offsets[buffer] = end + _get_page_offset(align_size(buffer.size), position)
            end, readable = (
                end + _round_up_to_pages(buffer.size),
                _round_up_to_pages(OVERREAD_BYTES) * buffer.allows_overread,
            )
            guards += [(end, readable, mmap.PROT_READ), (end + readable, PAGE_SIZE, _NO_ACCESS)]
            end += readable + PAGE_SIZE
        while layouts.setdefault(end, guards) != guards:  # the size identifies an arena's layout
            end += 1
        return offsets, end

    def reserve_guarded(launcher, symbol, size):
        if symbol != ARENA:
            return reserve(launcher, symbol, size)
        memory = _map_poisoned(size)
        for region in layouts.get(size, ()):
            _protect(memory, *region)
        return launcher.bind_array(symbol, memory)

    def copy_to_guarded(array):
        if array.flags.c_contiguous:
            copy = allocate_guarded(array.nbytes, position).view(array.dtype).reshape(array.shape)
            copy[...] = array
        return copy if array.flags.c_contiguous else array

    def run_guarded(executor, inputs, *arguments):
        return run(executor, {name: copy_to_guarded(x) for name, x in inputs.items()}, *arguments)

    patch.setattr(Cpu, "allocate", staticmethod(partial(allocate_guarded, position=position)))
    # A plan with guards in its arena is valid only with these `layouts`, so it gets a unique cache key.
    patch.setattr(plan_cache, "build_key", partial(plan_cache.build_key, uuid.uuid4()))
    patch.setattr(linker, "plan_arena", plan_arena)
    patch.setattr(CpuLauncher, "reserve", reserve_guarded)
    patch.setattr(Executor, "run", run_guarded)
