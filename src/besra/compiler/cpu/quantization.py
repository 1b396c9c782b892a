"""Fake quantization on the CPU, as uint8 or as rounded floats. `int8_costs` chooses between them."""

from besra.compiler.cpu.context import CpuLowering
from besra.compiler.cpu.images import convert_to_image, is_image
from besra.compiler.lowering.context import RuleResult
from besra.compiler.lowering.elementwise import lower_elementwise
from besra.compiler.memory_planner import Address, allocate_buffer
from besra.compiler.views import BlockedView
from besra.graph import Layer, Pin
from besra.graph.operators.fused import DynamicFakeQuantize, FakeQuantize
from besra.kernels.arithmetic import parameterize_epilogue
from besra.kernels.cpu.quantization import write_quant_params
from besra.kernels.feature_map import QUANT_PARAMS_LENGTH


def lower_fake_quantize(lowering: CpuLowering, layer: Layer, op: FakeQuantize) -> RuleResult:
    (x,), result = layer.inputs, None
    if params := lowering.get_quant_params(layer.outputs[0]):
        result = _quantize(lowering, x, params, None)
    elif isinstance(view := lowering.views.get(x), BlockedView) and not view.first_storage.is_packed_image:
        result = lowering.requantize(view, None, activations=parameterize_epilogue([op], lowering.target))
    return result or lower_elementwise(lowering, layer, op)


def lower_dynamic_fake_quantize(lowering: CpuLowering, layer: Layer, op: DynamicFakeQuantize) -> RuleResult:
    x = layer.inputs[0]
    if not (lowering.is_blocked(x) or is_image(lowering, x)):
        return lower_elementwise(lowering, layer, op)
    scale, zero_point = map(lowering.get_address, layer.inputs[1:])
    store_params, params = allocate_buffer(4 * QUANT_PARAMS_LENGTH), allocate_buffer(4 * QUANT_PARAMS_LENGTH)
    lowering.add_unpartitioned_step(write_quant_params(scale, zero_point, store_params, params))
    return _quantize(lowering, x, params, store_params)


def _quantize(lowering: CpuLowering, x: Pin, params: Address, store_params: Address | None) -> RuleResult:
    if is_image(lowering, x):
        return convert_to_image(lowering, lowering.get_view(x), (0, 0, 0, 0), params, store_params)
    if lowering.is_blocked(x):
        return lowering.requantize(lowering.get_blocked(x), params, store_params)
    return None
