"""Generates C for a traced kernel, for CUDA or OpenCL. Only the prelude differs.

Vectors are scalarized, except that aligned ones are loaded and stored 16 bytes at a time.
A pointer argument is a buffer and an offset in bytes, as OpenCL has no addresses; any other is a 64-bit word.
"""

import math
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from besra.jit.gpu_intrinsics import BLOCK_SIZE
from besra.jit.ir import Node, Op, Type, i64, u32
from besra.jit.preludes import PRELUDES, Dialect

_WORD_VECTORS = {1: "u32", 2: "uint2", 4: "uint4"}
"""The C type that moves this many 32-bit words in one instruction."""
_FUNCTIONS = {
    **{Op.FMULADD: "FMA", Op.CTTZ: "LOWEST_BIT", Op.ATOMIC_ADD: "ATOMIC_ADD"},
    **{op: str(op) for op in (Op.FABS, Op.SQRT, Op.FLOOR, Op.CEIL, Op.RINT, Op.POPCOUNT)},
    **{
        op: str(op) for op in (Op.FROM_HALF, Op.TO_HALF, Op.NATIVE_EXP2, Op.NATIVE_RECIPROCAL, Op.SHUFFLE_XOR)
    },
}
_OPERATORS = {
    **{Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.REM: "%", Op.SHL: "<<", Op.SHR: ">>"},
    **{Op.AND: "&", Op.OR: "|", Op.XOR: "^"},
    **{Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<=", Op.GT: ">", Op.GE: ">="},
}
_INDEX_EXPRESSIONS = {
    Op.GLOBAL_INDEX: "(i64)BLOCK_INDEX * BLOCK_SIZE + THREAD_INDEX",
    Op.GLOBAL_SIZE: "(i64)BLOCK_COUNT * BLOCK_SIZE",
    Op.BLOCK_INDEX: "BLOCK_INDEX",
    Op.BLOCK_COUNT: "BLOCK_COUNT",
    Op.THREAD_INDEX: "THREAD_INDEX",
}


class KernelSource(NamedTuple):
    text: str
    pointer_flags: list[bool]
    """For each argument, whether it is a pointer."""
    written_arguments: list[int]
    """The indices of the pointer arguments through which the kernel stores."""
    block_size: int
    is_grid_stride: bool
    """Whether the result is independent of the number of blocks."""
    shared_bytes: int
    uses_float64: bool


def generate_c_source(name: str, body: list[Node], dialect: Dialect) -> KernelSource:
    generator, nodes = _CGenerator(), list(walk_nodes(body))
    operations = {node.op for node in nodes}
    if Op.WAIT_FOR_DEPENDENCIES not in operations:
        generator.emit_block([Node(Op.WAIT_FOR_DEPENDENCIES)])
    generator.emit_block(body)
    pointers = [bool(node.type and node.type.is_pointer) for node in nodes if node.op == Op.ARGUMENT]
    parameters = ", ".join(
        f"GLOBAL u8 *buffer{i}, i64 stride{i}, " * is_pointer + f"i64 word{i}"
        for i, is_pointer in enumerate(pointers)
    )
    default_size = BLOCK_SIZE if operations & _INDEX_EXPRESSIONS.keys() else 1
    block_size = next((node.attribute for node in nodes if node.op == Op.SET_BLOCK_SIZE), default_size)
    stores = (node for node in nodes if node.op in (Op.STORE, Op.ATOMIC_ADD))
    # Requiring only one resident block keeps the assembler from spilling registers to raise the occupancy.
    # It would then give TF32 kernels every register, so they keep the default.
    has_half_mma = any(node.op == Op.MMA and node.attribute.element == "f16" for node in nodes)
    launch_bounds = f"{block_size}, 1" if has_half_mma else block_size
    signature = f"KERNEL({launch_bounds}) void {name}({parameters}) {{"
    return KernelSource(
        PRELUDES[dialect] + "\n".join([signature, *generator.declarations, *generator.lines, "}\n"]),
        pointers,
        written_arguments=sorted({index for x in stores for index in _find_base_arguments(x.operands[0])}),
        block_size=block_size,
        is_grid_stride=bool(operations & {Op.GLOBAL_SIZE, Op.BLOCK_COUNT}),
        shared_bytes=sum(x.attribute * x.type.bits // 8 for x in nodes if x.op == Op.SHARED_ARRAY and x.type),
        uses_float64=any(node.type and _format_type(node.type) == "double" for node in nodes),
    )


def _find_base_arguments(pointer: Node) -> Iterator[int]:
    """Yield the index of each argument from which `pointer` may be derived."""
    if pointer.op == Op.ARGUMENT:
        yield pointer.attribute
    for operand in pointer.operands:
        if operand.type and operand.type.is_pointer:
            yield from _find_base_arguments(operand)


def walk_nodes(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from walk_nodes(node.body + node.else_body)


def _format_type(type: Type) -> str:
    if type.kind == "bool":
        return "bool"
    return "double" if (type.kind, type.bits) == ("float", 64) else f"{type.kind[0]}{max(8, type.bits)}"


def _format_literal(number: float, type: Type) -> str:
    if type.kind != "float":
        return f"({_format_type(type)}){int(number) % 2**type.bits}U{'L' * (type.bits > 32)}"
    with np.errstate(over="ignore"):
        rounded = np.dtype(f"f{type.bits // 8}").type(number)
    if not math.isfinite(rounded):
        return f"({_format_type(type)})as_float({np.float32(rounded).view(np.int32)})"
    return f"({float(rounded)!r}{'f' * (type.bits == 32)})"


def _format_bitcast(x: str, source: Type, target: Type) -> str:
    """Reinterpret the expression `x` as `target`, which has the same width as `source`."""
    if (source.kind == "float") == (target.kind == "float"):
        return x
    if target.kind == "float":
        return f"as_float((i32){x})" if target.bits == 32 else f"as_double((i64){x})"
    return f"as_int({x})" if source.bits == 32 else f"as_long({x})"


def _build_word_vector(words: list[str]) -> str:
    return f"make_uint{len(words)}({', '.join(words)})" if len(words) > 1 else words[0]


def _build_unsupported_error(op: Op) -> NotImplementedError:
    return NotImplementedError(f"the C code generator does not support the IR operation {op!r}")


class _CGenerator:
    def __init__(self) -> None:
        self.declarations: list[str] = []
        self.lines: list[str] = []
        self._lanes: dict[Node, list[str]] = {}
        self._shared_pointers: set[Node] = set()
        self._ids = count()

    def emit_block(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.type and node.type.is_pointer:
                self._lanes[node] = [self._emit_pointer(node, node.type)]
            elif node.type:
                self._lanes[node] = self._emit_value(node, node.type)
            else:
                self._emit_statement(node)

    def _emit_pointer(self, node: Node, type: Type) -> str:
        name = f"v{next(self._ids)}"
        operands = [self._get_lanes(x)[0] for x in node.operands]
        if node.op == Op.SHARED_ARRAY or self._shared_pointers.intersection(node.operands):
            self._shared_pointers.add(node)
        if node.op == Op.SHARED_ARRAY:
            self.declarations.append(f"SHARED {_format_type(type)} {name}[{node.attribute}];")
            return name
        type_name = self._format_pointer_type(node, type)
        match node.op:
            case Op.ARGUMENT:
                i = node.attribute
                text = f"({type_name})(buffer{i} + IMAGE_INDEX * stride{i} + word{i})"
            case Op.POINTER_CAST:
                text = f"({type_name}){operands[0]}"
            case Op.OFFSET:
                text = " + ".join(operands)
            case Op.SELECT:
                text = "{} ? {} : {}".format(*operands)
            case op:
                raise _build_unsupported_error(op)
        self.lines.append(f"{type_name}const {name} = {text};")
        return name

    def _format_pointer_type(self, pointer: Node, element: Type) -> str:
        return f"{self._get_address_space(pointer)} {_format_type(element)} *"

    def _get_address_space(self, pointer: Node) -> str:
        return "LOCAL" if pointer in self._shared_pointers else "GLOBAL"

    def _emit_value(self, node: Node, type: Type) -> list[str]:
        operands = list(map(self._get_lanes, node.operands))
        match node.op:
            case Op.VARIABLE:
                names = [f"v{next(self._ids)}" for _ in range(type.lanes)]
                self.declarations.append(f"{_format_type(type)} {', '.join(names)};")
                return names
            case Op.SPLAT:
                return operands[0] * type.lanes
            case Op.SHUFFLE:
                return [(operands[0] + operands[1])[lane] for lane in node.attribute]
            case Op.BUILD_VECTOR:
                return [scalar for (scalar,) in operands]
            case Op.EXTRACT if node.operands[1].op == Op.LITERAL:
                return [operands[0][node.operands[1].attribute[0]]]
            case Op.LOAD if node.attribute == "aligned":
                expressions = self._load_aligned(node, type)
            case Op.MMA:
                arguments = [*(word for (word,) in operands[:-1]), f"make_float4({', '.join(operands[-1])})"]
                accumulators = self._define("float4", f"{node.attribute.name}({', '.join(arguments)})")
                expressions = [f"{accumulators}.{field}" for field in "xyzw"]
            case _:
                expressions = [self._format_lane(node, type, operands, lane) for lane in range(type.lanes)]
        return [self._define(_format_type(type), expression) for expression in expressions]

    def _define(self, type_name: str, expression: str) -> str:
        name = f"v{next(self._ids)}"
        self.lines.append(f"const {type_name} {name} = {expression};")
        return name

    def _split_access(self, pointer: Node, type: Type) -> Iterator[tuple[str, range]]:
        """Yield an lvalue for each instruction of an aligned access, with the indices of its 32-bit words."""
        word_count = type.bits * type.lanes // 32
        width = min(4, word_count)
        cast = f"({self._get_address_space(pointer)} {_WORD_VECTORS[width]} *)"
        for index in range(word_count // width):
            yield f"({cast}{self._get_lanes(pointer)[0]})[{index}]", range(index * width, (index + 1) * width)

    def _load_aligned(self, node: Node, type: Type) -> list[str]:
        pointer, *mask = node.operands
        words = []
        for lvalue, indices in self._split_access(pointer, type):
            zeros = _build_word_vector(["0"] * len(indices))
            expression = f"{self._get_lanes(mask[0])[0]} ? {lvalue} : {zeros}" if mask else lvalue
            name = self._define(_WORD_VECTORS[len(indices)], expression)
            words += [f"{name}.{field}" for field in "xyzw"[: len(indices)]] if len(indices) > 1 else [name]
        if type.bits == 16:
            return [f"({_format_type(type)})({word} >> {shift})" for word in words for shift in (0, 16)]
        return [_format_bitcast(word, u32, type) for word in words]

    def _store_aligned(self, node: Node) -> None:
        pointer, vector, *mask = node.operands
        assert vector.type
        lanes = self._get_lanes(vector)
        if vector.type.bits == 16:
            words = list(map("pack_pair({}, {})".format, lanes[::2], lanes[1::2]))
        else:
            words = [_format_bitcast(lane, vector.type, u32) for lane in lanes]
        guard = f"if ({self._get_lanes(mask[0])[0]}) " if mask else ""
        for lvalue, indices in self._split_access(pointer, vector.type):
            self.lines.append(f"{guard}{lvalue} = {_build_word_vector([words[i] for i in indices])};")

    def _format_lane(self, node: Node, type: Type, operands: list[list[str]], lane: int) -> str:
        x = [operand[lane % len(operand)] for operand in operands]
        source = (node.operands[0].type if operands else None) or type
        match node.op:
            case Op.ARGUMENT:
                return _format_bitcast(f"word{node.attribute}", i64, type)
            case op if op in _INDEX_EXPRESSIONS:
                return _INDEX_EXPRESSIONS[op]
            case Op.ADD | Op.SUB | Op.MUL | Op.SHL if type.kind == "int":  # signed overflow is undefined in C
                return f"(u{max(32, type.bits)}){x[0]} {_OPERATORS[node.op]} (u{max(32, type.bits)}){x[1]}"
            case op if op in _OPERATORS:
                return f"{x[0]} {_OPERATORS[op]} {x[1]}"
            case op if op in _FUNCTIONS:
                return f"{_FUNCTIONS[op]}({', '.join(x)})"
            case Op.GET | Op.CONVERT:
                return f"({_format_type(type)}){x[0]}"
            case Op.NEG:
                return f"-{x[0]}"
            case Op.SELECT:
                return "{} ? {} : {}".format(*x)
            case Op.BITCAST if source.kind == "bool":
                return " | ".join(f"(u64){operand} << {index}" for index, operand in enumerate(operands[0]))
            case Op.BITCAST if (source.bits, type.bits) == (16, 32):
                return _format_bitcast("pack_pair({}, {})".format(*operands[0][2 * lane :]), u32, type)
            case Op.BITCAST:
                assert source.bits == type.bits
                return _format_bitcast(x[0], source, type)
            case Op.EXTRACT:
                *others, last = operands[0]
                return "".join(f"{x[1]} == {i} ? {operand} : " for i, operand in enumerate(others)) + last
            case Op.LOAD:
                return f"{x[1]} ? {x[0]}[{lane}] : 0" if x[1:] else f"{x[0]}[{lane}]"
            case Op.GATHER:
                assert source.element == type.element, "a GPU gathers only the pointer's element type"
                return f"{x[2]} ? {x[0]}[{x[1]}] : 0" if x[2:] else f"{x[0]}[{x[1]}]"
        raise _build_unsupported_error(node.op)

    def _emit_statement(self, node: Node) -> None:
        operands = list(map(self._get_lanes, node.operands))
        match node.op:
            case Op.SET:
                self.lines += [f"{name} = {value};" for name, value in zip(*operands, strict=True)]
            case Op.STORE if node.attribute == "aligned":
                self._store_aligned(node)
            case Op.STORE:
                for lane, value in enumerate(operands[1]):
                    guard = f"if ({operands[2][lane % len(operands[2])]}) " if operands[2:] else ""
                    self.lines.append(f"{guard}{operands[0][0]}[{lane}] = {value};")
            case Op.IF | Op.LOOP:
                self.lines.append(f"if ({operands[0][0]}) {{" if operands else "for (;;) {")
                self.emit_block(node.body)
                if node.else_body:
                    self.lines.append("} else {")
                    self.emit_block(node.else_body)
                self.lines.append("}")
            case Op.WAIT_FOR_DEPENDENCIES:
                self.lines.append(f"wait_for_dependencies({' ^ '.join(x for (x,) in operands)});")
            case Op.BREAK | Op.BARRIER:
                self.lines.append("break;" if node.op == Op.BREAK else "BARRIER;")
            case Op.PREFETCH | Op.SET_BLOCK_SIZE:
                pass
            case op:
                raise _build_unsupported_error(op)

    def _get_lanes(self, node: Node) -> list[str]:
        if node.op == Op.LITERAL and node.type:
            return [_format_literal(number, node.type) for number in node.attribute]
        return self._lanes[node]
