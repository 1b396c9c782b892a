"""A plan: a network compiled for one set of input shapes."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from besra.devices import Program, Symbol
from besra.graph import Array, Operator, Shape
from besra.runtime.dynamic_subgraph import DynamicSubgraph

ARENA, CONSTANTS, ERROR_FLAGS = "arena", "constants", "error flags"


class Port(NamedTuple):
    """An input or output of a plan."""

    symbol: str
    shape: Shape
    dtype: str
    dynamic_axis: int | None = None
    count_symbol: str | None = None
    """The symbol of the port that holds the dynamic axis's length. `shape` has its capacity."""

    def count_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class BufferView(NamedTuple):
    start: Symbol
    shape: Shape
    dtype: str


class HostCall(NamedTuple):
    """An operator whose NumPy reference runs between two stages."""

    before_stage: int
    layer_index: int
    op: Operator
    operands: list[BufferView | Array | None]
    results: list[BufferView]


class ErrorFlag(NamedTuple):
    """An int64 that is 0 until a kernel, which cannot raise an exception, stores an invalid value in it."""

    context: str
    message: str
    """A format string for the value."""


class LayerInfo(NamedTuple):
    name: str
    operator: str
    shape: Shape
    flops: int


@dataclass(frozen=True)
class Plan:
    """Immutable and free of addresses, so threads can share it and the cache can store it."""

    program: Program
    constants: Array
    arena_bytes: int
    stage_count: int
    is_long_running: bool
    """Whether control must return to Python between stages, so that it can handle Ctrl-C."""
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    count_ports: list[Port]
    layers: list[LayerInfo]
    call_layer_indices: Array
    """For each call of the program, its index in `layers`."""
    error_flags: list[ErrorFlag]
    """The elements of the buffer `ERROR_FLAGS`."""
    host_calls: list[HostCall] = field(default_factory=list)
    dynamic_subgraph: DynamicSubgraph | None = None
    """Computes the network's outputs from `outputs`, if a shape has no bound. It is the last of `layers`."""
