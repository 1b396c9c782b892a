"""What translators may assume of a node: its inputs and its attributes' types, as in ONNX's schemas."""

import re
from functools import cache
from typing import NamedTuple

from besra.errors import Error, require
from besra.formats.onnx.messages import AttributeType, Proto

_SIGNATURES = """
    0-0: Constant
    1-1: Abs ArgMax ArgMin Ceil Clip ConstantOfShape Cos Dropout DynamicQuantizeLinear Elu Erf Exp Flatten
         Floor Gelu GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity ImageScaler IsNaN LeakyRelu
         Log LogSoftmax Mish Neg NonZero Not Reciprocal ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin
         ReduceProd ReduceSum ReduceSumSquare Relu Reshape Round Shape Sigmoid Sign Sin Size Softmax Softplus
         Split@2 Sqrt Squeeze Swish Tanh Transpose AveragePool(kernel_shape) MaxPool(kernel_shape) Cast(to)
         DepthToSpace(blocksize) SpaceToDepth(blocksize) If(else_branch,then_branch) LRN(size) Pad(paddings)
         Pad@2(pads) Slice(ends,starts) TopK(k) Unsqueeze(axes) Upsample(height_scale,width_scale)
         Upsample@7(scales)
    1-2: ReduceL1@18 ReduceL2@18 ReduceMax@18 ReduceMean@18 ReduceMin@18 ReduceProd@18 ReduceSum@13
         ReduceSumSquare@18 Split Split@13 Squeeze@13 Trilu
    1-3: Clip@11 Dropout@12
    1-4: Resize@13
    1-: Concat Concat@4(axis) Einsum(equation) Max Min Sum
    2-2: Add And CastLike CumSum Div Equal Expand Gather GatherElements GatherND Greater GreaterOrEqual
         GridSample Less LessOrEqual MatMul MaxRoiPool(pooled_shape) Mod Mul Or PRelu Pow Reshape@5 Resize Sub
         Tile@6 TopK@10 Unsqueeze@13 Upsample@9 Xor
    2-3: Conv ConvTranspose DequantizeLinear Gemm@11 LayerNormalization Pad@11 QuantizeLinear
    2-4: ConvInteger MatMulInteger Pad@18
    2-5: NonMaxSuppression
    3-3: Gemm GroupNormalization(num_groups) InstanceNormalization Range RoiAlign ScatterElements ScatterND
         Tile Where
    3-4: Resize@11
    3-5: Slice@10
    3-6: Attention
    3-7: Attention@24
    5-5: BatchNormalization
    8-8: QLinearMatMul
    8-9: QLinearConv
"""
"""MIN_INPUT_COUNT-MAX_INPUT_COUNT: OPERATOR@FIRST_OPSET(REQUIRED_ATTRIBUTES). A test checks each entry."""

_ATTRIBUTE_NAMES = {
    AttributeType.f: """
        alpha beta bias cubic_coeff_a epsilon extrapolation_value height_scale max min momentum Pad.value
        ratio scale softcap spatial_scale value_float width_scale""",
    AttributeType.i: """
        align_corners allowzero antialias axis batch_dims block_size blocksize broadcast ceil_mode
        center_point_box channels_last count_include_pad end exclude_outside exclusive fmod group is_causal
        is_test k keepdims kv_num_heads largest left_window_size noop_with_empty_axes num_groups num_outputs
        opset output_dtype output_height output_width precision q_num_heads qk_matmul_output_mode reverse
        right_window_size sampling_ratio saturate seed select_last_index size softmax_precision sorted spatial
        start stash_type storage_order to training_mode transA transB upper value_int""",
    AttributeType.s: """
        approximate auto_pad coordinate_transformation_mode equation keep_aspect_ratio_policy mode
        nearest_mode padding_mode reduction round_mode value_string""",
    AttributeType.t: "value",
    AttributeType.g: "else_branch then_branch",
    AttributeType.floats: "ImageScaler.bias scales value_floats",
    AttributeType.ints: """
        axes consumed_inputs dilations ends kernel_shape output_padding output_shape paddings pads perm
        pooled_shape shape split starts strides value_ints""",
}
_ATTRIBUTE_TYPES = {name: type for type, names in _ATTRIBUTE_NAMES.items() for name in names.split()}
_FIRST_INTEGER_CAST_OPSET = 6


class NodeSignature(NamedTuple):
    min_input_count: int
    max_input_count: int | None
    required_attributes: list[str]


@cache
def _parse_signatures() -> dict[str, dict[int, NodeSignature]]:
    """Return the signatures by operator and first opset."""
    versions: dict[str, dict[int, NodeSignature]] = {}
    for low, high, entries in re.findall(r"(\d)-(\d?):(.*?)(?=\d-|\Z)", _SIGNATURES, re.DOTALL):
        for name, opset, required in re.findall(r"(\w+)@?(\d*)(\S*)", entries):
            signature = NodeSignature(int(low), int(high) if high else None, re.findall(r"\w+", required))
            versions.setdefault(name, {})[int(opset or 1)] = signature
    return versions


def get_signature(op_type: str, opset: int) -> NodeSignature:
    """An operator that `_SIGNATURES` does not list takes any inputs."""
    versions = _parse_signatures().get(op_type, {1: NodeSignature(0, None, [])})
    return versions[max(first for first in versions if first <= opset)]


def get_attribute_type(op_type: str, opset: int, name: str) -> AttributeType | None:
    if name == "to" and opset < _FIRST_INTEGER_CAST_OPSET:
        return AttributeType.s
    return _ATTRIBUTE_TYPES.get(f"{op_type}.{name}") or _ATTRIBUTE_TYPES.get(name)


def check_node(node: Proto, op_type: str, opset: int) -> None:
    """Raise `Error` unless `node` has its operator's signature. `op_type` includes any domain."""

    def require_valid(condition: object, problem: str) -> None:
        require(condition, f"the node is not valid ONNX ({problem}); export the model again")

    (min_count, max_count, required_names), count = get_signature(op_type, opset), len(node.input)
    require_valid(count >= min_count and all(node.input[:min_count]), "a required input is missing")
    require_valid(max_count is None or count <= max_count, f"expected up to {max_count} inputs, got {count}")
    require_valid(node.output, "it has no output")
    names = [attribute.name for attribute in node.attribute]
    require_valid(len(set(names)) == len(names), "an attribute is repeated")
    for name in required_names:
        require_valid(name in names, f"attribute {name!r} is missing")
    for attribute in node.attribute:
        if not (expected := get_attribute_type(op_type, opset, attribute.name)):
            raise Error(f"attribute {attribute.name!r} is unsupported; export the model without it")
        fields = {field.name for field, _ in attribute.ListFields()} - {"name", "type", expected.name}
        is_valid = attribute.type == expected and not fields
        require_valid(is_valid, f"attribute {attribute.name!r} has the wrong type")
