"""A builder of ONNX nodes, and a tracer that records NumPy operations as nodes.

A head's arithmetic is exported by tracing its NumPy reference, so it is written only once.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import TensorProto, helper, numpy_helper

from besra.graph import Array

OPSET = 20

_UFUNCS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "absolute": "Abs",
    "ceil": "Ceil",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "sin": "Sin",
    "cos": "Cos",
    "tanh": "Tanh",
    "minimum": "Min",
    "maximum": "Max",
    "matmul": "MatMul",
}


class ValueInfo(NamedTuple):
    """An input or an output of the model."""

    tensor: str
    dtype: Any
    shape: Sequence[int | str | None]


class OnnxWriter:
    """A call adds a node and returns the name of its output: `writer("Add", x, 1.0)`."""

    def __init__(self, reserved: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._used_names = set(reserved)

    def create_nested(self) -> "OnnxWriter":
        """Return a writer for a subgraph, whose names must differ from all of this graph's."""
        nested = OnnxWriter([])
        nested._used_names = self._used_names
        return nested

    def reserve_name(self, prefix: str) -> str:
        while prefix in self._used_names or not prefix:
            prefix = f"{prefix}_{len(self._used_names)}"
        self._used_names.add(prefix)
        return prefix

    def get_operand_name(self, x: Any) -> str:
        """Return the name of a tensor, "" for None, or the name of a new initializer for any other value."""
        if isinstance(x, TracedArray):
            return x.name
        if x is None or isinstance(x, str):
            return x or ""
        array = np.asarray(x, np.float32 if isinstance(x, float) else None)
        self.initializers.append(numpy_helper.from_array(array, self.reserve_name("constant")))
        return self.initializers[-1].name

    def add_named_node(
        self, op_type: str, inputs: Sequence[Any], outputs: Sequence[str], **attributes: Any
    ) -> None:
        names = list(map(self.get_operand_name, inputs))
        while names and not names[-1]:
            names.pop()
        node_name = self.reserve_name(f"{outputs[0]}/{op_type}")
        self.nodes.append(helper.make_node(op_type, names, outputs, node_name, **attributes))

    def add_node(self, op_type: str, output_count: int, *inputs: Any, **attributes: Any) -> list[str]:
        outputs = [self.reserve_name(op_type.lower()) for _ in range(output_count)]
        self.add_named_node(op_type, inputs, outputs, **attributes)
        return outputs

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        return self.add_node(op_type, 1, *inputs, **attributes)[0]

    def cast(self, x: Any, dtype: Any) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_loop(
        self, iteration_count: Any, condition: Any, state: Sequence[Any], write_body: Callable[..., list[Any]]
    ) -> list[str]:
        """Add a Loop, and return the final values of `state`.

        `write_body` takes the iteration's index and the state, and returns the condition and state for the
        next iteration. It may read any earlier tensor.
        """
        first_node, first_initializer = len(self.nodes), len(self.initializers)
        index, is_running, *inputs = map(self.reserve_name, ["index", "is_running", *["state"] * len(state)])
        outputs = [x if isinstance(x, str) else self("Identity", x) for x in write_body(index, *inputs)]
        scalars = [
            helper.make_tensor_value_info(index, TensorProto.INT64, []),
            helper.make_tensor_value_info(is_running, TensorProto.BOOL, []),
        ]
        body = helper.make_graph(
            self.nodes[first_node:],
            "body",
            [*scalars, *map(helper.make_empty_tensor_value_info, inputs)],
            list(map(helper.make_empty_tensor_value_info, outputs)),
            self.initializers[first_initializer:],
        )
        del self.nodes[first_node:], self.initializers[first_initializer:]
        return self.add_node("Loop", len(state), iteration_count, condition, *state, body=body)

    def trace(self, name: str, shape: Sequence[int], dtype: Any = np.float32) -> Any:
        """A length of 0 in `shape` marks a data-dependent axis."""
        return TracedArray(self, name, np.zeros(shape, dtype))

    def gather_rows(self, x: Any, indices: str) -> Any:
        """Return the rows of the traced or constant `x` at a data-dependent number of `indices`."""
        return self.trace(self("Gather", x, indices), (0, *x.shape[1:]), x.dtype)


