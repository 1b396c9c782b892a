"""GPU intrinsics: thread indices, grid-stride loops, shared memory and synchronization.

Every thread runs the entire kernel. Grid-stride loops are correct for any grid size, so a call need not
specify one, though `limit_grid` avoids idle blocks. A kernel that reads no thread or block index runs on
one thread.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce

from besra.jit.control import loop, when
from besra.jit.ir import Op, Type, i32, i64, u32
from besra.jit.kernel import Call
from besra.jit.values import Operand, Pointer, Value, as_value, emit

BLOCK_SIZE = 256
"""Threads per block."""
WARP_SIZE = 32
"""Threads per warp, which execute an `mma` together."""


def limit_grid(call: Call, thread_count: int) -> Call:
    """Return `call` with just enough blocks for `thread_count` iterations of its grid-stride loop."""
    return call._replace(block_count=max(1, math.ceil(thread_count / BLOCK_SIZE)))


def set_block_size(thread_count: int) -> None:
    """Launch the kernel with `thread_count` threads per block. The other helpers assume `BLOCK_SIZE`."""
    emit(Op.SET_BLOCK_SIZE, attribute=thread_count)


def block_index() -> Value:
    """Return the block's index, in a kernel without a grid-stride loop whose `Call.block_count` is exact."""
    return Value(emit(Op.BLOCK_INDEX, i32))


def wait_for_dependencies(*precomputed: Value) -> None:
    """Block until the launches that this one depends on have finished.

    With programmatic dependent launch, the code before this overlaps them, so it may only read constants.
    The compiler cannot defer the `precomputed` int32 values until afterwards. Every thread must reach
    the call. A kernel without one waits at its start.
    """
    emit(Op.WAIT_FOR_DEPENDENCIES, None, *precomputed)


def grid_stride_range(start: Operand, stop: "Operand | None" = None) -> Iterator[Value]:
    """Emit a grid-stride loop over [start, stop). On the CPU it is a plain `loop`."""
    first, limit = (0, start) if stop is None else (start, stop)
    return loop(Value(emit(Op.GLOBAL_INDEX, i64)) + first, limit, Value(emit(Op.GLOBAL_SIZE, i64)))


def grid_stride_ndrange(*shape: Operand) -> Iterator[list[Value]]:
    """Emit a grid-stride loop over the coordinates of `shape`. Adjacent threads differ in the last axis."""
    sizes = [as_value(size).to(i64) for size in shape]
    for index in grid_stride_range(math.prod(sizes[1:], start=sizes[0])):
        quotient, coordinates = index.to(u32), list[Value]()  # 64-bit division is very slow on GPUs
        for size in sizes[:0:-1]:
            coordinates.insert(0, (quotient % size.to(u32)).to(i64))
            quotient = quotient // size.to(u32)
        yield [quotient.to(i64), *coordinates]


def divmod_unsigned(dividend: Value, divisor: Value | int) -> tuple[Value, Value]:
    """Return `divmod` of non-negative int32, using the cheaper unsigned arithmetic."""
    unsigned = divisor if isinstance(divisor, int) else divisor.to(u32)
    quotient = dividend.to(u32) // unsigned
    return quotient.to(i32), (dividend.to(u32) - quotient * unsigned).to(i32)


def block_range(count: Operand) -> Iterator[Value]:
    """Emit a loop over [0, count) whose iterations are distributed among the blocks of the grid."""
    return loop(Value(emit(Op.BLOCK_INDEX, i64)), count, Value(emit(Op.BLOCK_COUNT, i64)))


def thread_index() -> Value:
    """Return the thread's index within its block."""
    return Value(emit(Op.THREAD_INDEX, i32))


def block_stride_range(count: Operand) -> Iterator[Value]:
    """Emit a loop over [0, count) whose iterations are distributed among the threads of the block."""
    return loop(thread_index().to(i64), count, BLOCK_SIZE)


def allocate_shared(type: Type, count: int) -> Pointer:
    """Allocate `count` uninitialized elements in the block's shared memory."""
    return Pointer(emit(Op.SHARED_ARRAY, type.pointer_type, attribute=count))


def barrier() -> None:
    """Synchronize the block, and make its writes visible within it. Every thread must reach the call."""
    emit(Op.BARRIER)


def atomic_add(pointer: Pointer, amount: Operand) -> Value:
    """Add `amount` to an int32 atomically, and return the previous value."""
    return Value(emit(Op.ATOMIC_ADD, i32, pointer, as_value(amount, i32)))


def block_reduce(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """Reduce one `value` per thread over the block, and return the result to all. Includes a `barrier`."""
    partials, thread = allocate_shared(value.type, BLOCK_SIZE), thread_index()
    partials[thread] = value
    barrier()
    for width in (16, 1):  # two short serial passes need fewer barriers than a binary tree
        with when(thread < width):
            total = partials[thread]
            for offset in range(width, min(BLOCK_SIZE, 16 * width), width):
                total = combine(total, partials[thread + offset])
            partials[thread] = total
        barrier()
    result = partials[0]
    barrier()
    return result


def shuffle_xor(value: Value, lane_mask: int) -> Value:
    """Return the float32 `value` of lane `lane ^ lane_mask`. It needs CUDA, and every thread of the warp."""
    return Value(emit(Op.SHUFFLE_XOR, value.type, value, as_value(lane_mask, i32)))


def reduce_threads(
    combine: Callable[[Value, Value], Value], value: Value, thread_count: int, has_shuffles: bool = True
) -> Value:
    """Reduce a float32 over each `thread_count` adjacent threads, a power of 2, and return the result to all.

    Shared memory and a `barrier` combine what warp shuffles cannot.
    """
    stride = 1
    while has_shuffles and stride < min(thread_count, WARP_SIZE):
        value, stride = combine(value, shuffle_xor(value, stride)), 2 * stride
    if stride < thread_count:
        partials, thread = allocate_shared(value.type, BLOCK_SIZE), thread_index()
        partials[thread] = value
        barrier()
        value = reduce(
            combine, (partials[(thread & -thread_count) + i] for i in range(0, thread_count, stride))
        )
        barrier()
    return value


def popcount(bits: Value) -> Value:
    """Return the population count of an int64."""
    return Value(emit(Op.POPCOUNT, i64, bits))


def native_exp2(x: Value) -> Value:
    """Return 2 ** x from CUDA's special function units, accurate to 2 ulp."""
    return Value(emit(Op.NATIVE_EXP2, x.type, x))


def native_reciprocal(x: Value) -> Value:
    """Return 1 / x from CUDA's special function units, accurate to 1 ulp."""
    return Value(emit(Op.NATIVE_RECIPROCAL, x.type, x))
