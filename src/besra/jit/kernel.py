"""The `kernel` decorator, kernel specializations and calls.

A parameter annotated with `Int`, `Float`, `F32Ptr` and so on is a run-time argument. Any other is a
compile-time constant, and selects a specialization of the kernel. A dataclass may have fields of both kinds,
which is how a kernel takes a pluggable component such as an epilogue.
"""

import dataclasses
import struct
from collections.abc import Callable, Hashable, Iterator
from functools import cache, wraps
from itertools import count
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeAlias, get_args, get_type_hints

from besra.jit.control import emit_into
from besra.jit.ir import Node, Op, Type, f32, f64, i32, i64, u8
from besra.jit.values import Pointer, Value, emit

# The caller passes a number or an address for each of these, and the kernel sees a `Value` or a `Pointer`.
Int: TypeAlias = Annotated[Any, i64]
Float: TypeAlias = Annotated[Any, f32]
F64Ptr: TypeAlias = Annotated[Any, f64.pointer_type]
F32Ptr: TypeAlias = Annotated[Any, f32.pointer_type]
U8Ptr: TypeAlias = Annotated[Any, u8.pointer_type]
I32Ptr: TypeAlias = Annotated[Any, i32.pointer_type]
I64Ptr: TypeAlias = Annotated[Any, i64.pointer_type]

Parameters = ParamSpec("Parameters")
_SCALAR_TYPES = {int, bool, str, type(None)}


class KernelSpecialization(NamedTuple):
    """A kernel function with the compile-time arguments that determine its code."""

    function: Callable[..., None]
    arguments: tuple[tuple[str, Hashable], ...]

    def trace(self) -> list[Node]:
        body: list[Node] = []
        indices = count()
        with emit_into(body):
            self.function(**{name: _trace_argument(argument, indices) for name, argument in self.arguments})
        return body


class Call(NamedTuple):
    specialization: KernelSpecialization
    arguments: list[Any]
    """The run-time arguments: 64-bit integers, or references that are resolved to addresses later."""
    skip_if_equal: tuple[Any, Any] = (0, 0)
    """The addresses of two int32 values. The CPU skips the call if the values are equal."""
    block_count: int = 0
    """The grid size on a GPU. With 0, the grid fills the device."""
    dependencies: tuple[int, ...] | None = None
    """On a GPU, the indices of the calls that it must wait for. None means the previous call."""


def kernel(function: Callable[Parameters, None]) -> Callable[Parameters, Call]:
    """Decorate `function` as a kernel. Calling the result runs nothing, and returns a `Call` for a device."""
    names = list(_get_placeholders(function))
    # A plan may have thousands of calls to one specialization.
    interned: dict[KernelSpecialization, KernelSpecialization] = {}

    @wraps(function)
    def build_call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Call:
        runtime_arguments: list[Any] = []
        arguments = dict(zip(names, args, strict=False)) | kwargs
        specialization = KernelSpecialization(function, _split_fields(function, arguments, runtime_arguments))
        return Call(interned.setdefault(specialization, specialization), runtime_arguments)

    return build_call


@dataclasses.dataclass(frozen=True, eq=False)
class _Placeholder:
    """Stands for a run-time argument. Each parameter has one instance, which is hashed by identity."""

    type: Type


class _DataclassKey(NamedTuple):
    cls: type
    fields: tuple[tuple[str, Hashable], ...]


class _SequenceKey(NamedTuple):
    items: tuple[Hashable, ...]


@cache
def _get_placeholders(owner: Any) -> dict[str, _Placeholder | None]:
    hints = get_type_hints(owner, include_extras=True)
    names = [f.name for f in dataclasses.fields(owner)] if isinstance(owner, type) else list(hints)
    return {name: _parse_type_hint(hints[name]) for name in names if name != "return"}


def _parse_type_hint(hint: Any) -> _Placeholder | None:
    """Return the placeholder if `hint` is a run-time type such as `Int` or `Int | None`."""
    annotated = [x for x in (hint, *get_args(hint)) if hasattr(x, "__metadata__")]
    return _Placeholder(annotated[0].__metadata__[0]) if annotated else None


def _split_fields(owner: Any, values: dict[str, Any], output: list[Any]) -> tuple[tuple[str, Hashable], ...]:
    """Append the run-time parts of `values` to `output`, and return the compile-time remainder."""
    keys: list[tuple[str, Hashable]] = []
    for name, placeholder in _get_placeholders(owner).items():
        if name not in values:
            continue
        if (value := values[name]) is not None and placeholder:
            if placeholder.type == f32 and isinstance(value, float | int):  # passed as its float32 bits
                (value,) = struct.unpack("=I", struct.pack("=f", value))
            output.append(value)
            keys.append((name, placeholder))
        else:
            keys.append((name, value if type(value) in _SCALAR_TYPES else _split_argument(value, output)))
    return tuple(keys)


def _split_argument(argument: Any, output: list[Any]) -> Hashable:
    if hasattr(argument, "__dataclass_fields__"):
        return _DataclassKey(type(argument), _split_fields(type(argument), vars(argument), output))
    if type(argument) in (list, tuple):
        return _SequenceKey(tuple([_split_argument(item, output) for item in argument]))
    return argument


def _trace_argument(argument: Hashable, indices: Iterator[int]) -> Any:
    """Invert `_split_fields`, with a symbolic value for each placeholder."""
    match argument:
        case _Placeholder(type):
            return (Pointer if type.is_pointer else Value)(emit(Op.ARGUMENT, type, attribute=next(indices)))
        case _DataclassKey(cls, fields):
            return cls(**{name: _trace_argument(field, indices) for name, field in fields})
        case _SequenceKey(items):
            return tuple(_trace_argument(item, indices) for item in items)
    return argument
