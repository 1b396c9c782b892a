"""The float32 convolution of an image: its tiling, weights and step. See `kernels.cpu.image_conv`."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from besra.compiler.cpu.context import CpuLowering
from besra.compiler.cpu.images import create_planar_reader, make_rows_contiguous
from besra.compiler.cpu.weight_packing import is_integer_valued
from besra.compiler.cpu.windows import create_window_input
from besra.compiler.lowering.conv import EpilogueBuilder
from besra.compiler.steps import StepInput, TaskMemory
from besra.compiler.views import BlockedBuffer, BlockedView, ChannelSegment
from besra.graph import FLOAT, Array
from besra.graph.operators.windows import Geometry
from besra.jit import Call
from besra.jit.target import Target
from besra.kernels.cpu.image_conv import ImageConv, ImageTiling, convolve_image, convolve_image_winograd
from besra.kernels.cpu.winograd_transforms import WinogradScheme, build_transforms
from besra.kernels.gemm_operands import RegisterTile, pack_weight_panels

_MIN_WIDTH = 48  # a narrower output does not repay compiling a kernel for its tiling
_MAX_KERNEL_WIDTH = 7  # the taps of a row are unrolled
_TILE_SIZES = (1, 2, 4)  # output rows, where 1 is direct convolution
_MAX_SUM_COUNT = 7  # beyond it, Winograd's rounding error is over 4 times that of direct convolution
_MAX_VECTORS = 4
_MAX_ARM_PIXELS = 8
_SPARE_REGISTERS = {16: 1, 32: 3}  # by register count, besides accumulators and weights

# Costs in FMA instructions, measured on Skylake.
_LOAD_COST = 0.3
_ROW_COST = 3  # the scalar instructions of one input row
_POINT_COST = 12  # per vector of the input transform
_SUM_COST = 5  # per vector of the output transform


def choose_image_tiling(target: Target, geometry: Geometry, filters: Array) -> ImageTiling | None:
    """Return the cheapest tiling, or None if the convolution needs the general GEMM."""
    (kernel_height, kernel_width), (stride_y, stride_x) = geometry.kernel, geometry.strides
    is_supported = geometry.dilations == (1, 1) and stride_x <= kernel_width <= _MAX_KERNEL_WIDTH
    if not is_supported or geometry.output[1] < _MIN_WIDTH:
        return None
    sizes = [1] if is_integer_valued(filters) else _TILE_SIZES
    schemes = [WinogradScheme(size, kernel_height, stride_y) for size in sizes]
    schemes = [x for x in schemes if x.tile_size == 1 or (x.is_supported and x.sum_count <= _MAX_SUM_COUNT)]
    tilings = [
        ImageTiling(scheme, kernel_width, stride_x, filters.shape[1], tile)
        for scheme, tile in product(schemes, _list_tiles(target, kernel_width, stride_x))
    ]
    return min(tilings, key=lambda tiling: _estimate_cycles(tiling, geometry, len(filters)))


def _list_tiles(target: Target, kernel_width: int, stride: int) -> Iterator[RegisterTile]:
    """Yield the tiles whose accumulators and weights fit the registers."""
    spare_count = _SPARE_REGISTERS[target.register_count] + (target.name == "baseline")  # it has no FMA
    tap_count, max_pixels = math.ceil(kernel_width / stride), target.register_count
    if target.architecture == "arm":  # LLVM hoists the loads of a row there, which would spill a larger tile
        tap_count, max_pixels = kernel_width, _MAX_ARM_PIXELS
    for vector_count in range(1, _MAX_VECTORS + 1):
        pixel_count = min(max_pixels, (target.register_count - spare_count) // vector_count - tap_count)
        yield from (RegisterTile(count, vector_count, target.lanes) for count in range(1, pixel_count + 1))


def _estimate_cycles(tiling: ImageTiling, geometry: Geometry, output_count: int) -> float:
    scheme, tile, (height, width) = tiling.y_scheme, tiling.tile, geometry.output
    input_row_count = scheme.point_count * tiling.channel_count
    panel_count = math.ceil(output_count / tile.lanes / tile.vectors)
    weight_count = tiling.kernel_width * tile.vectors
    row_cost = weight_count * tile.pixels + _LOAD_COST * (weight_count + tiling.column_count) + _ROW_COST
    tile_cost = panel_count * input_row_count * row_cost
    if not tiling.is_direct:
        tile_cost += _POINT_COST * input_row_count * tiling.row_size / tile.lanes
        tile_cost += _SUM_COST * panel_count * scheme.sum_count * tile.pixels * tile.vectors
    return math.ceil(height / scheme.tile_size) * math.ceil(width / tile.pixels) * tile_cost / 2


def _pack_weights(filters: Array, biases: Array, tiling: ImageTiling) -> Array:
    """Return `ImageConv.weights`. The output transform maps the sums' initial values to the bias."""
    if tiling.is_direct:
        sums = [(biases, filters.swapaxes(1, 2))]
    else:
        transforms, stride = build_transforms(tiling.y_scheme), tiling.y_scheme.stride
        points = np.einsum("py,ocyx->opcx", transforms.weights, filters)
        factors = np.linalg.pinv(transforms.outputs).sum(0)
        sums = [(biases * x, points[:, i * stride : (i + 1) * stride]) for i, x in enumerate(factors)]
    columns = [part.reshape(len(filters), -1) for parts in sums for part in parts]
    return pack_weight_panels(np.hstack(columns, dtype=FLOAT), tiling.tile)


def lower_image_conv(
    lowering: CpuLowering, geometry: Geometry, filters: Array, tiling: ImageTiling
) -> BlockedView:
    layer, row_count = lowering.layer, tiling.y_scheme.tile_size
    x, _, bias = layer.inputs[:3]
    _, output_count, height, width = shape = layer.tensors[0].shape
    planes = make_rows_contiguous(lowering, lowering.get_view(x), None)
    weights = lowering.add_constant_tensor(_pack_weights(filters, np.asarray(bias.value), tiling))
    block_count = weights.shape[0] * tiling.tile.vectors
    output = lowering.allocate_blocked(block_count, shape, lowering.get_quant_params(layer.outputs[0]))
    result = ChannelSegment(output, 0, np.arange(output_count), np.arange(output_count))
    builder = EpilogueBuilder(lowering, layer, result)
    zero_row = lowering.add_constant(np.zeros(x.shape[3], FLOAT))

    def emit(memory: TaskMemory, image: int, rows: range) -> Iterator[Call]:
        source = create_planar_reader(memory, planes, image), *geometry.pads[:2]
        destination = builder.build(memory, image), memory.get_feature_map(output, 0, image), block_count
        conv = ImageConv(*source, weights.address, *destination, tiling)
        scratch = memory.allocate_scratch(4 * tiling.get_scratch_size(width))
        if tiling.is_direct:
            yield convolve_image(conv, scratch, rows.start, rows.stop)
        else:
            yield convolve_image_winograd(conv, scratch, zero_row, rows.start, rows.stop)

    inputs = []
    if isinstance(planes, BlockedBuffer):
        # A row's rounding depends on its entire tile. With this window, skipping blank rows is bit-exact.
        inputs = [StepInput(planes, create_window_input(planes, geometry, row_count).get_required_rows)]
    cycles_per_vector = _estimate_cycles(tiling, geometry, output_count) / (block_count * height * width)
    step = lowering.add_row_step(output, inputs + builder.inputs, emit, cycles_per_vector + builder.cycles)
    if not tiling.is_direct:
        step.row_alignment = step.row_tile_size = row_count
    return BlockedView.from_slots(output, result.slots)
