"""Model files in the form that OpenCV's readers require."""

from onnx import TensorProto

from tests.support.onnx_cases import save_model


def save_for_opencv(model, directory):
    """Save an ONNX model with a type for each output."""
    for value in model.graph.output:
        value.type.tensor_type.elem_type = TensorProto.FLOAT
        value.type.tensor_type.shape.SetInParent()
    return save_model(model, directory)
