"""Symbolic values of the kernel language: scalars, vectors, variables and pointers.

Python's operators on them emit IR. A Python number takes the type of the other operand, and a scalar is
broadcast to a vector's lanes. There are no other implicit conversions: use `to`.
"""

import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeAlias

from besra.jit.ir import Node, Op, Type, boolean, f32, i64

Operand: TypeAlias = "Value | float"

current_block: ContextVar[list[Node]] = ContextVar("current_block")


def emit(op: Op, type: Type | None = None, *operands: "Value | Pointer", attribute: Any = None) -> Node:
    node = Node(op, type, tuple([operand.node for operand in operands]), attribute)
    current_block.get().append(node)
    return node


def _define_binary(op: Op, reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        operands = unify_types(other, self) if reflected else unify_types(self, other)
        return Value(emit(op, operands[0].type, *operands))

    return method


def _define_comparison(op: Op) -> Callable[["Value", Any], Any]:
    def method(self: "Value", other: Operand) -> "Value":
        left, right = unify_types(self, other)
        return Value(emit(op, boolean.vector(left.lanes), left, right))

    return method


class Value:
    """A scalar or a vector. Integer `//` and `%` truncate toward zero, as in C."""

    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    def __init__(self, node: Node) -> None:
        assert node.type
        self._node, self.type, self.lanes = node, node.type, node.type.lanes

    @property
    def node(self) -> Node:
        return self._node

    __add__, __radd__ = _define_binary(Op.ADD), _define_binary(Op.ADD, reflected=True)
    __sub__, __rsub__ = _define_binary(Op.SUB), _define_binary(Op.SUB, reflected=True)
    __mul__, __rmul__ = _define_binary(Op.MUL), _define_binary(Op.MUL, reflected=True)
    __truediv__, __rtruediv__ = _define_binary(Op.DIV), _define_binary(Op.DIV, reflected=True)
    __mod__, __rmod__ = _define_binary(Op.REM), _define_binary(Op.REM, reflected=True)
    __lshift__, __rlshift__ = _define_binary(Op.SHL), _define_binary(Op.SHL, reflected=True)
    __floordiv__, __rshift__ = _define_binary(Op.DIV), _define_binary(Op.SHR)
    __and__, __or__, __xor__ = map(_define_binary, (Op.AND, Op.OR, Op.XOR))
    __lt__ = _define_comparison(Op.LT)
    __le__ = _define_comparison(Op.LE)
    __gt__ = _define_comparison(Op.GT)
    __ge__ = _define_comparison(Op.GE)
    __eq__, __ne__ = _define_comparison(Op.EQ), _define_comparison(Op.NE)

    def __neg__(self) -> "Value":
        return Value(emit(Op.NEG, self.type, self)) if self.type.kind == "float" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return Value(emit(Op.FABS, self.type, self))

    def __bool__(self) -> bool:
        raise TypeError("a traced value is unknown until the kernel runs: use when(), where(), & or |")

    def __getitem__(self, lane: Operand) -> "Value":
        return Value(emit(Op.EXTRACT, self.type.element, self, as_value(lane)))

    def to(self, type: Type) -> "Value":
        """Convert to the element type `type`. A float must be within an integer type's range."""
        target = type.vector(self.lanes)
        return self if target == self.type else Value(emit(Op.CONVERT, target, self))

    def view(self, type: Type) -> "Value":
        """Reinterpret the bits as elements of `type`; the lane count changes with the element size."""
        return Value(emit(Op.BITCAST, type.vector(self.lanes * self.type.bits // type.bits), self))

    def splat(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"cannot broadcast {self.lanes} lanes to {lanes}"
        return Value(emit(Op.SPLAT, self.type.vector(lanes), self))


class Variable(Value):
    """A mutable value. `set`, `+=` and `-=` assign to it, and each use reads its current value."""

    def __init__(self, initial: Operand, type: Type | None = None) -> None:
        initial = as_value(initial, type)
        super().__init__(emit(Op.VARIABLE, initial.type))
        self._slot = Value(self._node)  # refers to the variable without reading it
        self.set(initial)

    @property
    def node(self) -> Node:
        return emit(Op.GET, self.type, self._slot)

    def get(self) -> Value:
        """Return the current value, which later assignments do not affect."""
        return Value(self.node)

    def set(self, value: Operand) -> None:
        emit(Op.SET, None, self._slot, as_value(value, self.type))

    def __iadd__(self, other: Operand) -> "Variable":
        self.set(self + other)
        return self

    def __isub__(self, other: Operand) -> "Variable":
        self.set(self - other)
        return self


class Pointer:
    """A typed address. Offsets are in elements, and indexing with a vector gathers."""

    def __init__(self, node: Node) -> None:
        assert node.type
        self.node, self.type, self.element = node, node.type, node.type.element
        self._is_aligned = False

    def assume_aligned(self) -> Self:
        """Promise that every vector accessed through the result starts at a multiple of its own size.

        A GPU then moves up to 16 bytes in one instruction, if the access has no mask or a scalar one.
        """
        other = copy.copy(self)
        other._is_aligned = True
        return other

    def _get_alignment(self, lanes: int, mask: Value | None) -> str | None:
        is_single_access = lanes > 1 and self.element.bits in (16, 32) and (mask is None or mask.lanes == 1)
        return "aligned" if self._is_aligned and is_single_access else None

    def __add__(self, offset: Operand) -> Self:
        return self.with_address(emit(Op.OFFSET, self.type, self, as_value(offset).to(i64)))

    def with_address(self, node: Node) -> Self:
        """Return a pointer to the address `node` that loads and stores elements as this pointer does."""
        other = copy.copy(self)
        other.node = node
        return other

    def __getitem__(self, offset: Operand) -> Value:
        return self.gather(offset) if isinstance(offset, Value) and offset.lanes > 1 else self.load(offset)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        self.store(offset, value)

    def load(self, offset: Operand, lanes: int = 1, mask: Value | None = None) -> Value:
        """Load consecutive elements. Lanes that are off in `mask` access no memory, and read as zero."""
        type, alignment = self.element.vector(lanes), self._get_alignment(lanes, mask)
        return Value(emit(Op.LOAD, type, self + offset, *_as_operands(mask), attribute=alignment))

    def store(self, offset: Operand, value: Operand, mask: Value | None = None) -> None:
        lanes = max([1] + [x.lanes for x in (value, mask) if isinstance(x, Value)])
        operands = self + offset, as_value(value, self.element.vector(lanes))
        emit(Op.STORE, None, *operands, *_as_operands(mask), attribute=self._get_alignment(lanes, mask))

    def gather(self, offsets: Value, mask: Value | None = None, type: Type | None = None) -> Value:
        """Load the element at each of `offsets`, as `type` if it is not None."""
        result_type = (type or self.element).vector(offsets.lanes)
        return Value(emit(Op.GATHER, result_type, self, offsets, *_as_operands(mask)))

    def view(self, type: Type) -> "Pointer":
        return Pointer(emit(Op.POINTER_CAST, type.pointer_type, self))


def literal(number: float | Sequence[float], type: Type) -> Value:
    """Return a scalar or vector constant."""
    lanes = tuple(number) if isinstance(number, Sequence) else (number,) * type.lanes
    assert type.kind == "float" or all(lane == int(lane) for lane in lanes), f"{number} is not a valid {type}"
    return Value(Node(Op.LITERAL, type.vector(len(lanes)), attribute=lanes))


def as_value(operand: Operand, type: Type | None = None) -> Value:
    if not isinstance(operand, Value):
        default_type = boolean if isinstance(operand, bool) else f32 if isinstance(operand, float) else i64
        return literal(operand, type or default_type)
    if not type or operand.type == type:
        return operand
    if operand.type.element != type.element:
        raise TypeError(f"expected an operand of type {type}, got {operand.type}; convert it with to()")
    return operand.splat(type.lanes)


def unify_types(*operands: Operand) -> list[Value]:
    """Convert `operands` to values of a common type."""
    values = [operand for operand in operands if isinstance(operand, Value)] or [as_value(operands[0])]
    type = values[0].type.vector(max([value.lanes for value in values]))
    return [as_value(operand, type) for operand in operands]


def _as_operands(mask: Value | None) -> list[Value]:
    return [] if mask is None else [mask]
