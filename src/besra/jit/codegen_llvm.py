"""Generates LLVM IR for a traced kernel: `void NAME(i64* arguments)`.

Intrinsics have LLVM 20's signatures. Later versions changed some, but auto-upgrade these when parsing.
"""

import struct
from functools import cache
from itertools import count
from typing import Literal

import numpy as np

from besra.jit.control import emit_into
from besra.jit.ir import Node, Op, Type, i32
from besra.jit.values import Value

Architecture = Literal["x86", "arm", "other"]

_BINARY_OPCODES = {  # for float, signed and unsigned operands
    Op.ADD: ("fadd", "add", "add"),
    Op.SUB: ("fsub", "sub", "sub"),
    Op.MUL: ("fmul", "mul", "mul"),
    Op.DIV: ("fdiv", "sdiv", "udiv"),
    Op.REM: ("", "srem", "urem"),
    Op.SHL: ("", "shl", "shl"),
    Op.SHR: ("", "ashr", "lshr"),
    Op.AND: ("", "and", "and"),
    Op.OR: ("", "or", "or"),
    Op.XOR: ("", "xor", "xor"),
    Op.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Op.NE: ("fcmp une", "icmp ne", "icmp ne"),
    **{op: (f"fcmp o{op}", f"icmp s{op}", f"icmp u{op}") for op in (Op.LT, Op.LE, Op.GT, Op.GE)},
}
_FLOAT_INTRINSICS = {Op.FMULADD, Op.FABS, Op.SQRT, Op.FLOOR, Op.CEIL, Op.RINT}  # named as in LLVM
_BYTE_SHUFFLES = {
    ("x86", 16): "x86.ssse3.pshuf.b.128",
    ("x86", 32): "x86.avx2.pshuf.b",
    ("x86", 64): "x86.avx512.pshuf.b.512",
    ("arm", 16): "aarch64.neon.tbl1.v16i8",
}
_HIGH_MULTIPLIES = {4: "x86.sse2.pmulh.w", 8: "x86.avx2.pmulh.w", 16: "x86.avx512.pmulh.w.512"}
_UNMASKED = "<16 x float> poison", "i16 -1"
_AVX512_INTRINSICS = {  # each name, and its trailing operands: 9 rounds down, and 4 as the thread's mode says
    Op.FRACTION: ("x86.avx512.mask.reduce.ps.512", "i32 9", *_UNMASKED, "i32 4"),
    Op.SCALE_BY_POWER: ("x86.avx512.mask.scalef.ps.512", *_UNMASKED, "i32 4"),
    Op.APPROXIMATE_RECIPROCAL: ("x86.avx512.rcp14.ps.512", *_UNMASKED),
}
_PAIR_PRODUCTS = {
    4: ("x86.ssse3.pmadd.ub.sw.128", "x86.sse2.pmadd.wd"),
    8: ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    16: ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
}
_UNALIGNED = "i32 1"
_X86_FLUSH_BITS = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero bits
_ARM_FLUSH_BITS = 1 << 24  # FPCR's flush-to-zero bit


def generate_llvm_ir(name: str, body: list[Node], architecture: Architecture) -> str:
    generator = _LlvmGenerator(architecture)
    generator.emit_block(body)
    # With a frame pointer, LLVM aligns the stack, so that no spilled vector straddles two cache lines.
    attributes = 'nounwind "no-builtins" "frame-pointer"="all"'
    attributes += ' "min-legal-vector-width"="512" "prefer-vector-width"="512"'
    header = f"define void @{name}(ptr noalias readonly %arguments) {attributes} {{"
    lines = [header, *generator.allocas, *generator.lines, "ret void", "}", *sorted(generator.declarations)]
    return "\n".join(lines)


@cache
def _format_type(type: Type | None) -> str:
    if type is None or type.is_pointer:
        return "ptr" if type else "void"
    element = {16: "half", 32: "float", 64: "double"}[type.bits] if type.kind == "float" else f"i{type.bits}"
    return element if type.lanes == 1 else f"<{type.lanes} x {element}>"


def _mangle_type(type: Type) -> str:
    return f"v{type.lanes}" * (type.lanes > 1) + ("f" if type.kind == "float" else "i") + str(type.bits)


def _format_number(number: float, type: Type) -> str:
    if type.kind == "float":
        return _format_float(float(number).hex(), type.bits)  # as a cache key, -0.0 would equal 0.0
    return str(int(number) % 2**type.bits)


