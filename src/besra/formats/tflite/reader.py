"""Connects a TFLite file's operators into a graph.

Graph operators take floats. A quantized tensor is written by QuantizeLinear and read through
DequantizeLinear (QDQ), so the results equal those of integer arithmetic except at rounding ties.
"""

import json
from collections import defaultdict
from typing import Any

import numpy as np

from besra.errors import error_context, require
from besra.formats.diagnostics import reject_unsupported
from besra.formats.tf_operators.translation import TfBuilder, TfTensor
from besra.formats.tflite.enums import OPERATOR_NAMES
from besra.formats.tflite.flatbuffer import DAMAGED, FlatBufferTable, get_item, guard_access, parse_flexbuffer
from besra.formats.tflite.metadata import read_recipe, read_ultralytics_metadata
from besra.formats.tflite.operators import ACTIVATIONS, BUILTINS, POST_PROCESS, add_post_process
from besra.formats.tflite.tensors import TfliteTensor
from besra.graph import Graph, custom
from besra.graph import operators as ops
from besra.support.files import LoadedFile


class TfliteOperator:
    def __init__(
        self, table: FlatBufferTable, codes: list[FlatBufferTable], tensors: list[TfliteTensor]
    ) -> None:
        code = get_item(codes, table.get_scalar(0, "I"))
        # The deprecated 8-bit field saturates at 127.
        number = max(code.get_scalar(0, "b"), code.get_scalar(3, "i"))
        name = OPERATOR_NAMES.get(number, f"number {number}")
        self.builtin = BUILTINS.get(name)
        self.type = name if self.builtin else code.get_string(1) or name
        self.inputs = [get_item(tensors, index) if index >= 0 else None for index in table.get_vector(1, "i")]
        while self.inputs and not self.inputs[-1]:
            self.inputs.pop()
        self.outputs = [get_item(tensors, index) for index in table.get_vector(2, "i")]
        self.name = self.outputs[0].name if self.outputs else self.type
        self._table = table

    @property
    def is_supported(self) -> bool:
        return bool(self.builtin) or self.type == POST_PROCESS or custom.is_registered(self.type)

    def read_options(self) -> dict[str, Any]:
        if self.builtin:
            return self.builtin.read_options(self._table.get_table(4))
        packed = self._table.get_vector(5, "B").tobytes()
        return parse_flexbuffer(packed) if packed else {}

    def infer_options(self) -> dict[str, Any]:
        """Return the options that the file specifies only through tensor shapes and types."""
        shapes = [x.shape or (0,) for x in self.inputs if x]
        if self.type in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            return {"in_channels": get_item(shapes, 0)[-1]}
        if self.type == "RESHAPE":
            return {"batch_size": get_item(shapes, 0)[0]}
        if self.type in ("ARG_MAX", "TOPK_V2"):
            return {"index_type": get_item(self.outputs, int(self.type == "TOPK_V2")).dtype}
        if self.type == "SELECT" and self.inputs and self.inputs[0] and len(self.inputs[0].shape) == 1:
            return {"row_rank": len(get_item(shapes, 1)) - 1}
        if self.type in ("CAST", "DEQUANTIZE", "SHAPE"):
            return {"out_type" if self.type == "SHAPE" else "DstT": get_item(self.outputs, 0).dtype}
        return {"score_count": get_item(shapes, 1)[-1]} if self.type == POST_PROCESS else {}

    def __str__(self) -> str:
        return f"{self.type} {self.name!r}"


def read_graph(file: LoadedFile) -> Graph:
    """Read the first subgraph. Its inputs, outputs and `names` have the file's layout and types."""
    with error_context(file):
        require(file.content[4:8] == b"TFL3", "the file is not a TFLite model; download or export it again")
        model = FlatBufferTable(file.content)
        buffers = [_read_buffer(table, file) for table in model.get_tables(4)] or [memoryview(b"")]
        subgraph, codes = get_item(model.get_tables(2), 0), model.get_tables(1)
        tensors = [TfliteTensor(table, index, buffers) for index, table in enumerate(subgraph.get_tables(0))]
        inputs = [get_item(tensors, index) for index in subgraph.get_vector(1, "i")]
        outputs = [get_item(tensors, index) for index in subgraph.get_vector(2, "i")]
        operators = [TfliteOperator(table, codes, tensors) for table in subgraph.get_tables(3)]
        _check_supported(tensors, operators)

        graph = Graph(str(file), {"layout": "NHWC"})
        importer = SubgraphImporter(TfBuilder(graph))
        for tensor in inputs:
            importer.add_input(tensor)
        for operator in operators:
            with error_context(operator):
                importer.add_operator(operator)
        for tensor in outputs:
            importer.get_value(tensor)
            graph.output(tensor.name, graph.get_pin(tensor.name))

        metadata = {x.get_string(0): get_item(buffers, x.get_scalar(1, "I")) for x in model.get_tables(6)}
        nms_options = next((x.read_options() for x in operators if x.type == POST_PROCESS), None)
        recipe = read_recipe(file, metadata, get_item(inputs, 0), nms_options)
        if ultralytics_metadata := read_ultralytics_metadata(file):
            recipe.pop("labels", None)  # older exports declare their metadata as a label file
        graph.metadata |= ultralytics_metadata | {"recipe": json.dumps(recipe)}
    return graph


