"""Small TFLite files, written with LiteRT's own schema classes, and LiteRT as their oracle."""

import io
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers


class TfliteModelBuilder:
    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.root = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()], metadata=[])

    def add_tensor(self, shape=(), dtype="float32", scale=None, zero_point=0, axis=0, **fields):
        """Add a tensor and return its index. LiteRT infers most shapes."""
        tensor_type, index = getattr(schema.TensorType, np.dtype(dtype).name.upper()), len(self.graph.tensors)
        if scale is not None:
            fields["quantization"] = schema.QuantizationParametersT(
                scale=np.float32(scale).ravel(),
                zeroPoint=np.full(np.size(scale), zero_point),
                quantizedDimension=axis,
            )
        self.graph.tensors.append(schema.TensorT(list(shape), tensor_type, name=f"t{index}", **fields))
        return index

    def add_input(self, *args, **fields):
        self.graph.inputs.append(self.add_tensor(*args, **fields))
        return self.graph.inputs[-1]

    def add_constant(self, value, shape=None, **fields):
        value = np.int32(value) if isinstance(value, list) else value
        return self.add_tensor(
            shape or value.shape, value.dtype, buffer=self._add_buffer(value.tobytes()), **fields
        )

    def add_operator(self, name, inputs, outputs=None, options=None, custom=None):
        """Add an operator, whose outputs become the model's. Inputs are tensor indices or constants."""
        number = schema.BuiltinOperator.CUSTOM if custom else getattr(schema.BuiltinOperator, name)
        version = 2 if name == "BROADCAST_TO" else 1  # LiteRT has removed version 1
        self.root.operatorCodes.append(
            schema.OperatorCodeT(min(number, 127), custom and name, version, number)
        )
        indices = [x if isinstance(x, int) else self.add_constant(x) for x in inputs]
        self.graph.outputs = outputs or [self.add_tensor()]
        operator = schema.OperatorT(len(self.root.operatorCodes) - 1, indices, self.graph.outputs)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
            operator.builtinOptions = options
        operator.customOptions = custom and list(flexbuffers.Dumps(custom))
        self.graph.operators.append(operator)
        return self.graph.outputs[0]

    def add_metadata(self, mean, std):
        """Add metadata: an RGB input with this normalization, and an output with labels.txt."""
        builder = flatbuffers.Builder()

        def build_table(fields):
            builder.StartObject(8)
            for number, value in fields.items():
                if isinstance(value, np.uint8):
                    builder.PrependUint8Slot(number, int(value), 0)
                else:
                    builder.PrependUOffsetTRelativeSlot(number, value, 0)
            return builder.EndObject()

        def build_single_vector(fields):
            offset = build_table(fields)
            builder.StartVector(4, 1, 4)
            builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()

        normalization = build_table(
            dict(enumerate(builder.CreateNumpyVector(np.float32(x)) for x in (mean, std)))
        )
        content = build_table({0: np.uint8(2), 1: build_table({0: np.uint8(1)})})
        inputs = build_single_vector({3: content, 4: build_single_vector({0: np.uint8(1), 1: normalization})})
        outputs = build_single_vector(
            {6: build_single_vector({0: builder.CreateString("labels.txt"), 2: np.uint8(2)})}
        )
        builder.Finish(build_table({3: build_single_vector({2: inputs, 3: outputs})}), b"M001")
        self.root.metadata.append(schema.MetadataT("TFLITE_METADATA", self._add_buffer(builder.Output())))

    def save(self, directory, labels=None):
        builder = flatbuffers.Builder()
        builder.Finish(self.root.Pack(builder), b"TFL3")
        content = io.BytesIO(builder.Output())
        if labels:
            with zipfile.ZipFile(content, "a") as archive:
                archive.writestr("labels.txt", labels)
        (path := directory / "model.tflite").write_bytes(content.getvalue())
        return path

    def _add_buffer(self, content):
        self.root.buffers.append(schema.BufferT(np.frombuffer(content, np.uint8)))
        return len(self.root.buffers) - 1


def run_litert(path, *arrays, all_tensors=False):
    """Return the outputs by name, or every tensor. XNNPACK is off, since it misreads sparse float16."""
    interpreter = Interpreter(
        str(path),
        num_threads=1,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=all_tensors,
    )
    interpreter.allocate_tensors()
    for detail, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    details = interpreter.get_tensor_details() if all_tensors else interpreter.get_output_details()
    return {
        x["name"]: interpreter.get_tensor(x["index"])
        for x in details
        if x["name"] and "Scratch" not in x["name"]
    }