@cache
def _format_float(number_hex: str, bits: int) -> str:
    """LLVM requires the bits of a double that a float of `bits` represents exactly."""
    with np.errstate(over="ignore"):
        return "0x" + struct.pack(">d", np.dtype(f"f{bits // 8}").type(float.fromhex(number_hex))).hex()


def _format_literal(lanes: tuple[float, ...], type: Type) -> str:
    element, numbers = _format_type(type.element), (_format_number(lane, type) for lane in lanes)
    if len(set(lanes)) > 1:
        return "<" + ", ".join(f"{element} {number}" for number in numbers) + ">"
    return next(numbers) if type.lanes == 1 else f"splat ({element} {next(numbers)})"


def _select_cast_opcode(source: Type, target: Type) -> str:
    if source.kind == target.kind == "float":
        return "fpext" if target.bits > source.bits else "fptrunc"
    if source.kind == "float":
        return "fptosi" if target.kind == "int" else "fptoui"
    if target.kind == "float":
        return "sitofp" if source.kind == "int" else "uitofp"
    if target.bits > source.bits:
        return "sext" if source.kind == "int" else "zext"
    return "trunc" if target.bits < source.bits else "bitcast"


class _LlvmGenerator:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._names: dict[Node, str] = {}
        self._ids = count()
        self._loop_exits: list[str] = []

    def emit_block(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.type:
                self._names[node] = self._emit_expression(node, node.type)
            else:
                self._emit_statement(node)

    def _emit_expression(self, node: Node, type: Type) -> str:
        """Emit the instructions that compute `node`, and return the name of the result."""
        result, operands = _format_type(type), list(map(self._format_operand, node.operands))
        source = (node.operands[0].type if node.operands else None) or type
        alignment = f"align {max(1, type.bits // 8)}"
        match node.op:
            case op if op in _BINARY_OPCODES:
                opcode = _BINARY_OPCODES[op][{"float": 0, "int": 1}.get(source.kind, 2)]
                return self._define(f"{opcode} {operands[0]}, {self._get_name(node.operands[1])}")
            case op if op in _FLOAT_INTRINSICS:
                return self._emit_call(result, f"{op}.{_mangle_type(type)}", *operands)
            case Op.ARGUMENT:
                pointer = self._define(f"getelementptr i64, ptr %arguments, i64 {node.attribute}")
                return self._define(f"load {result}, ptr {pointer}")
            case Op.VARIABLE:
                return self._allocate_slot(result)
            case Op.GET:
                return self._define(f"load {result}, ptr {self._get_name(node.operands[0])}")
            case Op.GLOBAL_INDEX | Op.GLOBAL_SIZE:
                return str(int(node.op == Op.GLOBAL_SIZE))
            case Op.POINTER_CAST:
                return self._get_name(node.operands[0])
            case Op.NEG:
                return self._define(f"fneg {operands[0]}")
            case Op.SELECT:
                return self._define(f"select {', '.join(operands)}")
            case Op.CONVERT:
                return self._define(f"{_select_cast_opcode(source, type)} {operands[0]} to {result}")
            case Op.FROM_HALF | Op.TO_HALF:
                with emit_into(expansion := list[Node]()):
                    converted = node.attribute(Value(node.operands[0]))
                self.emit_block(expansion)
                return self._get_name(converted.node)
            case Op.BITCAST:
                return self._define(f"bitcast {operands[0]} to {result}")
            case Op.INT_TO_POINTER:
                return self._define(f"inttoptr {operands[0]} to ptr")
            case Op.EXTRACT:
                return self._define(f"extractelement {operands[0]}, {operands[1]}")
            case Op.SPLAT:
                first = self._define(f"insertelement {result} poison, {operands[0]}, i32 0")
                zeros = f"<{type.lanes} x i32> zeroinitializer"
                return self._define(f"shufflevector {result} {first}, {result} poison, {zeros}")
            case Op.BUILD_VECTOR:
                return self._build_vector(result, operands)
            case Op.SHUFFLE:
                mask = f"<{type.lanes} x i32> {_format_literal(node.attribute, i32.vector(type.lanes))}"
                return self._define(f"shufflevector {operands[0]}, {operands[1]}, {mask}")
            case Op.OFFSET:
                return self._offset_pointer(type, operands)
            case Op.LOAD if len(operands) == 1:
                return self._define(f"load {result}, {operands[0]}, {alignment}")
            case Op.LOAD:
                return self._emit_masked_load(f"load.{_mangle_type(type)}.p0", type, *operands)
            case Op.GATHER:
                pointers = self._offset_pointer(source, operands)
                mask = operands[2] if operands[2:] else f"<{type.lanes} x i1> splat (i1 1)"
                name = f"gather.{_mangle_type(type)}.v{type.lanes}p0"
                return self._emit_masked_load(name, type, f"<{type.lanes} x ptr> {pointers}", mask)
            case Op.SHUFFLE_BYTES if self.architecture != "other":
                return self._emit_call(result, _BYTE_SHUFFLES[self.architecture, type.lanes], *operands)
            case Op.SHUFFLE_BYTES:
                indices = [self._define(f"extractelement {operands[1]}, i32 {i}") for i in range(type.lanes)]
                selected = [self._define(f"extractelement {operands[0]}, i8 {index}") for index in indices]
                vector = self._build_vector(result, [f"i8 {byte}" for byte in selected])
                is_zero = f"<{type.lanes} x i1> " + self._define(f"icmp slt {operands[1]}, zeroinitializer")
                return self._define(f"select {is_zero}, {result} zeroinitializer, {result} {vector}")
            case Op.MULTIPLY_HIGH if self.architecture == "x86":
                words = f"<{2 * type.lanes} x i16>"
                factors = [f"{words} {self._define(f'bitcast {x} to {words}')}" for x in operands]
                product = self._emit_call(words, _HIGH_MULTIPLIES[type.lanes], *factors)
                return self._define(f"bitcast {words} {product} to {result}")
            case Op.MULTIPLY_HIGH:
                product = self._define(f"mul {operands[0]}, {self._get_name(node.operands[1])}")
                return self._define(f"lshr {result} {product}, splat (i32 16)")
            case Op.DOT_INT8 if self.architecture == "arm":
                return self._emit_call(result, "aarch64.neon.sdot.v4i32.v16i8", *operands)
            case Op.DOT_INT8 if len(operands) == 2:
                words, (multiply, widen) = f"<{2 * type.lanes} x i16>", _PAIR_PRODUCTS[type.lanes]
                sums = self._emit_call(words, multiply, *operands)
                return self._emit_call(result, widen, f"{words} {sums}", f"{words} splat (i16 1)")
            case Op.DOT_INT8:
                accumulator, *factors = operands
                quads = [f"{result} {self._define(f'bitcast {x} to {result}')}" for x in factors]
                return self._emit_call(result, f"x86.avx512.vpdpbusd.{32 * type.lanes}", accumulator, *quads)
            case op if op in _AVX512_INTRINSICS:
                name, *immediates = _AVX512_INTRINSICS[op]
                return self._emit_call(result, name, *operands, *immediates)
            case Op.LOAD_ACQUIRE:
                return self._define(f"load atomic {result}, {operands[0]} acquire, {alignment}")
            case Op.ATOMIC_EXCHANGE:
                return self._define(f"atomicrmw xchg {operands[0]}, {operands[1]} acq_rel")
            case Op.FLUSH_DENORMALS:
                return self._flush_denormals(operands[0])
            case Op.READ_CYCLE_COUNTER:
                return self._emit_call(result, "readcyclecounter")
            case Op.CTTZ:
                return self._emit_call(result, f"cttz.{_mangle_type(type)}", operands[0], "i1 0")
        raise NotImplementedError(f"the LLVM code generator does not support the IR operation {node.op!r}")

    def _emit_statement(self, node: Node) -> None:
        operands = list(map(self._format_operand, node.operands))
        type = node.operands[1].type if node.operands[1:] else None  # of the value to store
        match node.op:
            case Op.SET:
                self.lines.append(f"store {operands[1]}, ptr {self._get_name(node.operands[0])}")
            case Op.STORE if type and len(operands) == 3:
                pointer, value, mask = operands
                intrinsic = f"masked.store.{_mangle_type(type)}.p0"
                self._emit_call("void", intrinsic, value, pointer, _UNALIGNED, mask)
            case Op.STORE if type:
                self.lines.append(f"store {operands[1]}, {operands[0]}, align {type.bits // 8}")
            case Op.STORE_RELEASE if type:
                alignment = f"align {type.bits // 8}"
                self.lines.append(f"store atomic {operands[1]}, {operands[0]} release, {alignment}")
            case Op.CALL:
                function = self._define(f"inttoptr {operands[0]} to ptr")
                self.lines.append(f"call void {function}({operands[1]})")
            case Op.PREFETCH:
                self._emit_call("void", "prefetch.p0", operands[0], "i32 0", f"i32 {node.attribute}", "i32 1")
            case Op.PAUSE if self.architecture == "x86":
                self._emit_call("void", "x86.sse2.pause")
            case Op.PAUSE if self.architecture == "arm":
                self._emit_call("void", "aarch64.isb", "i32 15")  # `yield` is a no-op on most cores
            case Op.PAUSE:
                pass
            case Op.SET_FLOAT_MODE:
                self._set_float_mode(self._get_name(node.operands[0]))
            case Op.IF:
                then, else_, end = self._create_labels(3)
                self.lines += [f"br {operands[0]}, label %{then}, label %{else_}", f"{then}:"]
                self.emit_block(node.body)
                self.lines += [f"br label %{end}", f"{else_}:"]
                self.emit_block(node.else_body)
                self.lines += [f"br label %{end}", f"{end}:"]
            case Op.LOOP:
                header, end = self._create_labels(2)
                self.lines += [f"br label %{header}", f"{header}:"]
                self._loop_exits.append(end)
                self.emit_block(node.body)
                self.lines += [f"br label %{header}", f"{self._loop_exits.pop()}:"]
            case Op.BREAK:
                self.lines += [f"br label %{self._loop_exits[-1]}", f"{self._create_labels(1)[0]}:"]
            case op:
                raise NotImplementedError(f"the LLVM code generator does not support the IR operation {op!r}")

    def _offset_pointer(self, type: Type, operands: list[str]) -> str:
        return self._define(f"getelementptr {_format_type(type.element)}, {operands[0]}, {operands[1]}")

    def _emit_masked_load(self, intrinsic: str, type: Type, pointer: str, mask: str) -> str:
        zeros = f"{_format_type(type)} zeroinitializer"
        return self._emit_call(_format_type(type), f"masked.{intrinsic}", pointer, _UNALIGNED, mask, zeros)

    def _build_vector(self, result: str, scalars: list[str]) -> str:
        vector = "poison"
        for lane, scalar in enumerate(scalars):
            vector = self._define(f"insertelement {result} {vector}, {scalar}, i32 {lane}")
        return vector

    def _flush_denormals(self, enable: str) -> str:
        mode = self._get_float_mode()
        bits = _X86_FLUSH_BITS if self.architecture == "x86" else _ARM_FLUSH_BITS
        flush_bits = self._define(f"select {enable}, i64 {bits}, i64 0")
        self._set_float_mode(self._define(f"or i64 {mode}, {flush_bits}"))
        return mode

    def _get_float_mode(self) -> str:
        if self.architecture == "x86":
            pointer = self._allocate_slot("i32")
            self._emit_call("void", "x86.sse.stmxcsr", f"ptr {pointer}")
            mxcsr = self._define(f"load i32, ptr {pointer}")
            return self._define(f"zext i32 {mxcsr} to i64")
        return self._emit_call("i64", "aarch64.get.fpcr") if self.architecture == "arm" else "0"

    def _set_float_mode(self, mode: str) -> None:
        if self.architecture == "x86":
            pointer = self._allocate_slot("i32")
            mxcsr = self._define(f"trunc i64 {mode} to i32")
            self.lines.append(f"store i32 {mxcsr}, ptr {pointer}")
            self._emit_call("void", "x86.sse.ldmxcsr", f"ptr {pointer}")
        elif self.architecture == "arm":
            self._emit_call("void", "aarch64.set.fpcr", f"i64 {mode}")

    def _emit_call(self, result: str, intrinsic: str, *operands: str) -> str:
        types = [x[: x.index(">") + 1] if x.startswith("<") else x.split()[0] for x in operands]
        self.declarations.add(f"declare {result} @llvm.{intrinsic}({', '.join(types)})")
        text = f"call {result} @llvm.{intrinsic}({', '.join(operands)})"
        if result != "void":
            return self._define(text)
        self.lines.append(text)
        return ""

    def _define(self, text: str) -> str:
        name = f"%v{next(self._ids)}"
        self.lines.append(f"{name} = {text}")
        return name

    def _allocate_slot(self, type: str) -> str:
        name = f"%v{next(self._ids)}"
        self.allocas.append(f"{name} = alloca {type}")
        return name

    def _create_labels(self, label_count: int) -> list[str]:
        return [f"b{next(self._ids)}" for _ in range(label_count)]

    def _get_name(self, node: Node) -> str:
        if node.type and node.op == Op.LITERAL:
            return _format_literal(node.attribute, node.type)
        return self._names[node]

    def _format_operand(self, node: Node) -> str:
        return f"{_format_type(node.type)} {self._get_name(node)}"
