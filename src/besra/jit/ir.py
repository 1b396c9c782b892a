"""The intermediate representation (IR) that tracing produces and the code generators consume.

A kernel is a list of nodes. Only `IF` and `LOOP` nodes have bodies; a loop runs until a `BREAK`.
"""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cache
from typing import Any, Literal, NamedTuple


class Type(NamedTuple):
    kind: Literal["float", "int", "uint", "bool"]
    bits: int
    lanes: int = 1
    is_pointer: bool = False

    def vector(self, lanes: int) -> "Type":
        return self if lanes == self.lanes else Type(self.kind, self.bits, lanes, self.is_pointer)

    @property
    def pointer_type(self) -> "Type":
        return Type(self.kind, self.bits, self.lanes, is_pointer=True)

    @property
    def element(self) -> "Type":
        return _get_scalar_type(self.kind, self.bits)

    def __repr__(self) -> str:
        return f"{self.kind}{self.bits}" + f"x{self.lanes}" * (self.lanes > 1) + "*" * self.is_pointer


_get_scalar_type = cache(Type)
f16, f32, f64 = (Type("float", bits) for bits in (16, 32, 64))
i16, i32, i64 = (Type("int", bits) for bits in (16, 32, 64))
u8, u16, u32, u64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
boolean = Type("bool", 1)


class Op(StrEnum):
    """An IR operation. A code generator raises `NotImplementedError` for one that it does not support."""

    # Values and control flow
    ARGUMENT, LITERAL, VARIABLE, GET, SET = auto(), auto(), auto(), auto(), auto()
    IF, LOOP, BREAK = auto(), auto(), auto()
    # Elementwise
    ADD, SUB, MUL, DIV, REM, NEG = auto(), auto(), auto(), auto(), auto(), auto()
    SHL, SHR, AND, OR, XOR, CTTZ = auto(), auto(), auto(), auto(), auto(), auto()
    EQ, NE, LT, LE, GT, GE = auto(), auto(), auto(), auto(), auto(), auto()
    FMULADD, FABS, SQRT, FLOOR, CEIL, RINT = auto(), auto(), auto(), auto(), auto(), auto()
    SELECT, CONVERT, BITCAST, FROM_HALF, TO_HALF = auto(), auto(), auto(), auto(), auto()
    # Vectors and memory
    SPLAT, EXTRACT, SHUFFLE, BUILD_VECTOR = auto(), auto(), auto(), auto()
    OFFSET, POINTER_CAST, LOAD, STORE, GATHER, PREFETCH = auto(), auto(), auto(), auto(), auto(), auto()
    # CPU only
    SHUFFLE_BYTES, DOT_INT8, INT_TO_POINTER, CALL = auto(), auto(), auto(), auto()
    MULTIPLY_HIGH = auto()
    LOAD_ACQUIRE, STORE_RELEASE, ATOMIC_EXCHANGE = auto(), auto(), auto()
    READ_CYCLE_COUNTER, PAUSE, FLUSH_DENORMALS, SET_FLOAT_MODE = auto(), auto(), auto(), auto()
    # AVX-512 only
    FRACTION, SCALE_BY_POWER, APPROXIMATE_RECIPROCAL = auto(), auto(), auto()
    # GPU only, except for the first two, which are 0 and 1 on the CPU
    GLOBAL_INDEX, GLOBAL_SIZE, THREAD_INDEX, BLOCK_INDEX, BLOCK_COUNT = auto(), auto(), auto(), auto(), auto()
    SET_BLOCK_SIZE, SHARED_ARRAY, BARRIER, WAIT_FOR_DEPENDENCIES = auto(), auto(), auto(), auto()
    ATOMIC_ADD, POPCOUNT = auto(), auto()
    # CUDA only
    NATIVE_EXP2, NATIVE_RECIPROCAL, SHUFFLE_XOR, MMA = auto(), auto(), auto(), auto()


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    type: Type | None = None
    operands: tuple["Node", ...] = ()
    attribute: Any = None
    """Literal lanes, an index, shuffle indices, a size, an alignment, an `MmaShape` or a software routine."""
    body: list["Node"] = field(default_factory=list)
    else_body: list["Node"] = field(default_factory=list)