def _read_buffer(table: FlatBufferTable, file: LoadedFile) -> memoryview:
    """Return a buffer's bytes. Large models store them after the FlatBuffer."""
    start, size = table.get_scalar(1, "Q"), table.get_scalar(2, "Q")
    with guard_access():
        content = np.frombuffer(file.content, "B", size, start) if start > 1 else table.get_vector(0, "B")
    return content.data  # no copy, since any number of buffers may alias the same bytes


def _check_supported(tensors: list[TfliteTensor], operators: list[TfliteOperator]) -> None:
    unsupported = defaultdict(list)
    for operator in operators:
        if not operator.is_supported:
            unsupported[f"operator {operator.type}"].append(operator.name)
    for tensor in tensors:
        if tensor.unsupported_feature:
            unsupported[tensor.unsupported_feature].append(tensor.name)
    reject_unsupported(unsupported, "Export the model without them, for the CPU, or register a custom layer.")


def _add_quantization(
    op_class: type[ops.Quantisation], builder: TfBuilder, x: TfTensor, tensor: TfliteTensor
) -> TfTensor:
    if not (params := tensor.quantization):
        return x
    op = op_class(axis=x.map_axis(params.axis))
    return x.with_pin(builder.add_aux(op, x.pin, *params.get_operands(tensor.dtype)))


class SubgraphImporter:
    """Adds a subgraph's operators to the graph, and tracks the dequantized value of each tensor."""

    def __init__(self, builder: TfBuilder) -> None:
        self._builder = builder
        self._values: dict[TfliteTensor, TfTensor] = {}

    def get_value(self, tensor: TfliteTensor) -> TfTensor:
        if tensor not in self._values:
            require(tensor.is_constant, f"tensor {tensor.name!r} has no producer; export the model again")
            self._store_value(tensor, self._builder.add_constant(tensor.read_data()))
        return self._values[tensor]

    def add_input(self, tensor: TfliteTensor) -> None:
        builder = self._builder.with_name(tensor.name)
        self._store_value(tensor, builder.add_input(tensor.declared_shape, tensor.dtype))

    def add_operator(self, operator: TfliteOperator) -> None:
        builder = self._builder.with_name(operator.name)
        options = operator.read_options()
        inputs = [self.get_value(tensor) for tensor in operator.inputs if tensor]
        require(all(operator.inputs), "a required input is missing; export the model again")
        activation = options.pop("activation", 0) if operator.builtin else 0
        require(activation in (0, *ACTIVATIONS), f"fused activation number {activation} is unsupported")
        if custom.is_registered(operator.type):
            results = builder.add_custom(operator.type, inputs, options, len(operator.outputs))
        else:
            translate = operator.builtin.translate if operator.builtin else add_post_process
            results = builder.run_translator(translate, inputs, options | operator.infer_options())
        require(len(results) == len(operator.outputs), DAMAGED)
        for tensor, y in zip(operator.outputs, results, strict=True):
            if activation:
                y = y.with_pin(builder.add_aux(ACTIVATIONS[activation], y.pin))
            self._store_value(tensor, _add_quantization(ops.QuantizeLinear, builder, y, tensor))
            sources = {x.quantization for x in operator.inputs if x} - {None}
            if isinstance(y.pin.op, ops.Movement) and sources == {tensor.quantization}:
                self._values[tensor] = y  # already rounded with the same quantization

    def _store_value(self, tensor: TfliteTensor, stored: TfTensor) -> None:
        builder = self._builder.with_name(tensor.name)
        builder.register_name(tensor.name, stored)
        self._values[tensor] = _add_quantization(ops.DequantizeLinear, builder, stored, tensor)
