"""The kernel language, a tracing DSL.

A kernel is a Python function that is traced once with symbolic arguments, which records its operations as IR.
`loop` and `when` become a loop and a branch in the generated code. Python's own `for` and `if` are evaluated
during tracing, so they unroll and specialize.

>>> @kernel
... def double(values: F32Ptr, count: Int, lanes: int) -> None:
...     for start in loop(0, count, lanes):
...         mask = prefix_mask(count - start, lanes)
...         values.store(start, values.load(start, lanes, mask) * 2, mask)
>>> import numpy as np
>>> from besra.devices import Cpu
>>> values = np.arange(5, dtype=np.float32)
>>> Cpu(threads=1).run_once([double(values, len(values), lanes=4)])
>>> values.tolist()
[0.0, 2.0, 4.0, 6.0, 8.0]
"""

# Every import below is a re-export.
# ruff: noqa: F401
# mypy: implicit-reexport

from besra.jit.control import break_, else_, loop, when, while_
from besra.jit.intrinsics import (
    any_lane,
    build_vector,
    ceil,
    clamp,
    dot_int16,
    floor,
    fma,
    in_bounds,
    iota,
    iterate_active_lanes,
    maximum,
    minimum,
    prefetch,
    prefix_mask,
    reduce_lanes,
    rint,
    shuffle,
    shuffle_bytes,
    sqrt,
    to_bitmask,
    where,
)
from besra.jit.ir import Type, boolean, f32, f64, i32, i64, u8, u16, u32, u64
from besra.jit.kernel import (
    Call,
    F32Ptr,
    F64Ptr,
    Float,
    I32Ptr,
    I64Ptr,
    Int,
    KernelSpecialization,
    U8Ptr,
    kernel,
)
from besra.jit.values import Operand, Pointer, Value, Variable, literal