class TracedArray(NDArrayOperatorsMixin):
    """A tensor of the ONNX graph. Each operation also runs on `sample`, to infer the result's shape."""

    def __init__(self, writer: OnnxWriter, name: str, sample: Array) -> None:
        self._writer, self.name, self.sample = writer, name, sample
        self.shape, self.ndim, self.dtype = sample.shape, sample.ndim, sample.dtype

    def _record(self, sample: Array, op_type: str, *inputs: Any, **attributes: Any) -> "TracedArray":
        return TracedArray(self._writer, self._writer(op_type, *inputs, **attributes), sample)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> "TracedArray":
        operands = [x if isinstance(x, TracedArray) else np.asarray(x, self.dtype) for x in inputs]
        with np.errstate(all="ignore"):
            sample = ufunc(*map(_get_sample, operands))
        if ufunc is np.fmax:  # ONNX's Max propagates NaN
            return self._record(sample, "Where", self._writer("Greater", *operands), *operands)
        return self._record(sample, _UFUNCS[ufunc.__name__], *operands)

    def __array_function__(self, function: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        if function is np.take:
            source, indices, axis = arguments
            sample = np.take(_get_sample(source), _get_sample(indices), axis)
            return self._record(sample, "Gather", source, indices, axis=axis)
        parts, axis = arguments[0], keywords.get("axis", 0)
        if function is np.split:
            ranges = pairwise([None, *arguments[1], None])
            return [self[(*[slice(None)] * axis, slice(*bounds))] for bounds in ranges]
        if function is np.stack:
            function, parts = np.concatenate, [x[(*[slice(None)] * axis, None)] for x in parts]
        axis = {np.vstack: 0, np.hstack: 1, np.concatenate: axis}[function]
        return self._record(np.concatenate(list(map(_get_sample, parts)), axis), "Concat", *parts, axis=axis)

    def __getitem__(self, index: Any) -> "TracedArray":
        parts = [x for x in (index if isinstance(index, tuple) else [index]) if x is not None]
        if ... in parts:
            position = parts.index(...)
            parts[position : position + 1] = [slice(None)] * (self.ndim + 1 - len(parts))
        x = self
        for axis, part in enumerate(parts):
            if part != slice(None):
                x = np.take(x, np.atleast_1d(np.arange(self.shape[axis])[part]), axis)  # type: ignore[call-overload]
        return x.reshape(self.sample[index].shape)

    def __iter__(self) -> Iterator["TracedArray"]:
        return (self[index] for index in range(self.shape[0]))

    def astype(self, dtype: Any) -> "TracedArray":
        return TracedArray(self._writer, self._writer.cast(self, dtype), self.sample.astype(dtype))

    def reshape(self, *shape: Any) -> "TracedArray":
        sample = self.sample.reshape(*shape)
        if sample.shape == self.shape:
            return self
        return self._record(sample, "Reshape", self, np.array([n or -1 for n in sample.shape], np.int64))

    def transpose(self, *axes: int) -> "TracedArray":
        return self._record(self.sample.transpose(*axes), "Transpose", self, perm=axes)

    def max(self, axis: Any, keepdims: bool = False) -> "TracedArray":
        sample = self.sample.max(axis, keepdims=keepdims)
        return self._record(sample, "ReduceMax", self, np.ravel(axis), keepdims=int(keepdims))

    def sum(self, axis: Any, keepdims: bool = False) -> "TracedArray":
        sample = self.sample.sum(axis, keepdims=keepdims)
        return self._record(sample, "ReduceSum", self, np.ravel(axis), keepdims=int(keepdims))

    def argmax(self, axis: int) -> "TracedArray":
        return self._record(self.sample.argmax(axis), "ArgMax", self, axis=axis, keepdims=0)

    def clip(self: Any, low: Any, high: Any) -> Any:
        return np.minimum(np.maximum(self, low), high)


def _get_sample(x: Any) -> Any:
    return x.sample if isinstance(x, TracedArray) else x
