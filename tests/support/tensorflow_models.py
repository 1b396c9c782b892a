"""Small frozen TensorFlow graphs."""

import numpy as np
from google.protobuf import text_format

from besra.formats.protobuf_schema import create_message
from besra.formats.tensorflow.nodes import GRAPH_DEF


def format_node(name, op, *inputs, **attributes):
    """Return a node's pbtxt text. Attributes are numbers, strings, integer lists, or a message's text."""

    def format_value(value):
        if isinstance(value, list):
            return f"list {{ i: {value} }}"
        if isinstance(value, str):
            return value if ":" in value else f's: "{value}"'
        return f"{type(value).__name__[0]}: {value}"

    fields = [f'input: "{x}"' for x in inputs]
    fields += [f'attr {{ key: "{key}" value {{ {format_value(x)} }} }}' for key, x in attributes.items()]
    return f'node {{ name: "{name}" op: "{op}" {" ".join(fields)} }}\n'


def write_frozen_graph(directory, text="", **constants):
    message, arrays = create_message(GRAPH_DEF), {name: np.asarray(x) for name, x in constants.items()}
    for name, array in arrays.items():
        tensor = message.node.add(name=name, op="Const").attr.add(key="value").value.tensor
        tensor.dtype = 1 if array.dtype.kind == "f" else 3
        tensor.tensor_content = array.astype(f"{array.dtype.kind}4").tobytes()
        for length in array.shape:
            tensor.tensor_shape.dim.add(size=length)
    (path := directory / "model.pb").write_bytes(text_format.Merge(text, message).SerializeToString())
    return path


INPUT = format_node("x", "Placeholder", dtype="type: DT_FLOAT")
STRIDED = {"strides": [1, 2, 1, 1], "padding": "SAME"}
